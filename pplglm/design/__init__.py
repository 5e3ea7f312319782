"""Blocks of rows, and passes over them: in threads, on a device or with Dask."""
