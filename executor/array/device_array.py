"""Arrays that stay on the GPU, and their exchange with other libraries."""

import math
from collections.abc import Generator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from treadle import engine as engines
from treadle.engine.lowlevel import MemoryVar, call, call_async, holds, wait_for_room
from treadle.graph import Shape, as_dtype, as_shape
from treadle.kernels.cuda import Memory, Window, gpu, span
from treadle.lowering.layout import dense_strides

from ..layouts import Layout
from ..program.threads import device_turn
from .checks import checked


def _reach(shape: Shape, strides: Shape) -> tuple[int, int]:
    """Return how many elements lie before the first one, and how many from the lowest to the highest."""
    if 0 in shape:
        return 0, 0
    steps = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
    return -sum(step for step in steps if step < 0), sum(map(abs, steps)) + 1


class DeviceLayout(Layout):
    """The layout of an array on the GPU."""


class DeviceArray:
    """An array on the GPU with an engine variable. It can be an executor's input or output.

    Make one with `td.cuda.array` or `td.cuda.asarray`. CuPy, PyTorch and numba read it without a copy.
    """

    __slots__ = ("__weakref__", "_shape", "_strides", "_var", "_window")

    def __init__(self, memory: Memory, shape: Shape, dtype: np.dtype, strides: Shape) -> None:
        before, count = _reach(shape, strides)
        self._window = Window(memory, 0, count * dtype.itemsize, dtype, before)
        self._shape, self._strides, self._var = shape, strides, MemoryVar(count * dtype.itemsize)

    @property
    def shape(self) -> tuple[int, ...]:
        """The sizes."""
        return self._shape

    @property
    def dtype(self) -> np.dtype:
        """The type of the elements."""
        return self._window.dtype

    def _download(self) -> np.ndarray:
        with device_turn():
            values = self._window.array(self._shape, self._strides)
        return np.array(values, order="C", copy=None)

    def numpy(self) -> np.ndarray:
        """Wait for the run that writes the array, and return a copy of the values on the host."""
        return call(engines.get(), self._download, (self._var,), (), "download")

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("an array on the GPU cannot become a NumPy array without a copy")
        return np.asarray(self.numpy(), dtype)

    def __await__(self) -> Generator[Any, None, np.ndarray]:
        return self._numpy_async().__await__()

    async def _numpy_async(self) -> np.ndarray:
        return await call_async(await wait_for_room(None), self._download, (self._var,), (), "download")

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        """Version 3 of the CUDA array interface. Reading it waits for the run that writes the array."""
        if not holds(self._var):
            engines.get().wait_for_var(self._var)
        window, item = self._window, self.dtype.itemsize
        dense = self._strides == dense_strides(self._shape)
        return {
            "data": (window.memory.address + window.offset * item if window.size else 0, False),
            "shape": self._shape,
            "strides": None if dense else tuple(stride * item for stride in self._strides),
            "typestr": self.dtype.str,
            "stream": None,  # a task ends only when the GPU has
            "version": 3,
        }

    def __reduce__(self) -> tuple[Any, ...]:
        return array, (self.numpy(),)

    def __repr__(self) -> str:
        return f"<DeviceArray {self.dtype}{list(self._shape)}>"


def device_empty(shape: Shape, dtype: np.dtype) -> DeviceArray:
    """Return a new array in C order."""
    return DeviceArray(gpu().allocate(math.prod(shape) * dtype.itemsize), shape, dtype, dense_strides(shape))


def array(data: ArrayLike, dtype: DTypeLike | None = None) -> DeviceArray:
    """Copy host data to the GPU."""
    host = np.array(checked(data, dtype), order="C", copy=None)
    as_dtype(host.dtype)  # refuses complex numbers
    result = device_empty(host.shape, host.dtype)
    with device_turn():
        result._window.upload(span(host))
    return result


def asarray(data: Any) -> DeviceArray:
    """Wrap an array that has the CUDA array interface, such as CuPy's or PyTorch's, without a copy.

    Anything else is copied from the host. Treadle never writes into a wrapped array.
    """
    if isinstance(data, DeviceArray):
        return data
    interface = getattr(data, "__cuda_array_interface__", None)
    if interface is None:
        return array(data)
    if interface.get("mask") is not None:
        raise TypeError("expected a plain array, got a masked one: fill or drop the masked entries first")
    given, shape = np.dtype(interface["typestr"]), as_shape(tuple(interface["shape"]))
    dtype, address = as_dtype(given), interface["data"][0]
    if dtype != given:
        raise TypeError(f"expected a GPU array in the machine's byte order, got {given.str}")
    if 0 in shape:
        return device_empty(shape, dtype)
    item = dtype.itemsize
    steps = interface.get("strides") or [stride * item for stride in dense_strides(shape)]
    if len(steps) != len(shape) or not address or any(number % item for number in (address, *steps)):
        raise ValueError(f"expected a GPU array whose address and strides are multiples of {item} bytes")
    strides = tuple(step // item for step in steps)
    before, count = _reach(shape, strides)
    memory = gpu().borrow(address - before * item, count * item, interface.get("stream"), data)
    return DeviceArray(memory, shape, dtype, strides)
