"""Arrays whose operations are engine tasks."""

import functools
import sys
import threading
import weakref
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from treadle import engine as engines
from treadle.engine import Engine, lowlevel
from treadle.engine.lowlevel import BUSY, MemoryVar, Recovery, at_once, call, holds, submit
from treadle.graph import Op, Plain, Tensor, as_dtype, as_shape, get, run_plain_operands_as
from treadle.host.imports import LateModule

from . import compiled
from .checks import checked, snapshot
from .indexing import Indexing
from .memory.ordered import BRIEF_ELEMENTS, variable_in
from .memory.sharing import outermost, variable_of

if TYPE_CHECKING:
    from . import eager, numpy_formulas, operations, replays
else:
    eager = LateModule(".eager", __package__)
    numpy_formulas = LateModule(".numpy_formulas", __package__)
    operations = LateModule(".operations", __package__)
    replays = LateModule(".replays", __package__)

pickling = threading.local()  # `snapshots.Together` leaves here the values of arrays that it is pickling
_CHEAP_COPY = 2**12  # elements
# References to a temporary, inside a call that its method makes. From 3.14 on, those may be borrowed.
_LAST_USE = 2 if sys.version_info < (3, 14) else 0


def _taken(array: "NDArray") -> np.ndarray:
    """For `numpy`, return the values of an array that is about to go: its memory, if nothing else has it."""
    # The references are the array's, the local one in `numpy`, and this call's.
    is_only = sys.getrefcount(array._memory) == 3 and array._memory.flags.owndata
    return array._memory if is_only and array._memory.flags.carray else array._memory.copy()


def _in_place(op: str) -> Callable[["NDArray", ArrayLike], "NDArray"]:
    record = get(op)

    def update(self: "NDArray", other: Any) -> Any:
        if self._is_scalar and (self._variable is None or holds(self._var) != "write"):
            return NotImplemented  # so Python binds the name to a new value, and other names keep the old
        if self._term is None or not operations.update_term(self, record, other):
            self._write(record, (self, other))
        return self

    return update


