"""The preprocessing of one anatomical exam, from a T1w and a T2w file to aligned, normalised arrays."""
