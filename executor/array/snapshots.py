"""Reading several arrays at one moment, so that no write falls between them or within one."""

import weakref
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np

from treadle import engine as engines
from treadle.engine.lowlevel import call

from .ndarray import NDArray, pickling

K = TypeVar("K")
T = TypeVar("T")


def read_together(arrays: Mapping[K, NDArray], function: Callable[[dict[K, np.ndarray]], T], name: str) -> T:
    """Call `function` with the arrays' memory, after the writes pushed so far and before any later one."""
    memory = {key: array._data for key, array in arrays.items()}
    reads = tuple({array._var for array in arrays.values()})
    return call(engines.get(), lambda: function(memory), reads, (), name)


def snapshot_of(arrays: Mapping[K, NDArray]) -> dict[K, np.ndarray]:
    """Return copies of the arrays' values at one moment."""
    return read_together(arrays, lambda memory: {key: data.copy() for key, data in memory.items()}, "copy")


class Together(dict[Any, NDArray]):
    """Arrays that are pickled or deep-copied as they are at one moment. They come back in a plain dict.

    Each still goes through the pickler as itself, so an array that other objects share stays shared.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        snapshot = _Snapshot(snapshot_of({id(array): array for array in self.values()}))
        pickling.snapshot = weakref.ref(snapshot)  # weakly, so that a failed pickler leaves nothing behind
        return _first, (dict(self), snapshot)


class _Snapshot:
    """Values by the id of their array. It is pickled after the arrays, and that empties it."""

    def __init__(self, values: dict[int, np.ndarray]) -> None:
        self.values = values

    def __reduce__(self) -> tuple[Any, ...]:
        self.values.clear()
        return tuple, ()


def _first(arrays: T, snapshot: object) -> T:
    return arrays
