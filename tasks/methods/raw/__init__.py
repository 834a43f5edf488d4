"""The reconstruction of a T2w from raw multi-coil k-space. It trains on the patches that `recon` cuts."""
