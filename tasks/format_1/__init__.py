"""Taking over what releases with format 1 stored: their results, models, sets and unfinished trainings."""
