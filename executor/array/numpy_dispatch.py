"""NumPy's ufuncs and functions on NDArrays, by its protocols (NEP 13 and NEP 18).

What is an op is pushed. The rest is left to NumPy, on the arrays' own memory and in its turn.
"""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from treadle import engine as engines
from treadle.engine.lowlevel import MemoryVar, call
from treadle.graph import Op, Tensor, get, has_own_ufuncs, op_of_ufunc

from .eager import quietly

Args = Sequence[Any]
Keywords = Mapping[str, Any]

# The functions that write into their first argument, with its name.
_IN_PLACE: dict[Any, str] = {
    np.copyto: "dst",
    np.fill_diagonal: "a",
    np.place: "arr",
    np.put: "a",
    np.put_along_axis: "arr",
    np.putmask: "a",
}
_REDUCTIONS = ("all", "any", "max", "mean", "min", "prod", "std", "sum", "var")
# The functions that hand `out` to the array's method of their name.
_FORWARDING = {
    getattr(np, name) for name in (*_REDUCTIONS, "amax", "amin", "argmax", "argmin", "cumprod", "cumsum")
}
_NUMPYS_KEYWORDS = frozenset(["initial", "mean", "where"])  # of reductions; no op takes them


class NumPyDispatch(Tensor):
    """The part of NDArray that answers NumPy."""

    __slots__ = ()
    _data: np.ndarray
    _var: MemoryVar

    def numpy(self) -> np.ndarray:
        raise NotImplementedError

    def _receive(self, result: Any) -> None:
        raise NotImplementedError

    @staticmethod
    def _of_result(result: np.ndarray | np.generic) -> "NumPyDispatch":
        """Return an array that takes over what NumPy has just computed."""
        raise NotImplementedError

    @classmethod
    def _apply_in_numpy(cls, op: Op, operands: Args, attrs: Keywords) -> Any:
        raise TypeError(f"{op.name}: expected real operands, got complex ones")

    def _write_in_numpy(self, op: Op, operands: Args) -> None:
        raise TypeError(f"{op.name}: expected real operands, got complex ones")

    def __repr__(self) -> str:
        return f"<NDArray {self.dtype}{list(self.shape)}, version {self._var.version}>"

    def __str__(self) -> str:
        return str(self.numpy())

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        outputs = kwargs.get("out", ())
        written = [x for x in (*outputs, *inputs[: method == "at"]) if isinstance(x, NumPyDispatch)]
        operands = (*inputs, *outputs, kwargs.get("where"))
        if any(map(has_own_ufuncs, operands)):
            return NotImplemented if written else _on_copies(getattr(ufunc, method), inputs, kwargs)
        if method == "__call__" and len(kwargs) == len(written) and op_of_ufunc(ufunc, inputs):
            result = super().__array_ufunc__(ufunc, method, *inputs)
            if written:
                written[0]._receive(result)
            return written[0] if written else result
        if any(isinstance(x, Tensor) and not isinstance(x, NumPyDispatch) for x in operands):
            return NotImplemented
        return _in_turn(getattr(ufunc, method), inputs, kwargs, written)

    def __array_function__(self, func: Any, types: Collection[type], args: Args, kwargs: Keywords) -> Any:
        if not all(issubclass(kind, NumPyDispatch) or _is_plain(kind) for kind in types):
            return _on_copies(func, args, kwargs)
        if not hasattr(func, "_implementation"):  # a function that makes an array, called with `like`
            return self._of_result(np.array(func(*args, **kwargs)))
        if func in (np.shares_memory, np.may_share_memory):
            return func(*_replaced(args, lambda array: array._data), **kwargs)
        is_forwarded = func in _FORWARDING and isinstance(_first(args, kwargs, "a"), Tensor)
        goals = [] if is_forwarded else [kwargs.get("out")]
        if func in _IN_PLACE:
            goals.append(_first(args, kwargs, _IN_PLACE[func]))
        elif func is np.nan_to_num and not _first(args[1:], {"copy": True, **kwargs}, "copy"):
            goals.append(_first(args, kwargs, "x"))
        if written := [goal for goal in goals if isinstance(goal, NumPyDispatch)]:
            return _in_turn(func._implementation, args, kwargs, written)
        return func._implementation(*args, **kwargs)


def has_complex(operands: Args, attrs: Keywords) -> bool:
    """Return whether an op involves complex numbers, for which there are no kernels."""
    for x in operands:
        if type(x) is complex or (hasattr(x, "dtype") and x.dtype.kind == "c"):
            return True
    return False


def _reduction(name: str) -> Callable[..., Any]:
    own = getattr(Tensor, name)

    def method(self: NumPyDispatch, *args: Any, **kwargs: Any) -> Any:
        if _NUMPYS_KEYWORDS.isdisjoint(kwargs):
            return own(self, *args, **kwargs)
        names = list(inspect.signature(get(name).function).parameters)[1:]  # type: ignore[arg-type]
        given = dict(zip(names, args, strict=False), **kwargs)
        given = {key: x for key, x in given.items() if x is not None and key != "name"}
        written = [given["out"]] if isinstance(given.get("out"), NumPyDispatch) else []
        result = _in_turn(
            lambda data, **rest: quietly(lambda: getattr(np, name)(data, **rest)), [self], given, written
        )
        return result if "out" in given else self._of_result(result)

    method.__name__, method.__doc__ = name, own.__doc__
    return method


for _name in _REDUCTIONS:
    setattr(NumPyDispatch, _name, _reduction(_name))


def _is_plain(kind: type[Any]) -> bool:
    return kind.__array_function__ is np.ndarray.__array_function__


def _first(args: Args, kwargs: Keywords, name: str) -> Any:
    return args[0] if args else kwargs.get(name)


def _replaced(item: object, replace: Callable[[NumPyDispatch], Any]) -> Any:
    """Return arguments with something else for each NDArray among them."""
    if isinstance(item, NumPyDispatch):
        return replace(item)
    if type(item) is dict:
        return {key: _replaced(each, replace) for key, each in item.items()}
    if type(item) is list or type(item) is tuple:
        return type(item)([_replaced(each, replace) for each in item])
    return item


def _arrays_in(item: object) -> list[NumPyDispatch]:
    found: list[NumPyDispatch] = []
    _replaced(item, found.append)
    return found


def _on_copies(function: Callable[..., Any], args: Args, kwargs: Keywords) -> Any:
    """Call NumPy again on copies. Another library's arrays know NumPy's arrays, but would refuse these."""
    if not _arrays_in((args, kwargs)):
        return NotImplemented
    args, kwargs = _replaced((args, kwargs), lambda array: array.numpy())
    return function(*args, **kwargs)


def _in_turn(function: Callable[..., Any], args: Args, kwargs: Keywords, written: list[NumPyDispatch]) -> Any:
    """Call NumPy on the arrays' memory while holding their variables. It must return no view of them."""
    writes = tuple({array._var for array in written})
    reads = tuple({array._var for array in _arrays_in((args, kwargs))}.difference(writes))
    args, kwargs = _replaced((args, kwargs), lambda array: array._data)

    def attempt() -> tuple[Any, Exception | None]:
        try:
            return function(*args, **kwargs), None
        except Exception as error:  # as in NumPy, a mistake leaves the arrays usable
            return None, error

    result, error = call(engines.get(), attempt, reads, writes, getattr(function, "__name__", "numpy"))
    if error is not None:
        raise error
    owners = {id(array._data): array for array in written}
    if type(result) is tuple:
        return tuple(owners.get(id(x), x) for x in result)
    return owners.get(id(result), result)
