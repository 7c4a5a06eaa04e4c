"""Running elementwise loops, reductions and multinomial on an NVIDIA GPU.

Importing this package loads neither numba nor the driver. To read the source, start with `_twins` (where
data lives), then `_writer` (how the CPU's scalar code becomes a CUDA kernel).
"""

from ._memory import Memory, Window, span
from ._runtime import CudaUnavailableError, gpu, offload

__all__ = ["CudaUnavailableError", "Memory", "Window", "gpu", "offload", "span"]
