"""Ops onto the engine: arrays, binding, the memory plan and native replay. Not public."""

from .array.ndarray import NDArray
from .executor import Executor
from .program.memory_plan import MemoryPlan, Placement
from .statistics import Statistics

__all__ = ["Executor", "MemoryPlan", "NDArray", "Placement", "Statistics"]
