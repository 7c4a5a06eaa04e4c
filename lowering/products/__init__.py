"""Planning matrix products and convolutions: register tiles, packed weights and parallel tiles."""
