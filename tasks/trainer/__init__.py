"""The training loop that every method uses."""
