"""What NDArray shares with NumPy's arrays: their methods, NEP 13, NEP 18 and the array API."""

import functools
import importlib
import operator
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from treadle.engine.lowlevel import outcome
from treadle.graph import Axes, Op, Tensor, get, has_own_ufuncs
from treadle.host.imports import LateModule

from . import compiled
from .checks import is_real, is_supported
from .memory.c_api import for_good
from .memory.ordered import Ordered
from .memory.sharing import outermost
from .numpy_methods import NumPyMethods, ndarray_method

if TYPE_CHECKING:
    from . import eager, numpy_calls, numpy_shortcuts, numpy_tasks, replays
    from .fusion import methods, reductions
else:
    eager = LateModule(".eager", __package__)
    methods = LateModule(".fusion.methods", __package__)
    reductions = LateModule(".fusion.reductions", __package__)
    numpy_calls = LateModule(".numpy_calls", __package__)
    numpy_shortcuts = LateModule(".numpy_shortcuts", __package__)
    numpy_tasks = LateModule(".numpy_tasks", __package__)
    replays = LateModule(".replays", __package__)

_NUMPYS_KEYWORDS = frozenset(["casting", "initial", "mean", "mode", "order", "where"])  # no op takes them
# Called by NumPy's own names, these never give a view of an NDArray: programs rely on that.
_ON_A_COPY = frozenset([
    np.asarray_chkfinite, np.atleast_1d, np.atleast_2d, np.atleast_3d, np.broadcast_arrays, np.broadcast_to,
    np.diagonal, np.expand_dims, np.fliplr, np.flipud, np.imag, np.matrix_transpose, np.ravel, np.real,
    np.real_if_close, np.reshape, np.rot90,
])  # fmt: skip


@functools.cache
def _copying() -> int:
    return for_good(methods.method_of(get("copy"))).address


def _op_or_function(name: str, *more: str) -> Callable[..., Any]:
    """Make a method that is an op, unless it is given complex numbers or keywords that only NumPy has."""
    own, function, keywords = getattr(Tensor, name), getattr(np, name), _NUMPYS_KEYWORDS.union(more)

    def method(self: "NumPyDispatch", *args: Any, **kwargs: Any) -> Any:
        if sys.getrefcount(self) > numpy_calls.UNNAMED:
            self._note_name()
        if (
            name in reductions.REDUCTIONS
            and (result := replays.reduced(self, name, args, kwargs)) is not NotImplemented
        ):
            return result
        dtype = kwargs.get("dtype")
        if self.dtype.kind != "c" and keywords.isdisjoint(kwargs) and (dtype is None or is_real(dtype)):
            return own(self, *args, **kwargs)
        kwargs.pop("name", None)
        if name == "clip" and len(args) == 1:  # the function takes both limits by position, or neither
            args = (*args, kwargs.pop("max", None))
        return numpy_calls.call_function(type(self), function, (self, *args), kwargs)

    functools.update_wrapper(method, own)
    method.__doc__ = (
        f"{own.__doc__}\n\nGiven complex numbers, or a keyword that only NumPy has, NumPy computes it."
    )
    return method


def _part(function: Callable[..., Any], doc: str) -> Any:
    def read(self: "NumPyDispatch") -> Any:
        return numpy_calls.call_function(type(self), function, (self,), {})

    read.__doc__ = doc
    return property(read, lambda self, value: operator.setitem(read(self), ..., value))


