"""Each kind of input."""
