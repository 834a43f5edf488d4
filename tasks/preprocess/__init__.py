"""From a T1w and a T2w file to aligned, normalised arrays in zarr."""
