"""The numba kernels and their disk cache.

Importing this package loads neither numba nor LLVM. The modules that hold kernels are imported only when
one of them has to be compiled.
"""

from .arguments import replay as control
from .jit.cache import Kernel, cache_folder, compiling
from .jit.target import CORES, Target, target

__all__ = ["CORES", "Kernel", "Target", "cache_folder", "compiling", "control", "target"]
