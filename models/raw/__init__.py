"""Reconstruction from raw multi-coil k-space."""
