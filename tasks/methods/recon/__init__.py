"""A T2-weighted image from a T1w and an under-sampled magnitude scan (Xiang et al., MICCAI 2018)."""
