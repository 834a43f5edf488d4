"""Scoring a bundle beside its baseline."""
