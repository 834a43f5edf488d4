"""The synthetic cohort and the picture of the demo."""
