"""Kernels for attention and for the rotary embedding of its operands."""