class NDArray(Indexing):
    """An array with an engine variable. Operations return at once; reading the values waits for them.

    Make one with `td.array` or `td.asarray`. Tasks on views are ordered if those overlap. Where NumPy
    gives a scalar, as for `a[i]` or `a.sum()`, the result has no axes and behaves as a value.
    """

    __slots__ = ()
    _precedence = 1

    def __init__(self, data: np.ndarray, var: MemoryVar | None = None) -> None:
        if not isinstance(data, np.ndarray) or not data.dtype.isnative:
            raise TypeError("make an NDArray with td.array or td.asarray")
        self._memory, self._variable, self._is_scalar = data, var or MemoryVar(data.nbytes), False
        self._term = self._number = None
        if self._variable.owner is None:
            self._variable.owner = weakref.ref(self)

    @staticmethod
    def _of_result(result: np.ndarray | np.generic) -> "NDArray":
        made = NDArray(checked(result))
        made._is_scalar = isinstance(result, np.generic)
        return made

    def _as_storage(self) -> Self:
        """Have `+=` and the like work in place from now on, since an executor or a model keeps this array."""
        if self._number is not None:
            self._memory, self._number = np.array(self._number), None
        self._is_scalar = False
        return self

    # Pushing work

    @staticmethod
    def _constant(data: np.ndarray) -> "NDArray":
        return array(data)

    @staticmethod
    def _apply(op: Op, operands: Sequence[Any], attrs: Mapping[str, Any], name: str | None) -> Any:
        return operations.apply_op(NDArray, op, operands, attrs, name)

    def _reduced(self, op: str, axis: object, keepdims: object) -> Any:
        result = compiled.reduce(self, op, axis, keepdims, compiled.by_axis)
        return replays.reduced_plainly(self, op, axis, keepdims) if result is NotImplemented else result

    @staticmethod
    def _formula(function: object) -> Callable[..., Any] | None:
        return numpy_formulas.FORMULAS.get(function)

    def _write(self, op: Op, operands: Sequence[Any], is_unnamed: bool = False) -> None:
        """Push `self[...] = op(*operands)`, with the result that NumPy gives when they overlap."""
        self._writable()
        operations.write_op(self, op, operands, is_unnamed)

    def _receive(self, result: Any) -> None:
        eager.check_fit(result, self, "same_kind")
        self._write(get("copy"), [result], is_unnamed=True)

    __iadd__, __isub__, __imul__ = _in_place("add"), _in_place("subtract"), _in_place("multiply")
    __itruediv__, __ifloordiv__ = _in_place("divide"), _in_place("floor_divide")
    __imod__, __ipow__ = _in_place("remainder"), _in_place("power")
    __iand__, __ior__, __ixor__ = _in_place("bitwise_and"), _in_place("bitwise_or"), _in_place("bitwise_xor")
    __ilshift__, __irshift__ = _in_place("left_shift"), _in_place("right_shift")

    def __mul__(self, other: Any) -> Self:
        return NotImplemented if self._repeats(other) else super().__mul__(other)

    def __rmul__(self, other: Any) -> Self:
        return NotImplemented if self._repeats(other) else super().__rmul__(other)

    def _repeats(self, other: object) -> bool:
        """Return whether a product repeats a sequence, as `[0] * n` does with one of NumPy's integers."""
        return isinstance(other, list | tuple | str | bytes) and self._is_scalar and self.dtype.kind in "iu"

    def __imatmul__(self, other: Tensor | Plain) -> Self:
        self._receive(self @ other)
        return self

    # Reading values

    def numpy(self) -> np.ndarray:
        """Wait for pending writes and return a copy of the values.

        Inside a task that lists this array, return the memory itself: writable if it is among the writes.
        """
        if (number := self._number) is not None:
            return np.array(number)
        if (values := compiled.release(self, _LAST_USE)) is not NotImplemented:
            return values
        if (data := self._memory) is None:
            data = self._data
        if data.size <= _CHEAP_COPY and self._variable is None and lowlevel.Recorder.active is None:
            values = data.copy()
            if self._variable is None:  # no task has named it, even meanwhile
                return values
        is_last_use = data.size > _CHEAP_COPY and sys.getrefcount(self) == _LAST_USE
        copy = functools.partial(_taken, self) if is_last_use else data.copy
        if (whole := self._variable) is not None:
            lowlevel.take_over(whole)
        is_brief = data.size <= BRIEF_ELEMENTS and not lowlevel.in_task()
        if is_brief and (values := at_once(copy, (), map(variable_in, (self,)), None)) is not BUSY:
            return values
        if access := holds(var := self._var):
            view = self._exported().view()
            view.flags.writeable &= access == "write"
            return view
        return call(engines.get(), copy, (var,), (), "numpy")

    def to_numpy(self) -> np.ndarray:
        """As `numpy`, by the name that matplotlib and other libraries look for."""
        return self.numpy()

    def _exported(self) -> np.ndarray:
        """Return the memory, noting its variable in case the caller wraps it again."""
        variable_of(self._data, self._block)
        return self._data

    def _shared_memory(self) -> np.ndarray:
        """Wait for pending ops, since the caller may write, and return the memory itself."""
        if self._memory is None or self._variable is not None:  # or else no task or term has named it
            if holds(self._var):
                return self.numpy()
            lowlevel.wait_for_ops(engines.get(), self._var)
        if self._data.flags.writeable:
            lowlevel.share(self._block)
        return self._exported().view()

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            return np.asarray(self._shared_memory(), dtype, copy=False)
        return np.array(self.numpy(), dtype, copy=True if copy and holds(self._var) else None)

    def __dlpack__(
        self, *, stream: Any = None, max_version: Any = None, dl_device: Any = None, copy: bool | None = None
    ) -> object:
        options = {"stream": stream, "max_version": max_version, "dl_device": dl_device, "copy": copy}
        return self._shared_memory().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._data.__dlpack_device__()

    def __await__(self) -> Generator[Any, None, np.ndarray]:
        return self._numpy_async().__await__()

    async def _numpy_async(self) -> np.ndarray:
        if holds(self._var):
            return self.numpy()
        engine = await lowlevel.wait_for_room(None)
        return await lowlevel.call_async(engine, self._data.copy, (self._var,), (), "numpy")

    def item(self, *position: Any) -> Any:
        """Wait, and return the only element, or the one at a position, as a Python number."""
        return (self.numpy() if (number := self._number) is None else number).item(*position)

    def tolist(self) -> Any:
        """Wait, and return the values as nested lists."""
        return self.numpy().tolist()

    def __bool__(self) -> bool:
        return bool(self.numpy() if (number := self._number) is None else number)

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __index__(self) -> int:
        if self.ndim or self.dtype.kind not in "iu":  # NumPy asks this of any index, so it must not wait
            raise TypeError(f"expected one integer, got an array of {self.dtype}{list(self.shape)}")
        return self.item()

    def __trunc__(self) -> int:
        return int(self)

    def __round__(self, digits: int | None = None) -> float:
        return round(self.item(), digits)

    def __contains__(self, value: object) -> bool:
        return value in self.numpy()

    def __format__(self, spec: str) -> str:
        return format(self.numpy(), spec)

    def __len__(self) -> int:
        return self.shape[0] if self.shape else len(self._data)

    def __iter__(self) -> Iterator["NDArray"]:
        return (self[index] for index in range(len(self)))

    def __reduce__(self) -> tuple[Any, ...]:
        taken = pickling.snapshot() if hasattr(pickling, "snapshot") else None
        values = None if taken is None else taken.values.pop(id(self), None)
        return array, (self.numpy() if values is None else values,)

    def __hash__(self) -> int:
        return hash(self.item()) if self._is_scalar else object.__hash__(self)

    def __sizeof__(self) -> int:
        return object.__sizeof__(self) + self.nbytes  # Dask weighs what it stores and sends by this


