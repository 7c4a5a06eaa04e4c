"""Arrays whose operations are engine tasks."""

import functools
import operator
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np

from treadle import engine as engines
from treadle.engine import Var, _holds
from treadle.graph import Op, as_dtype, as_shape, freeze
from treadle.ops._internal import Tensor, get, registry, run_plain_operands_as

from ._arrays import checked, snapshot
from ._eager import EXACT_UFUNCS, SMALL, adapt_numbers, check_fit, launch, quietly
from ._sharing import is_all_of, variable_of

_NUMBERS = (int, float)


def _in_place(op: str) -> Callable[[Any, Any], Any]:
    ufunc = EXACT_UFUNCS.get(op)

    def update(self: "NDArray", other: Any) -> "NDArray":
        data = self._data
        if ufunc and type(other) in _NUMBERS and self._is_small_float and abs(other) < 1e300:
            work = functools.partial(quietly, ufunc, data, other, data)
            engines.get()._submit_brief(work, (), (self._var,), op)
        else:
            self._write(get(op), (self, other))
        return self

    return update


class NDArray(Tensor):
    """An array with an engine variable. Operations return at once; reading the values waits for them.

    Make one with `td.array` or `td.asarray`. Views share their base's variable.
    """

    __slots__ = ("__weakref__", "_data", "_is_small_float", "_var")
    _precedence = 1

    def __init__(self, data: np.ndarray, var: Var | None = None) -> None:
        if not isinstance(data, np.ndarray) or not data.dtype.isnative:
            raise TypeError("make an NDArray with td.array or td.asarray")
        self._data = data
        self._var = var or Var()
        self._is_small_float = data.size <= SMALL and data.dtype.kind == "f" and data.flags.writeable

    @property
    def shape(self) -> tuple[int, ...]:  # type: ignore[override]
        """The sizes."""
        return self._data.shape

    @property
    def dtype(self) -> np.dtype:  # type: ignore[override]
        """The type of the elements."""
        return self._data.dtype

    @property
    def itemsize(self) -> int:
        """The bytes of one element."""
        return self._data.itemsize

    @property
    def nbytes(self) -> int:
        """The bytes of all the elements."""
        return self._data.nbytes

    @property
    def version(self) -> int:
        """The number of writes to this memory that have ended."""
        return self._var.version

    # Pushing work

    @staticmethod
    def _constant(data: Any) -> "NDArray":
        return array(data)

    @staticmethod
    def _apply(op: Op, operands: Sequence[Any], attrs: Mapping[str, Any], name: str | None) -> Any:
        attrs = {key: freeze(a.numpy() if isinstance(a, NDArray) else a) for key, a in attrs.items()}
        arrays, reads = _gather(op, operands)
        lowered, engine = launch(op, attrs, arrays), engines.get()
        if lowered.is_view and reads and arrays[0].flags.aligned:
            windows = op.results(op.reference(arrays[0], **attrs))  # type: ignore[misc]
            # NumPy gives a single element as a copy, which would not wait for pending writes.
            if all(
                type(w) is np.ndarray and (not w.size or np.may_share_memory(w, arrays[0])) for w in windows
            ):
                results = [NDArray(window, reads[0]) for window in windows]
                return tuple(results) if op.outputs else results[0]
        updated = tuple(_updated(op, operands, index) for index in op.mutates)
        if op.name in EXACT_UFUNCS and lowered.results[0].size <= SMALL:
            filled = [np.empty(lowered.results[0].shape, lowered.results[0].dtype)]
            work: Any = functools.partial(quietly, EXACT_UFUNCS[op.name], *arrays, *filled)
        else:
            work, filled = lowered.task(engine, arrays)
        results = [NDArray(data) for data in filled]
        writes = tuple(dict.fromkeys([*(result._var for result in results), *updated]))
        submit = engine._submit_brief if lowered.is_brief else engine._submit
        submit(work, tuple(var for var in reads if var not in updated), writes, name or op.name)
        return tuple(results) if op.outputs else results[0]

    def _write(self, op: Op, operands: Sequence[Any]) -> None:
        """Push `self[...] = op(*operands)`, with the result that NumPy gives when they overlap."""
        data, engine = self._data, engines.get()
        if not data.flags.writeable:
            raise ValueError("this array is read-only")
        arrays, reads = _gather(op, operands)
        lowered = launch(op, {}, arrays, data)
        if op.name in EXACT_UFUNCS and data.size <= SMALL:
            work: Any = functools.partial(quietly, EXACT_UFUNCS[op.name], *arrays, data)
        elif op.name == "copy" and data.size <= SMALL:
            work = functools.partial(quietly, np.copyto, data, arrays[0], "unsafe")
        elif any(_overlaps_elsewhere(operand, data) for operand in arrays):
            return self._write(get("copy"), [self._apply(op, operands, {}, None)])
        else:
            work, _ = lowered.task(engine, [*arrays, data])
        own = (self._var,)
        replaced = own if self._var not in reads and is_all_of(data) else ()
        submit = engine._submit_brief if lowered.is_brief else engine._submit
        submit(work, tuple(var for var in reads if var is not self._var), own, op.name, replaced)

    def _receive(self, result: Any) -> None:
        check_fit(result, self, "same_kind")
        self._write(get("copy"), [result])

    __iadd__, __isub__, __imul__ = _in_place("add"), _in_place("subtract"), _in_place("multiply")
    __itruediv__, __ifloordiv__ = _in_place("divide"), _in_place("floor_divide")
    __imod__, __ipow__ = _in_place("remainder"), _in_place("power")
    __iand__, __ior__, __ixor__ = _in_place("bitwise_and"), _in_place("bitwise_or"), _in_place("bitwise_xor")
    __ilshift__, __irshift__ = _in_place("left_shift"), _in_place("right_shift")

    def __imatmul__(self, other: Any) -> Self:
        self._receive(self @ other)
        return self

    def __getitem__(self, index: Any) -> Any:
        items = index if isinstance(index, tuple) else (index,)
        if all(map(_is_basic, items)):
            # The trailing ... makes even a single element a view, which is made without reading it.
            return NDArray(self._data[items if ... in items else (*items, ...)], self._var)
        if len(items) == 1 and _kind(items[0]) in "iu":
            return super().__getitem__(items[0])
        # A mask's result has a shape that depends on its values, so this waits for the index.
        key = tuple(map(_settled_index, items))
        result = NDArray(np.empty(np.broadcast_to(False, self.shape)[key].shape, self.dtype))
        data, filled = self._data, result._data
        engines.get()._submit(lambda: np.copyto(filled, data[key]), (self._var,), (result._var,), "getitem")
        return result

    def __setitem__(self, index: Any, value: Any) -> None:
        items = index if isinstance(index, tuple) else (index,)
        if not isinstance(value, NDArray):
            value = NDArray(snapshot(checked(value, None if isinstance(value, np.ndarray) else self.dtype)))
        if all(map(_is_basic, items)):
            goal = self[items]
            while value.ndim > goal.ndim and value.shape[0] == 1:
                value = value[0]
            # `a[i] += x` ends by assigning the updated view to itself.
            if not (value._var is self._var and _same_elements(value._data, goal._data)):
                goal._write(get("copy"), [value])
            return
        key = tuple(map(_settled_index, items))
        check_fit(value, np.broadcast_to(self.dtype.type(0), self.shape)[key], "unsafe")
        reads = () if value._var is self._var else (value._var,)
        work = functools.partial(quietly, operator.setitem, self._data, key, value._data)
        engines.get()._submit(work, reads, (self._var,), "setitem")

    # Reading values

    def numpy(self) -> np.ndarray:
        """Wait for pending writes and return a copy of the values.

        Inside a task that lists this array, return the memory itself: writable if it is among the writes.
        """
        if access := _holds(self._var):
            view = self._exported().view()
            view.flags.writeable &= access == "write"
            return view
        return engines.get()._call(self._data.copy, (self._var,), (), "numpy")

    def _exported(self) -> np.ndarray:
        """Return the memory, noting its variable in case the caller wraps it again."""
        variable_of(self._data, self._var)
        return self._data

    def _settled(self) -> np.ndarray:
        """Wait for pending reads and writes, since the caller may write, and return the memory itself."""
        if not _holds(self._var):
            engines.get().wait_for_var(self._var)
        return self._exported()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            return np.asarray(self._settled(), dtype, copy=False)
        return np.array(self.numpy(), dtype, copy=True if copy and _holds(self._var) else None)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        """Push the ufuncs that are ops. Leave the others, and writes into NumPy arrays, to NumPy."""
        outputs = kwargs.get("out", ())
        is_op = method == "__call__" and ufunc.__name__ in registry
        if is_op and not kwargs:
            return super().__array_ufunc__(ufunc, method, *inputs)
        if is_op and len(kwargs) == 1 and outputs and isinstance(outputs[0], NDArray):
            outputs[0]._receive(super().__array_ufunc__(ufunc, method, *inputs))
            return outputs[0]
        if any(isinstance(x, NDArray) for x in (*outputs, *inputs[: method == "at"])):
            return NotImplemented
        return getattr(ufunc, method)(*[x.numpy() if isinstance(x, NDArray) else x for x in inputs], **kwargs)

    def __dlpack__(self, **options: Any) -> Any:
        return self._settled().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._data.__dlpack_device__()

    def __await__(self) -> Generator[Any, None, np.ndarray]:
        return self._numpy_async().__await__()

    async def _numpy_async(self) -> np.ndarray:
        if _holds(self._var):
            return self.numpy()
        engine = engines.get()
        await engine._room()
        return await engine._submit(self._data.copy, (self._var,), (), "numpy")

    def item(self) -> Any:
        """Wait, and return the only element as a Python number."""
        return self.numpy().item()

    def tolist(self) -> Any:
        """Wait, and return the values as nested lists."""
        return self.numpy().tolist()

    def __bool__(self) -> bool:
        return bool(self.numpy())

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __index__(self) -> int:
        if self.ndim or self.dtype.kind not in "iu":  # NumPy asks this of any index, so it must not wait
            raise TypeError(f"expected one integer, got an array of {self.dtype}{list(self.shape)}")
        return self.item()

    def __round__(self, digits: int | None = None) -> Any:
        return round(self.item(), digits)

    def __contains__(self, value: Any) -> bool:
        return value in self.numpy()

    def __format__(self, spec: str) -> str:
        return format(self.numpy(), spec)

    def __len__(self) -> int:
        return len(self._data)

    def __iter__(self) -> Iterator["NDArray"]:
        return (self[index] for index in range(len(self)))

    def __reduce__(self) -> tuple[Any, ...]:
        return array, (self.numpy(),)

    def __repr__(self) -> str:
        return f"<NDArray {self.dtype}{list(self.shape)}, version {self.version}>"

    def __str__(self) -> str:
        return str(self.numpy())


