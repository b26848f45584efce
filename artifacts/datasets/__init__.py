"""Episodes in Zarr."""