def _install(may_compile: bool) -> None:
    from .installing import install

    install(NDArray, may_compile)


run_plain_operands_as(NDArray)
compiled.install.append(_install)


def assign_together(engine: Engine, pairs: Sequence[tuple[NDArray, NDArray | np.ndarray]]) -> None:
    """Push one task that overwrites each array with a value of its shape, so that nothing sees only some."""
    sources = [x if isinstance(x, NDArray) else NDArray(snapshot(x)) for _, x in pairs]
    goals, writes = [goal._data for goal, _ in pairs], tuple({goal._var for goal, _ in pairs})
    read, written = {source._var for source in sources}, set(writes)
    blocks = {goal._block for goal, _ in pairs}
    values = [(source._data, source._block in blocks) for source in sources]

    def assign() -> None:
        # A source that is also overwritten here, as in a swap, is read first.
        before = [data.copy() if is_goal else data for data, is_goal in values]
        for goal, value in zip(goals, before, strict=True):
            np.copyto(goal, value)

    replaced = tuple(written - read)
    submit(engine, assign, tuple(read - written), writes, "copy", replaced, Recovery(writes, contains=True))


def array(data: ArrayLike, dtype: DTypeLike | None = None) -> NDArray:
    """Return an NDArray with a copy of `data`."""
    if isinstance(data, NDArray):
        return (data.copy() if dtype is None else data.astype(dtype))._as_storage()
    return NDArray(checked(data, dtype, copy=True))


def asarray(data: ArrayLike, dtype: DTypeLike | None = None) -> NDArray:
    """Return an NDArray on the memory of a NumPy array, with any strides. Another dtype takes a copy.

    Changes made through the NumPy array are not ordered, except in a task that lists this as a write.
    """
    if isinstance(data, NDArray):
        return data if dtype is None or data.dtype == dtype else data.astype(dtype)
    shared = checked(data, dtype)
    var = variable_of(shared, MemoryVar(shared.nbytes))
    if (shared is data or not shared.flags.owndata) and outermost(shared).flags.writeable:
        lowlevel.share(var)
    return NDArray(shared.view(), var)  # a view: the owner may reassign its array's shape


def from_dlpack(source: Any) -> NDArray:
    """Return an NDArray on the memory of any CPU tensor that speaks DLPack."""
    return source if isinstance(source, NDArray) else asarray(np.from_dlpack(source))


def full(shape: int | Sequence[int], fill_value: ArrayLike, dtype: DTypeLike = "float32") -> NDArray:
    """Return an NDArray filled with one value."""
    return NDArray(np.full(as_shape(shape), fill_value, as_dtype(dtype)))


def zeros(shape: int | Sequence[int], dtype: DTypeLike = "float32") -> NDArray:
    """Return an NDArray of zeros."""
    return NDArray(np.zeros(as_shape(shape), as_dtype(dtype)))


def ones(shape: int | Sequence[int], dtype: DTypeLike = "float32") -> NDArray:
    """Return an NDArray of ones."""
    return full(shape, 1, dtype)
