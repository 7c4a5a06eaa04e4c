"""The memory of NDArrays: where it comes from, and which variable orders each part of it."""
