"""Reading several arrays at one moment, so that no write falls between them or within one."""

import threading
import weakref
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from treadle import engine as engines

if TYPE_CHECKING:
    from .ndarray import NDArray

K = TypeVar("K")
T = TypeVar("T")

_pickling = threading.local()


def read_together(
    arrays: "Mapping[K, NDArray]", function: Callable[[dict[K, np.ndarray]], T], name: str
) -> T:
    """Call `function` with the arrays' memory, after the writes pushed so far and before any later one."""
    memory = {key: array._data for key, array in arrays.items()}
    reads = tuple({array._var for array in arrays.values()})
    return engines.get()._call(lambda: function(memory), reads, (), name)


def snapshot_of(arrays: "Mapping[K, NDArray]") -> dict[K, np.ndarray]:
    """Return copies of the arrays' values at one moment."""
    return read_together(arrays, lambda memory: {key: data.copy() for key, data in memory.items()}, "copy")


class Together(dict[Any, "NDArray"]):
    """Arrays that are pickled or deep-copied as they are at one moment. They come back in a plain dict.

    Each still goes through the pickler as itself, so an array that other objects share stays shared.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        moment = _Moment(snapshot_of({id(array): array for array in self.values()}))
        _pickling.moment = weakref.ref(moment)  # weakly, so that a pickler that fails leaves nothing behind
        return _first, (dict(self), moment)


class _Moment:
    """Values by the id of their array. It follows the arrays through the pickler, which ends it."""

    def __init__(self, values: dict[int, np.ndarray]) -> None:
        self.values = values

    def __reduce__(self) -> tuple[Any, ...]:
        self.values.clear()
        return tuple, ()


def _first(arrays: T, moment: object) -> T:
    return arrays


def values_to_pickle(array: "NDArray") -> np.ndarray:
    """Return an array's values: those taken with its companions', if it is being pickled with any."""
    moment = _pickling.moment() if hasattr(_pickling, "moment") else None
    values = None if moment is None else moment.values.pop(id(array), None)
    return array.numpy() if values is None else values
