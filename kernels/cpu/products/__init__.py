"""The kernels of matrix products and convolutions on floats and wide integers."""
