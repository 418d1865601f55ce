"""Which line of a table is its header, and what each column holds."""
