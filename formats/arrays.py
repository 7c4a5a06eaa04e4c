"""Reading a model's arrays from its files, with one copy.

Kernels read most weights in a packed form, so a large model's originals go to memory that need not stay
resident (`host/paging.py`). Copying them there takes no longer than reading them.
"""

import contextlib
import math
import mmap
import threading
from collections.abc import Iterable, Sequence
from io import BufferedIOBase, BufferedReader
from typing import Self

import numpy as np

from treadle.host.interrupts import interrupts_deferred
from treadle.host.paging import Spill, Spilled

LEAST_FILE = 2**23  # bytes of a file whose weights are spilled
_LEAST_ARRAY = 2**16  # and of each such weight


def _is_weight(shape: Sequence[int], dtype: np.dtype) -> bool:
    """Wider integers are indices, or weights that are packed already."""
    is_large = len(shape) > 1 and math.prod(shape) * dtype.itemsize >= _LEAST_ARRAY
    return is_large and (dtype.kind == "f" or dtype.itemsize == 1)


def _is_read_whole(shape: Sequence[int]) -> bool:
    """Guess whether a run reads all of a weight. Tables of embeddings are tall, and it reads few rows."""
    return len(shape) != 2 or shape[0] < 8 * shape[1]


class ArrayReader:
    """Makes writable arrays of an open file's bytes. After the `with` block none of them needs the file.

    An array is given by the position of its little-endian elements, which the caller knows to fit.
    """

    def __init__(self, file: BufferedIOBase) -> None:
        self.file, self.size = file, file.seek(0, 2)
        self._spill: Spill | None = None
        self._can_spill = self.size >= LEAST_FILE and isinstance(file, BufferedReader)
        self._used = 0
        self._copier: threading.Thread | None = None
        self._ahead: dict[tuple[int, int, bool], int | None] = {}  # what `_copy` gave, by its arguments

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        with interrupts_deferred():  # the copier must have let go of the files before they are closed
            self._can_spill = False
            if self._copier:
                self._copier.join()
        if self._spill:
            self._spill.close()
            self._spill.release(0, self._used)  # a reader may have looked at weights, to pack them

    def read_ahead(self, arrays: Iterable[tuple[int, Sequence[int], np.dtype]]) -> None:
        """Have another thread copy the weights among these, while this one imports and reads the graph."""
        weights = [
            (start, math.prod(s) * dtype.itemsize, _is_read_whole(s))
            for start, s, dtype in arrays
            if _is_weight(s, dtype)
        ]
        if weights and self._can_spill:
            copier = threading.Thread(target=lambda: self._ahead.update({w: self._copy(*w) for w in weights}))
            with interrupts_deferred(), contextlib.suppress(RuntimeError):  # there may be no more threads
                copier.start()
                self._copier = copier

    def read(self, start: int, shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
        """Return a new array."""
        stored, length, place = dtype.newbyteorder("<"), math.prod(shape) * dtype.itemsize, None
        if _is_weight(shape, dtype):
            if self._copier:
                self._copier.join()
            weight = start, length, _is_read_whole(shape)
            place = self._ahead.pop(weight) if weight in self._ahead else self._copy(*weight)
        if self._spill and place is not None:
            array = np.asarray(Spilled(self._spill, place, length)).view(stored).reshape(shape)
        else:
            array = np.empty(shape, stored)
            self.file.seek(start)
            if self.file.readinto(array.reshape(-1).view(np.uint8).data) != length:
                raise ValueError("the file became shorter while it was read")
        if dtype.kind == "b":  # kernels count on a bool's byte being 0 or 1
            return np.asarray(array.view(np.uint8) != 0)
        return array if stored.isnative else array.astype(dtype)

    def _copy(self, start: int, length: int, is_read_whole: bool) -> int | None:
        """Copy some bytes to the spill, if the system allows, and return their place in it."""
        if not self._can_spill:
            return None
        with contextlib.suppress(OSError):
            self._spill = self._spill or Spill(self.size + self.size // _LEAST_ARRAY * mmap.PAGESIZE)
            # Each has pages of its own, since a page that has been written no longer follows the file.
            place, self._used = self._used, self._used + length + -length % mmap.PAGESIZE
            if self._used <= self._spill.capacity:
                self._spill.copy(self.file.fileno(), start, length, place, is_read_whole)
                return place
        self._can_spill = False
        return None
