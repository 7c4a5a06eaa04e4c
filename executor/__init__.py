"""Ops onto the engine: arrays, binding, the memory plan and native replay. Not public."""

from .array.ndarray import NDArray, asarray, from_dlpack, full, ones, zeros
from .executor import Executor
from .program.memory_plan import MemoryPlan, Placement
from .random import seed

__all__ = [
    "Executor",
    "MemoryPlan",
    "NDArray",
    "Placement",
    "asarray",
    "from_dlpack",
    "full",
    "ones",
    "seed",
    "zeros",
]