class NumPyDispatch(NumPyMethods):
    """The part of NDArray that answers NumPy."""

    __slots__ = ()
    device = "cpu"
    """Where the array is, for the array API: always "cpu"."""

    def numpy(self) -> np.ndarray:
        raise NotImplementedError

    def _receive(self, result: Any) -> None:
        raise NotImplementedError

    @classmethod
    def _apply_in_numpy(cls, op: Op, operands: Sequence[Any], attrs: Mapping[str, Any]) -> Any:
        return numpy_calls.apply_to_complex(cls, op, operands, attrs)

    def _write_in_numpy(self, op: Op, operands: Sequence[Any]) -> None:
        function = op.reference
        if op.name == "copy":
            (value,) = operands
            eager.check_fit(value, self, "unsafe")
            if self.dtype.kind == "c":  # a copy, by a ufunc that has a loop for every complex dtype
                function, operands = np.positive, [value.astype(self.dtype, copy=False)]
            else:
                return self._receive(value.astype(self.dtype))
        numpy_tasks.NumPyCall(type(self), function, operands, {"out": (self,)}).run([self])  # type: ignore[arg-type]

    def __repr__(self) -> str:
        is_pending, error = outcome(self._var)
        if is_pending or error is not None:
            state = "pending" if is_pending else f"failed with {error!r}"
            return f"<NDArray {self.dtype}{list(self.shape)}, {state}>"
        return "NDArray" + repr(self._data).removeprefix("array").replace("\n ", "\n   ")

    def __str__(self) -> str:
        return str(self.numpy())

    def __complex__(self) -> complex:
        return complex(self.numpy().item())

    def __array_namespace__(self, *, api_version: str | None = None) -> ModuleType:
        np.empty(0).__array_namespace__(api_version=api_version)  # type: ignore[arg-type]  # checks the version
        return importlib.import_module("treadle.numpy")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        own = numpy_shortcuts.method_for(ufunc) if method == "__call__" and not kwargs else None
        if own and (result := compiled.apply(own.address, inputs, compiled.UNKNOWN)) is not NotImplemented:
            return result
        outputs = kwargs.get("out", ())
        operands = (*inputs, *outputs, kwargs.get("where"))
        if any(map(has_own_ufuncs, operands)):
            if any(isinstance(x, Ordered) for x in (*outputs, *inputs[: method == "at"])):
                return NotImplemented
            return numpy_calls.on_copies(getattr(ufunc, method), inputs, kwargs)
        if any(isinstance(x, Tensor) and not isinstance(x, Ordered) for x in operands):
            return super().__array_ufunc__(ufunc, method, *inputs, **kwargs)
        return numpy_calls.call_ufunc(type(self), ufunc, method, inputs, kwargs, wraps_scalars=False)

    def __array_function__(
        self, func: Any, types: Collection[type], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        if not all(issubclass(kind, Ordered) or _is_plain(kind) for kind in types):
            return numpy_calls.on_copies(func, args, kwargs)
        if func in _ON_A_COPY:
            args, kwargs = numpy_tasks.replaced(
                (args, kwargs), lambda x: x.copy() if isinstance(x, Ordered) else x
            )
        return numpy_calls.call_function(type(self), func, args, kwargs, wraps_scalars=False)

    all, any, max, min = map(_op_or_function, ["all", "any", "max", "min"])
    mean, prod, std, sum, var = map(_op_or_function, ["mean", "prod", "std", "sum", "var"])
    argmax, argmin, cumsum = map(_op_or_function, ["argmax", "argmin", "cumsum"])
    clip, dot, take = (_op_or_function(name, "out") for name in ("clip", "dot", "take"))
    cumprod = _op_or_function("cumprod", "dtype")
    real = _part(np.real, "The real parts, as a view that can be assigned to.")
    imag = _part(np.imag, "The imaginary parts: a view of a complex array, and zeros for a real one.")

    def astype(  # type: ignore[override]
        self,
        dtype: DTypeLike | None,
        *,
        copy: bool = True,
        name: str | None = None,
        order: str = "K",
        casting: str = "unsafe",
        subok: bool = True,
    ) -> Self:
        """Convert to `dtype`. Without `copy`, an array that has it already is returned itself."""
        wanted = np.dtype(dtype)
        if (order, casting) != ("K", "unsafe") or not is_supported(np.empty(0, wanted.newbyteorder("="))):
            return ndarray_method("astype")(self, wanted, order, casting, copy=copy)
        if not copy and self.dtype == wanted:
            return self
        if wanted.kind == "c":
            made = numpy_tasks.NumPyCall(type(self), np.ndarray.astype, (self, wanted.name), {}).run()
            made._is_scalar = self._is_scalar
            return made
        if self.dtype.kind == "c":
            return self != 0 if wanted.kind == "b" else numpy_tasks.real_part(self).astype(wanted)
        return super().astype(dtype, name=name)

    def copy(self, order: str | None = None, *, name: str | None = None) -> Self:  # type: ignore[override]
        """Return the same elements in new memory, in C order unless `order` says otherwise."""
        if order is not None:
            return ndarray_method("copy")(self, order)
        result = compiled.apply(_copying(), (self,), compiled.UNKNOWN) if name is None else NotImplemented
        return super().copy(name=name) if result is NotImplemented else result

    def repeat(  # type: ignore[override]
        self, repeats: ArrayLike, axis: int | None = None, *, name: str | None = None
    ) -> Self:
        """Repeat each element `repeats` times, which may be a number for each."""
        if name is not None:
            return super().repeat(repeats, axis, name=name)
        return numpy_calls.call_function(type(self), np.repeat, (self, repeats), {"axis": axis})

    def ravel(self, order: str = "C") -> Self:
        """Return the elements in one dimension: a view if they lie in that order, and otherwise a copy."""
        if order != "C":
            return ndarray_method("ravel")(self, order)
        return self.reshape(-1) if self._data.flags.c_contiguous else self.flatten()

    def flatten(self, order: str = "C") -> Self:
        """Return a copy of the elements in one dimension."""
        return super().flatten() if order == "C" else ndarray_method("flatten")(self, order)

    def reshape(self, *shape: int | Sequence[int], order: str = "C", copy: bool | None = None) -> Self:
        """Give the array a new shape, as a view if the layout allows. One size may be -1."""
        if not (copy or self._is_scalar):
            try:
                return self._of_memory(self._data.reshape(*shape, order=order, copy=False), self._block)  # type: ignore[call-overload]
            except numpy_calls.REFUSALS:
                pass
        if order == "C" and copy is None:
            return super().reshape(*shape)
        return ndarray_method("reshape")(self, *shape, order=order, copy=copy)

    def transpose(self, *axes: Axes) -> Self:
        """Reorder the axes; by default, reverse them."""
        return super().transpose(*axes) if axes else self.T

    @property
    def T(self) -> Self:
        """The array with its axes reversed."""
        return self if self._is_scalar else self._of_memory(self._data.T, self._block)

    def view(self, dtype: DTypeLike | None = None, type: type | None = None) -> Any:
        """Return a view of the same memory, with another `dtype` or of NumPy's class `type` if given."""
        given = [x for x in (dtype, type) if x is not None]
        if self._is_scalar:
            return ndarray_method("view")(self, *given)
        return numpy_calls.call_function(self.__class__, np.ndarray.view, (self, *given), {})

    def conjugate(self) -> Self:
        """Return the complex conjugate. A real array is its own."""
        return np.conjugate(self) if self.dtype.kind == "c" else self  # type: ignore[return-value]

    conj = conjugate

    def compress(self, condition: ArrayLike, axis: int | None = None, out: object = None) -> Self:
        """Wait, and return the slices along `axis` at which the vector `condition` is true."""
        return numpy_calls.call_function(type(self), np.compress, (condition, self, axis, out), {})

    def fill(self, value: complex) -> None:
        """Set every element to one number."""
        if np.ndim(value):
            raise ValueError(f"expected one number to fill with, got shape {np.shape(value)}")
        operator.setitem(self, ..., value)  # type: ignore[call-overload]

    def to_device(self, device: str, /, *, stream: None = None) -> Self:
        """Return the array itself, since "cpu" is the only device."""
        np.empty(0).to_device(device, stream=stream)  # type: ignore[arg-type]
        return self

    @property
    def base(self) -> Self | None:
        """For a view, an array on the whole of the memory."""
        root = outermost(self._data)
        if root is self._data or self._is_scalar or not is_supported(root):
            return None
        return type(self)(root.view(np.ndarray), self._block)

    @property
    def flags(self) -> "Flags":
        """The layout of the memory, and whether it is writable."""
        return Flags(self)

    @property
    def flat(self) -> "Flat":
        """The elements in C order, to iterate over, index and assign to."""
        return Flat(self)

    @flat.setter
    def flat(self, values: ArrayLike) -> None:
        Flat(self)[:] = values

    @property
    def data(self) -> memoryview:
        """The memory itself, once pending reads and writes have ended."""
        return np.asarray(self, copy=False).data

    @property
    def ctypes(self) -> Any:
        """As `data`, for a call through ctypes."""
        return np.asarray(self, copy=False).ctypes


class Flags:
    """An array's flags. Setting `writeable` waits for the tasks that use the array."""

    def __init__(self, array: NumPyDispatch) -> None:
        vars(self).update(_array=array)

    def __getattr__(self, name: str) -> bool:
        return getattr(vars(self)["_array"]._data.flags, name)

    def __getitem__(self, name: str) -> bool:
        return vars(self)["_array"]._data.flags[name]

    def __setattr__(self, name: str, value: bool) -> None:
        if name.lower() != "writeable":
            raise AttributeError(f"expected to set the flag 'writeable', got {name!r}")
        vars(self)["_array"].setflags(write=value)

    __setitem__ = __setattr__

    def __repr__(self) -> str:
        return repr(vars(self)["_array"]._data.flags)


class Flat:
    """An array's elements in C order."""

    def __init__(self, array: NumPyDispatch) -> None:
        self._array = array

    def __len__(self) -> int:
        return self._array.size

    def __iter__(self) -> Iterator[NumPyDispatch]:
        return map(self._array.__getitem__, np.ndindex(self._array.shape))

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self._array, dtype).ravel()

    def __getitem__(self, index: object) -> Any:
        return self._run(lambda data, key: data.flat[key], index)

    def __setitem__(self, index: object, values: ArrayLike) -> None:
        self._run(lambda data, key, new: operator.setitem(data.flat, key, new), index, values)

    def _run(self, function: Callable[..., Any], index: object, *values: ArrayLike) -> Any:
        pending = numpy_tasks.NumPyCall(type(self._array), function, (self._array, index, *values), {})
        return pending.run([self._array] if values else [], name="numpy.ndarray.flat")


def _is_plain(kind: type[Any]) -> bool:
    return kind.__array_function__ is np.ndarray.__array_function__
