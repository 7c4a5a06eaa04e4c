"""Running elementwise loops, reductions and multinomial on an NVIDIA GPU.

Importing this package loads neither numba nor the driver. To read the source, start with `_twins` (where
data lives), then `_writer` (how the CPU's scalar code becomes a CUDA kernel).
"""

from .memory import Memory, Window, span
from .runtime import CudaUnavailableError, gpu

__all__ = ["CudaUnavailableError", "Memory", "Window", "gpu", "span"]
