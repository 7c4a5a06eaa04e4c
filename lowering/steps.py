"""What lowering produces: buffers, derivations for derived parameters, and steps."""

import enum
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from treadle.kernels import Kernel

ALIGNMENT = 64


def aligned_empty(nbytes: int) -> np.ndarray:
    """Return bytes that start on a cache line."""
    raw = np.empty(nbytes + ALIGNMENT, np.uint8)
    return raw[-raw.ctypes.data % ALIGNMENT :][:nbytes]


class Place(enum.IntEnum):
    """What runs a step."""

    KERNEL = 0
    PYTHON = 1
    DEVICE = 2


class Source(enum.Enum):
    """Where a buffer's memory comes from."""

    INPUT = enum.auto()  # the caller's array; `origin` is its name
    CONSTANT = enum.auto()  # `origin` is the array
    DERIVED = enum.auto()  # `origin` is the Derivation
    RANDOM_KEY = enum.auto()  # two uint64, fresh for each run
    TEMPORARY = enum.auto()  # written by a step; `origin` is its node's name


@dataclass(eq=False, slots=True)
class Buffer:
    """A block of memory, from `low` to `high` bytes past its address."""

    source: Source
    origin: Any
    high: int
    low: int = 0
    on_device: bool = False  # then an INPUT or DERIVED is device memory, and a TEMPORARY is in its arena


@dataclass(frozen=True, eq=False, slots=True)
class Derivation:
    """How NumPy computes an array from parameters and constants alone. Equal keys give equal arrays."""

    key: Hashable
    function: Callable[..., Any] | None  # None: the parameter whose name is `key`
    operands: tuple["Derivation", ...] = ()
    parameters: frozenset[str] = frozenset()
    size: int = 1

    def compute(self, parameter: Callable[[Any], np.ndarray]) -> Any:
        """Compute the array, given a way to read parameters by name."""
        if self.function is None:
            return parameter(self.key)
        return self.function(*[operand.compute(parameter) for operand in self.operands])

    def materialise(self, parameter: Callable[[Any], np.ndarray]) -> np.ndarray:
        """Compute the array into aligned, C-ordered memory."""
        with np.errstate(all="ignore"):
            array = np.asarray(self.compute(parameter))
        result = aligned_empty(array.nbytes).view(array.dtype).reshape(array.shape)
        np.copyto(result, array)
        return result


@dataclass(eq=False, slots=True)
class Step:
    """One call of a kernel over its tiles, or of a Python function.

    `function` gets the arrays of `views`. Without a kernel it is the step's work. With one it runs only
    after the kernel failed, and raises the error that says why.
    """

    name: str
    op: str
    reads: Sequence[Buffer]
    writes: Sequence[Buffer]
    kernel: Kernel | None = None
    args: Sequence[Any] = ()
    tiles: int = 1
    cost: float = 0.0  # rough nanoseconds on one core, for all the tiles
    scratch: int = 0
    function: Callable[..., Any] | None = None
    views: Sequence[Any] = ()
    overwrites: Sequence[tuple[Buffer, Buffer]] = ()  # (result, operand whose place it may take)
    node: Any = None
    after_pause: bool = False  # runs after the program's pause
    on_device: bool = False  # `function` starts a kernel or a copy on the GPU

    @property
    def place(self) -> Place:
        return Place.KERNEL if self.kernel else Place.DEVICE if self.on_device else Place.PYTHON
