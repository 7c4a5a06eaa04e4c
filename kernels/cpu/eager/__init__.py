"""Kernels for eager ops. They read Python's and NumPy's objects themselves, so a call needs no planning."""
