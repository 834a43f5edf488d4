"""Speed and accuracy runs. Each module runs as `python -m benchmarks.NAME` and prints its figures as JSON."""