run_plain_operands_as(NDArray)


def _gather(op: Op, operands: Sequence[Any]) -> tuple[list[np.ndarray], tuple[Var, ...]]:
    """Return the operands' memory and variables. A bare array is copied, since its owner may change it."""
    arrays = [
        x._data if isinstance(x, NDArray) else x if type(x) in _NUMBERS else snapshot(checked(x))
        for x in operands
    ]
    return adapt_numbers(op, arrays), tuple({x._var: None for x in operands if isinstance(x, NDArray)})


def _updated(op: Op, operands: Sequence[Any], index: int) -> Var:
    if not isinstance(operands[index], NDArray) or not operands[index]._data.flags.writeable:
        raise TypeError(f"{op.name} updates operand {index}, so it must be a writable NDArray")
    return operands[index]._var


def _is_basic(item: Any) -> bool:
    return item is None or item is ... or type(item) in (int, slice) or isinstance(item, np.integer)


def _settled_index(item: Any) -> Any:
    """Return one item of an index in a form that its owner cannot change. An empty list picks nothing."""
    if _is_basic(item):
        return item
    index = np.array(item)
    return index.astype(np.intp) if isinstance(item, list | tuple) and not index.size else index


def _kind(item: Any) -> str:
    return (item if isinstance(item, NDArray) else np.asarray(item)).dtype.kind


