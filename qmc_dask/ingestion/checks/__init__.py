"""What only the whole input can show to be wrong."""
