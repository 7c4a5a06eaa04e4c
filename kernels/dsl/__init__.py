"""What kernels are written in: traced SIMD values, memory access, mathematics, and loops in Python."""
