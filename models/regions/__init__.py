"""Bringing labelled regions to a map: registration to a template, alignment to an echo-planar map, and statistics."""
