"""Training: forward and backward passes, and optimisers."""
