"""Applying a bundle to a cohort."""
