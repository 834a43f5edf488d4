"""Storage, completion records, file formats, executors and the environment."""
