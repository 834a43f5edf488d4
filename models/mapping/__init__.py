"""T2 and T2* maps from MOLED k-space."""
