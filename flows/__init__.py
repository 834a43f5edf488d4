"""The command line, the run configuration and the Prefect flows."""
