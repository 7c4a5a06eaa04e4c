"""Ops onto the engine: arrays, binding, the memory plan and native replay. Not public."""

from ._binding import by_name, check_names, stated_types, zero_arrays
from ._device_array import DeviceArray
from ._device_array import array as device_array
from ._device_array import asarray as device_asarray
from ._executor import Executor
from ._memory import MemoryPlan, Placement
from ._ndarray import NDArray, array, asarray, from_dlpack, full, ones, zeros
from ._optimizers import SGD, Adam
from ._random import drawing_with, next_key, seed
from ._snapshots import Together, read_together, snapshot_of

__all__ = [
    "SGD",
    "Adam",
    "DeviceArray",
    "Executor",
    "MemoryPlan",
    "NDArray",
    "Placement",
    "Together",
    "array",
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
