"""From the files that MOLED scanners export to a BIDS cohort."""
