"""Elementwise ops, assignments and masks on NDArrays, each in the cheapest way that nobody can tell."""
