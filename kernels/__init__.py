"""The kernels and their disk cache.

LLVM and the modules that hold kernels are imported only when a kernel has to be compiled.
"""

from .arguments import replay as control
from .jit.batch import load_all
from .jit.cache import Kernel, compiling
from .jit.store import cache_folder
from .jit.target import CORES, Target, target

__all__ = ["CORES", "Kernel", "Target", "cache_folder", "compiling", "control", "load_all", "target"]
