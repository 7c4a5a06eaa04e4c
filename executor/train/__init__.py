"""Training: the plan of a forward and a backward pass, and pushing them."""
