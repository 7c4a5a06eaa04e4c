"""Blocks of memory that have no address yet, and where their contents come from."""

import enum
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from treadle.graph.sizes.values import savable
from treadle.host.paging import populate

ALIGNMENT = 64
_PART = 2**21  # bytes of panels that one thread writes at a time


def from_a_line(raw: np.ndarray) -> np.ndarray:
    """Return some bytes from the first cache line that starts among them."""
    return raw[-raw.ctypes.data % ALIGNMENT :]


def aligned_empty(nbytes: int) -> np.ndarray:
    """Return bytes that start on a cache line."""
    return from_a_line(np.empty(nbytes + ALIGNMENT, np.uint8))[:nbytes]


def aligned_array(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Return a new array that starts on a cache line."""
    return aligned_empty(math.prod(shape) * dtype.itemsize).view(dtype).reshape(shape)


def copy_rows(goal: np.ndarray, source: np.ndarray) -> None:
    """Copy into an array whose last axis has no gaps. NumPy is quicker with a short row as one item."""
    if source.ndim > 1 and source.strides[-1] == source.itemsize and 0 < source.shape[-1] <= 128:
        row = np.dtype((np.void, source.shape[-1] * source.itemsize))
        goal, source = goal.view(row), source.view(row)
    elif source.ndim > 1 and source.shape[-1] <= 128 and (stride := source.strides[-1]) % 1024 == 0:
        # Such a transposition reads lines that fall into few sets of the cache, so it takes few at a time.
        step = 16 if stride % 4096 else 8
        for first in range(0, source.shape[-1], step):
            np.copyto(goal[..., first : first + step], source[..., first : first + step])
        return
    np.copyto(goal, source)


Jobs = Sequence[Callable[[], object]]
Allocate = Callable[[tuple[int, ...], np.dtype], np.ndarray]


def _in_turn(jobs: Jobs) -> None:
    for job in jobs:
        job()


class Unwritten(NamedTuple):
    """What a derivation may give in the place of an array of panels, so that it needs no temporary as large.

    `write(panels, first)` fills some panels, which lie along the third axis from the end.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    write: Callable[[np.ndarray, int], None]

    def written(
        self, share: Callable[[Jobs], object] = _in_turn, new: Allocate = aligned_array
    ) -> np.ndarray:
        """Return the array. `share` calls functions, in any order and on any threads."""
        array, count = new(self.shape, self.dtype), self.shape[-3]
        step = max(1, _PART * count // max(array.nbytes, 1))

        def write(first: int) -> None:
            panels = array[..., first : first + step, :, :]
            if panels.flags.c_contiguous:
                populate(panels.ctypes.data, panels.nbytes)
            with np.errstate(all="ignore"):
                self.write(panels, first)

        if array.size:
            share([functools.partial(write, first) for first in range(0, count, step)])
        return array


class Source(enum.Enum):
    """Where a buffer's memory comes from."""

    INPUT = enum.auto()  # the caller's array; `origin` is its name
    CONSTANT = enum.auto()  # `origin` is the array, which may be a SizedArray
    DERIVED = enum.auto()  # `origin` is the Derivation
    RANDOM_KEY = enum.auto()  # two uint64, fresh for each run
    TEMPORARY = enum.auto()  # written by a step; `origin` is its node's name


@savable
def _with_options(function: Callable[..., Any], options: Sequence[Hashable], array: np.ndarray) -> object:
    return function(array, *options)


@dataclass(frozen=True, eq=False, slots=True)
class Derivation:
    """How NumPy computes an array from parameters and constants alone. Equal keys give equal arrays."""

    key: Hashable
    function: Callable[..., Any] | None  # None: the parameter whose name is `key`
    operands: tuple["Derivation", ...] = ()
    parameters: frozenset[str] = frozenset()
    size: int = 1
    # What it is specialised to. Only using the derivation pins these.
    sizes: tuple[Any, ...] = ()
    only_moves: bool = True  # it does no arithmetic, so steps would give the same bits

    def then(self, function: Callable[..., Any], *options: Hashable) -> "Derivation":
        """Return the derivation of `function(array, *options)`."""
        key = function, options, self.key
        call = functools.partial(_with_options, function, options)
        return Derivation(key, call, (self,), self.parameters, self.size + 1, self.sizes, False)

    def compute(
        self,
        parameter: Callable[[Any], np.ndarray],
        share: Callable[[Jobs], object] = _in_turn,
        new: Allocate = aligned_array,
    ) -> object:
        """Compute the array, given a way to read parameters by name."""
        if self.function is None:
            return parameter(self.key)
        result = self.function(*[operand.compute(parameter) for operand in self.operands])
        return result.written(share, new) if isinstance(result, Unwritten) else result

    def materialise(
        self,
        parameter: Callable[[Any], np.ndarray],
        share: Callable[[Jobs], object] = _in_turn,
        new: Allocate = aligned_array,
    ) -> np.ndarray:
        """Compute the array into aligned, C-ordered memory. `new` is asked for that at most once."""
        with np.errstate(all="ignore"):
            array = np.asarray(self.compute(parameter, share, new))
        if array.flags.c_contiguous and array.ctypes.data % ALIGNMENT == 0:
            return array
        result = new(array.shape, array.dtype)
        copy_rows(result, array)
        return result


@dataclass(eq=False, slots=True)
class Buffer:
    """A block of memory, from `low` to `high` bytes past its address."""

    source: Source
    origin: Any  # depends on the source
    high: int
    low: int = 0
    on_device: bool = False  # then an INPUT or DERIVED is device memory, and a TEMPORARY is in its arena
    derivation: Derivation | None = None  # of the whole buffer, if it is a parameter, a constant or DERIVED
    strides: tuple[int, ...] = ()  # that the steps expect of a SizedArray
