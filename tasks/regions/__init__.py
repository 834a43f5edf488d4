"""One table of the maps' values by region, for a whole cohort."""
