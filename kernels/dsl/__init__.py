"""What kernels are written in: traced SIMD values, memory access and mathematical functions."""
