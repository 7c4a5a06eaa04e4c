"""What kernels are written in: traced SIMD values, memory access, mathematics and numba's loops."""
