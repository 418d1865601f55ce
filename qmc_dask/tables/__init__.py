"""The user's own tables, written back; and tables of results."""
