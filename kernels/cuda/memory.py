"""Device memory, as plain bytes."""

from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds


class Memory:
    """A block on the device. `bytes` is numba's one-dimensional uint8 array of it."""

    __slots__ = ("__weakref__", "address", "bytes")

    def __init__(self, array: Any, address: int) -> None:
        self.bytes, self.address = array, address


class Window(NamedTuple):
    """A view's device memory: its buffer is `size` bytes from `start`, and it begins at element `offset`."""

    memory: Memory
    start: int
    size: int
    dtype: np.dtype
    offset: int = 0

    def upload(self, data: np.ndarray) -> None:
        """Fill the buffer from as many bytes of host memory."""
        if self.size:
            self.memory.bytes[self.start : self.start + self.size].copy_to_device(data)

    def download(self, goal: np.ndarray | None = None) -> np.ndarray:
        """Return the buffer's bytes, once the kernels launched so far have ended."""
        goal = np.empty(self.size, np.uint8) if goal is None else goal
        if self.size:
            self.memory.bytes[self.start : self.start + self.size].copy_to_host(goal)
        return goal

    def array(self, shape: tuple[int, ...], strides: tuple[int, ...]) -> np.ndarray:
        """Download the buffer, and return a view of it with strides in elements."""
        item = self.dtype.itemsize
        return np.ndarray(shape, self.dtype, self.download(), self.offset * item, [s * item for s in strides])


def span(array: np.ndarray) -> np.ndarray:
    """Return the bytes from an array's lowest element to its highest, gaps included, without a copy."""
    low, high = byte_bounds(array) if array.size else (array.ctypes.data,) * 2
    interface = {"data": (low, True), "shape": (high - low,), "typestr": "|u1", "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=array))
