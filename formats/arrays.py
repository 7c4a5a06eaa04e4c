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
from typing import NamedTuple, Self

import numpy as np

from treadle.host.interrupts import interrupts_deferred
from treadle.host.paging import Spill, Spilled

LEAST_FILE = 2**23  # bytes of a file whose weights are spilled
_LEAST_ARRAY = 2**16  # and of each such weight
_BATCH = 2**23  # bytes of a file whose weights are copied together


def _is_weight(shape: Sequence[int], dtype: np.dtype) -> bool:
    """Wider integers are indices, or weights that are packed already."""
    is_large = len(shape) > 1 and math.prod(shape) * dtype.itemsize >= _LEAST_ARRAY
    return is_large and (dtype.kind == "f" or dtype.itemsize == 1)


class _Weight(NamedTuple):
    start: int
    length: int
    is_read_whole: bool

    @property
    def end(self) -> int:
        return self.start + self.length


def _weight(start: int, shape: Sequence[int], dtype: np.dtype) -> _Weight:
    """Guess too whether a run reads all of it. Tables of embeddings are tall, and it reads few rows."""
    return _Weight(start, math.prod(shape) * dtype.itemsize, len(shape) != 2 or shape[0] < 8 * shape[1])


def _batches(weights: Iterable[_Weight]) -> list[list[_Weight]]:
    """Group neighbours that are read whole. One write gives them large pages, and waits once for the GIL."""
    batches: list[list[_Weight]] = []
    for weight in sorted(weights):
        last = batches[-1] if batches else []
        is_near = last and len(last) < _BATCH // _LEAST_ARRAY and weight.end - last[0].start <= _BATCH
        if is_near and weight.is_read_whole and last[0].is_read_whole and last[0].length <= _BATCH:
            last.append(weight)
        else:
            batches.append([weight])
    return batches


class _Spiller:
    """Copies weights from an open file to a spill of its own, since a file takes one write at a time."""

    def __init__(self, file: BufferedIOBase, size: int) -> None:
        self._file, self._capacity = file, size + size // _LEAST_ARRAY * mmap.PAGESIZE
        self._spill: Spill | None = None
        self.is_open = size >= LEAST_FILE and isinstance(file, BufferedReader)

    def copy(self, batch: Sequence[_Weight]) -> dict[_Weight, Spilled]:
        """Return copies of the weights, if the system allows."""
        if self.is_open:
            with contextlib.suppress(OSError):
                self._spill = self._spill or Spill(self._capacity)
                ranges = [range(weight.start, weight.end) for weight in batch]
                copies = self._spill.copy(self._file.fileno(), ranges, batch[0].is_read_whole)
                return dict(zip(batch, copies, strict=True))
        self.is_open = False
        return {}

    def close(self) -> None:
        if self._spill:
            self._spill.close()


class ArrayReader:
    """Makes writable arrays of an open file's bytes. After the `with` block none of them needs the file.

    An array is given by the position of its little-endian elements, which the caller knows to fit.

    Attributes:
        bytes_to_pack: Of the spilled floats that a run should read whole, all but the largest array.
    """

    def __init__(self, file: BufferedIOBase) -> None:
        self.file, self.size = file, file.seek(0, 2)
        self._own, self._copiers = _Spiller(file, self.size), _Spiller(file, self.size)
        self.bytes_to_pack = 0
        self._copier: threading.Thread | None = None
        self._waiting: list[list[_Weight]] = []  # the longest last
        self._ahead: dict[_Weight, Spilled] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        with interrupts_deferred():  # the copier must have let go of the files before they are closed
            self._waiting.clear()
            if self._copier:
                self._copier.join()
        self._own.close()
        self._copiers.close()

    def read_ahead(self, arrays: Iterable[tuple[int, Sequence[int], np.dtype]]) -> None:
        """Have another thread copy the weights among these, while this one imports and reads the graph."""
        weights = {_weight(*array): array[2] for array in arrays if _is_weight(*array[1:])}
        if weights and self._copiers.is_open:
            sizes = [x.length for x, dtype in weights.items() if x.is_read_whole and dtype.kind == "f"]
            self.bytes_to_pack = sum(sizes) - max(sizes, default=0)
            self._waiting = sorted(_batches(weights), key=lambda batch: batch[-1].end - batch[0].start)
            copier = threading.Thread(target=self._copy_waiting, args=[self._copiers])
            with interrupts_deferred(), contextlib.suppress(RuntimeError):  # there may be no more threads
                copier.start()
                self._copier = copier

    def _copy_waiting(self, spiller: _Spiller) -> None:
        with contextlib.suppress(IndexError):
            while spiller.is_open:
                self._ahead.update(spiller.copy(self._waiting.pop()))

    def _spilled(self, weight: _Weight) -> Spilled | None:
        self._copy_waiting(self._own)
        if self._copier and weight not in self._ahead:
            self._copier.join()
        return self._ahead.pop(weight, None) or self._own.copy([weight]).get(weight)

    def read(self, start: int, shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
        """Return a new array."""
        stored, length = dtype.newbyteorder("<"), math.prod(shape) * dtype.itemsize
        if _is_weight(shape, dtype) and (spilled := self._spilled(_weight(start, shape, dtype))):
            array = np.asarray(spilled).view(stored).reshape(shape)
        else:
            array = np.empty(shape, stored)
            self.file.seek(start)
            if self.file.readinto(array.reshape(-1).view(np.uint8).data) != length:
                raise ValueError("the file became shorter while it was read")
        if dtype.kind == "b":  # kernels count on a bool's byte being 0 or 1
            return np.asarray(array.view(np.uint8) != 0)
        return array if stored.isnative else array.astype(dtype)
