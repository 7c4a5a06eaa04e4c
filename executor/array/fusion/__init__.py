"""Elementwise ops on NDArrays: recorded as terms, and run as one loop when something needs a result."""
