"""Synthetic MOLED training sets."""
