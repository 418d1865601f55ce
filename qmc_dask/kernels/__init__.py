"""Numba kernels: serial, free of the interpreter lock, and with no Dask or I/O.

Compiled functions never allocate. Their callers pass in the output and the scratch space.
They take an empty array for one that is absent, so that each is compiled once. Their Python wrappers take None.
"""
