"""Observations as the package holds them: ids, levels, triples and chunks."""
