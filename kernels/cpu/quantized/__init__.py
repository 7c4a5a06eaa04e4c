"""Kernels for products of small integers, and for weights that are packed in few bits."""
