"""Running elementwise loops, reductions and multinomial on an NVIDIA GPU.

Importing this package loads neither numba nor the driver. `writer.py` turns the CPU's scalar code into CUDA
kernels, and `lowering/cuda` holds the kernels themselves.
"""

from .memory import Memory, Window, span
from .runtime import CudaUnavailableError, gpu

__all__ = ["CudaUnavailableError", "Memory", "Window", "gpu", "span"]