def _same_elements(first: np.ndarray, second: np.ndarray) -> bool:
    return first is second or first.__array_interface__ == second.__array_interface__


def _overlaps_elsewhere(operand: np.ndarray, goal: np.ndarray) -> bool:
    return np.may_share_memory(operand, goal) and not _same_elements(operand, goal)


def array(data: Any, dtype: Any = None) -> NDArray:
    """Return an NDArray with a copy of `data`."""
    if isinstance(data, NDArray):
        return data.copy() if dtype is None else data.astype(dtype)
    return NDArray(checked(data, dtype, copy=True))


def asarray(data: Any, dtype: Any = None) -> NDArray:
    """Return an NDArray on the memory of a NumPy array, with any strides. Another dtype takes a copy.

    Treadle does not see changes made through the NumPy array, except in a task that lists this as a write.
    """
    if isinstance(data, NDArray):
        return data if dtype is None or data.dtype == dtype else data.astype(dtype)
    shared = checked(data, dtype)
    return NDArray(shared.view(), variable_of(shared))  # a view: the owner may reassign its array's shape


def from_dlpack(source: Any) -> NDArray:
    """Return an NDArray on the memory of any CPU tensor that speaks DLPack."""
    return source if isinstance(source, NDArray) else asarray(np.from_dlpack(source))


def full(shape: Any, fill_value: Any, dtype: Any = "float32") -> NDArray:
    """Return an NDArray filled with one value."""
    return NDArray(np.full(as_shape(shape), fill_value, as_dtype(dtype)))


def zeros(shape: Any, dtype: Any = "float32") -> NDArray:
    """Return an NDArray of zeros."""
    return NDArray(np.zeros(as_shape(shape), as_dtype(dtype)))


def ones(shape: Any, dtype: Any = "float32") -> NDArray:
    """Return an NDArray of ones."""
    return full(shape, 1, dtype)
