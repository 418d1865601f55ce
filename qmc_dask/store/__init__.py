"""Paths, URLs, and what is written at them. Nothing else imports Zarr or fsspec."""
