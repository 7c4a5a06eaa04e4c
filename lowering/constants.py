"""Constants that the plans of one executor share."""

import hashlib
import weakref
from collections.abc import Callable, Hashable

import numpy as np

from treadle.graph import Shape
from treadle.graph.sizes import SizedArray

from .layout import canonical_strides, dense_strides, memory_order

_MAX_COMPARED = 4096  # bytes of a constant that is its own key


def sized_strides(array: SizedArray) -> Shape:
    """Return the strides of a constant that has no gaps, but may repeat itself, at all its sizes.

    They keep to the pattern that it has at present, so a run has to check that NumPy did so too.
    """
    value = array.value
    if value.flags.c_contiguous:
        return dense_strides(array.shape)
    distinct = [size if stride else 1 for size, stride in zip(array.shape, value.strides, strict=True)]
    strides = dense_strides(tuple(distinct), memory_order(value.shape, value.strides))
    kept = [step if stride else 0 for step, stride in zip(strides, value.strides, strict=True)]
    return canonical_strides(array.shape, kept)


class Constants:
    """Finds constants by their contents, since each plan folds copies of its own.

    It also holds what is made of them, such as packed weights, for as long as any plan uses that.
    """

    def __init__(self) -> None:
        self._arrays: weakref.WeakValueDictionary[Hashable, np.ndarray] = weakref.WeakValueDictionary()
        self._keys: dict[int, tuple[weakref.ref[np.ndarray], Hashable]] = {}  # by the array's id

    def identify(self, array: np.ndarray) -> tuple[np.ndarray, Hashable]:
        """Return the first array that was seen with these contents and this layout, and a key for them."""
        if array.nbytes <= _MAX_COMPARED:
            return array, (array.dtype, array.shape, array.tobytes())
        seen, key = self._keys.get(id(array), (None, None))
        if seen is None or seen() is not array:
            distinct = array[tuple(slice(None) if stride else slice(1) for stride in array.strides)]
            key = array.dtype, array.shape, array.strides, hashlib.sha256(distinct.ravel("K").data).digest()
            self._note(array, key)
        return self._arrays.setdefault(key, array), key

    def made(self, key: Hashable, make: Callable[[], np.ndarray]) -> np.ndarray:
        """Return the array with this key, which `make` computes if no plan has it."""
        key = "made", key  # in C order and aligned, which the constant of that key need not be
        if (array := self._arrays.get(key)) is None:
            array = self._arrays.setdefault(key, make())
            self._note(array, key)
        return array

    def _note(self, array: np.ndarray, key: Hashable) -> None:
        if len(self._keys) > 64 + 2 * len(self._arrays):
            self._keys = {at: entry for at, entry in self._keys.copy().items() if entry[0]() is not None}
        self._keys[id(array)] = weakref.ref(array), key
