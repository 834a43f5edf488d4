"""The pictures that the report shows."""
