"""Training on Ray Train, ending in a bundle."""
