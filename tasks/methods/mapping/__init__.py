"""T2 and T2* maps from single-shot MOLED scans."""
