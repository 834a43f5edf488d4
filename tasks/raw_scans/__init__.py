"""Raw 2D multi-slice Cartesian scans, sorted into slices of k-space that lie in the patient's coordinates."""
