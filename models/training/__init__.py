"""The training step and its optimisers."""
