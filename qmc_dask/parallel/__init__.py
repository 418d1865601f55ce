"""Where tasks run. Nothing else builds Dask graphs for a fit. Start at `blocks`."""
