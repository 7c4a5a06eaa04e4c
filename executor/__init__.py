"""Ops onto the engine: arrays, binding, the memory plan and native replay. Not public."""

from .arguments import Named, Sizes, as_parameter, by_name, check_names, stated_types, zero_arrays
from .array.device_array import DeviceArray
from .array.device_array import array as device_array
from .array.device_array import asarray as device_asarray
from .array.ndarray import NDArray, asarray, from_dlpack, full, ones, zeros
from .array.snapshots import Together, read_together, snapshot_of
from .executor import Executor
from .program.memory_plan import MemoryPlan, Placement
from .random import drawing_with, next_key, seed
from .train.optimizers import SGD, Adam

__all__ = [
    "SGD",
    "Adam",
    "DeviceArray",
    "Executor",
    "MemoryPlan",
    "NDArray",
    "Named",
    "Placement",
    "Sizes",
    "Together",
    "as_parameter",
    "asarray",
    "by_name",
    "check_names",
    "device_array",
    "device_asarray",
    "drawing_with",
    "from_dlpack",
    "full",
    "next_key",
    "ones",
    "read_together",
    "seed",
    "snapshot_of",
    "stated_types",
    "zero_arrays",
    "zeros",
]
