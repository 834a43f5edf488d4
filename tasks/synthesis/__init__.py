"""Synthetic heads, and scans of them by an imperfect scanner."""
