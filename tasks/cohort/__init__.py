"""Finding and pairing a cohort's scans."""
