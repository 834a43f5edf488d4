"""Reconstruction of a T2w image from an under-sampled scan and a T1w."""
