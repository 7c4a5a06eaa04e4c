"""The methods of NumPy's array that have no op, and that NumPy itself computes for an NDArray.

Each is declared by its signature and docstring, for `help` and for editors. Its decorator gives it a body
that hands NumPy the arguments just as they came.
"""

import functools
from collections.abc import Callable, Sequence
from os import PathLike
from typing import IO, TYPE_CHECKING, Any, TypeVar, cast

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from treadle.host.imports import LateModule

from .memory.ordered import Ordered

if TYPE_CHECKING:
    from . import numpy_calls, numpy_tasks
else:
    numpy_calls = LateModule(".numpy_calls", __package__)
    numpy_tasks = LateModule(".numpy_tasks", __package__)

F = TypeVar("F", bound=Callable[..., Any])
File = str | PathLike[str] | IO[bytes]


def ndarray_method(name: str, writes: bool = False) -> Callable[..., Any]:
    """Make a method that runs that of NumPy's array in its turn."""

    def numpys(data: np.ndarray, *args: object, **kwargs: object) -> Any:
        return getattr(data, name)(*args, **kwargs)

    def method(self: Ordered, *args: object, **kwargs: object) -> Any:
        pending = numpy_tasks.NumPyCall(type(self), numpys, (self, *args), kwargs)
        return pending.run([self] if writes else [], name=f"numpy.ndarray.{name}")

    return method


def _function(declared: F) -> F:
    """The method is NumPy's function of the same name."""
    function = getattr(np, declared.__name__)

    @functools.wraps(declared)
    def method(self: Ordered, *args: object, **kwargs: object) -> Any:
        return numpy_calls.call_function(type(self), function, (self, *args), kwargs)

    return cast(F, method)


def _reads(declared: F) -> F:
    return cast(F, functools.wraps(declared)(ndarray_method(declared.__name__)))


def _writes(declared: F) -> F:
    return cast(F, functools.wraps(declared)(ndarray_method(declared.__name__, writes=True)))


class NumPyMethods(Ordered):
    """The part of NDArray whose methods NumPy computes."""

    __slots__ = ()

    @_function
    def argpartition(
        self, kth: ArrayLike, axis: int | None = -1, kind: str = "introselect", order: None = None
    ) -> Any:
        """Return the indices that would `partition` the array."""

    @_function
    def argsort(
        self,
        axis: int | None = -1,
        kind: str | None = None,
        order: None = None,
        *,
        stable: bool | None = None,
    ) -> Any:
        """Return the indices that would sort the array along `axis`."""

    @_function
    def choose(self, choices: ArrayLike, *, out: ArrayLike | None = None, mode: str = "raise") -> Any:
        """Take each element from the one of `choices` that this array's integer in its place names."""

    @_function
    def diagonal(self, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Any:
        """Return a read-only view of a diagonal over two axes."""

    @_function
    def nonzero(self) -> Any:
        """Wait, and return for each axis the indices of the elements that are not zero."""

    @_function
    def round(self, decimals: int = 0, out: ArrayLike | None = None) -> Any:
        """Round to a number of decimals, with ties to even."""

    @_function
    def searchsorted(self, v: ArrayLike, side: str = "left", sorter: ArrayLike | None = None) -> Any:
        """Return where each of `v` would go in this sorted vector."""

    @_function
    def trace(
        self,
        offset: int = 0,
        axis1: int = 0,
        axis2: int = 1,
        dtype: DTypeLike | None = None,
        out: ArrayLike | None = None,
    ) -> Any:
        """Return the sum of a diagonal over two axes."""

    @_reads
    def dump(self, file: File) -> None:
        """Wait, and pickle the values into a file as a NumPy array."""

    @_reads
    def dumps(self) -> Any:
        """Wait, and return the pickle of the values as a NumPy array."""

    @_reads
    def getfield(self, dtype: DTypeLike, offset: int = 0) -> Any:
        """Return a view of each element's bytes from `offset` on, as `dtype`."""

    @_reads
    def tobytes(self, order: str = "C") -> Any:
        """Wait, and return the elements' bytes."""

    @_reads
    def tofile(self, fid: File, /, sep: str = "", format: str = "%s") -> None:
        """Wait, and write the elements to a file in C order: as bytes, or as text if there is a `sep`."""

    @_writes
    def partition(
        self, kth: int | Sequence[int], axis: int = -1, kind: str = "introselect", order: None = None
    ) -> None:
        """Rearrange in place, so that element `kth` is the sorted array's, with no larger one before it."""

    @_writes
    def put(self, indices: ArrayLike, values: ArrayLike, mode: str = "raise") -> None:
        """Store `values` at these positions, which count the elements in C order."""

    @_writes
    def sort(
        self, axis: int = -1, kind: str | None = None, order: None = None, *, stable: bool | None = None
    ) -> None:
        """Sort in place along `axis`."""

    @_writes
    def byteswap(self, inplace: bool = False) -> Any:
        """Reverse the bytes of each element."""

    @_writes
    def setfield(self, val: ArrayLike, /, dtype: DTypeLike, offset: int = 0) -> None:
        """Store `val` as `dtype` in each element's bytes from `offset` on."""

    @_writes
    def setflags(self, write: bool | None = None, align: bool | None = None, uic: bool | None = None) -> None:
        """Make the array writable or read-only, once the tasks that use it have ended."""
