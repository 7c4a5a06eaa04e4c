"""Deciding how a call of one of NumPy's functions runs: as an op, as a view, or as a task of NumPy's."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib import stride_tricks

from treadle.graph import Op, Tensor, get, has_own_ufuncs, op_of_ufunc

from . import compiled
from .fusion.reductions import REDUCTIONS
from .memory.ordered import Ordered
from .numpy_shortcuts import method_for, shortcut_for
from .numpy_tasks import Args, Function, Keywords, NumPyCall, replaced
from .replays import reduced

REFUSALS = TypeError, ValueError, IndexError, OverflowError, NotImplementedError
# References to a temporary in the function that it is given to, which are fewer from Python 3.14 on. A local
# variable may then have no more, so this is only a hint.
UNNAMED = (lambda x: sys.getrefcount(x))(object())
_LEFT_OUT = inspect.signature(np.sum).parameters["keepdims"].default


def _functions(names: str, module: object = np) -> list[Any]:
    return [getattr(module, name) for name in names.split()]


# They read only shapes and dtypes, which an NDArray has too.
_ON_ATTRIBUTES = frozenset(_functions("can_cast iscomplexobj isrealobj ndim result_type shape size"))
# They read no values of their first argument.
_ON_LAYOUT = frozenset(_functions("empty_like full_like isfortran ones_like zeros_like"))
_VIEWS = frozenset(
    _functions("array_split broadcast_to diagonal dsplit expand_dims flip fliplr flipud hsplit imag vsplit")
    + _functions("matrix_transpose moveaxis real rollaxis rot90 split squeeze swapaxes transpose unstack")
    + _functions("diagonal matrix_transpose", np.linalg)
    + _functions("as_strided sliding_window_view", stride_tricks)
    + _functions("view", np.ndarray)
)
_VIEWS_OF_EACH = frozenset(_functions("atleast_1d atleast_2d atleast_3d broadcast_arrays"))
# They write to their first argument, which has one of these names.
_IN_PLACE = frozenset(_functions("copyto fill_diagonal place put put_along_axis putmask"))
_FIRST = "a", "arr", "dst", "x"
# Before NumPy 2.4, its compiled functions have no signatures.
_COMPILED: dict[object, tuple[str, ...]] = {
    np.concatenate: ("arrays", "axis", "out"),
    np.dot: ("a", "b", "out"),
    np.where: ("condition", "x", "y"),
}


@functools.lru_cache(maxsize=1024)
def _parameters(function: Function) -> tuple[str, ...]:
    """Return the names of the parameters that may be given by position."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:
        return _COMPILED.get(function, ())
    return tuple(p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD)


def _by_name(function: Function, args: Args, kwargs: Keywords) -> dict[str, Any]:
    """Return a call's arguments by their parameters' names."""
    unbound = getattr(function, "__func__", None)  # so that the cache keeps no generator alive
    names = _parameters(function) if unbound is None else _parameters(unbound)[1:]
    return dict(zip(names, args, strict=False), **kwargs)


def _goals(function: Function, args: Args, kwargs: Keywords) -> list[Any]:
    """Return the arguments that a function writes to."""
    given = _by_name(function, args, kwargs)
    goals = [given.get("out")]
    is_reused = given.get("overwrite_input") or (function is np.nan_to_num and not given.get("copy", True))
    if is_reused or function in _IN_PLACE or getattr(function, "__name__", None) == "shuffle":
        goals.append(args[0] if args else next((kwargs[x] for x in _FIRST if x in kwargs), None))
    return [goal for goal in goals if goal is not None]


# Functions that an op computes. Each route takes NumPy's arguments, and raises if the op cannot.


def _reduction(name: str) -> Function:
    function = getattr(np, name)

    def route(x: Ordered, *args: object, **kwargs: object) -> Any:
        if args:
            if len(args) > 3:
                raise NotImplementedError
            kwargs = dict(**dict(zip(_parameters(function)[1:], args, strict=False)), **kwargs)
        return _op(name, x, **{key: a for key, a in kwargs.items() if a is not None and a is not _LEFT_OUT})

    return route


def _op(name: str, *args: object, **kwargs: object) -> Any:
    return get(name).function(*args, **kwargs)  # type: ignore[misc]


def _dot(a: Ordered, b: Ordered) -> Any:
    return _op("matmul" if {a.ndim, b.ndim} <= {1, 2} else "dot", a, b)


def _clip(x: Ordered, *limits: object, **named: object) -> Any:
    if len(limits) == 1 or named.keys() - {"min", "max"}:
        raise NotImplementedError
    return _op("clip", x, *limits, **named)


def _einsum(subscripts: str, first: Ordered, second: Ordered, *others: Ordered) -> Any:
    return _op("einsum", subscripts, first, second, *others)  # of one operand, NumPy's may give a view


def _concatenate(arrays: Args, axis: int = 0) -> Any:
    if not isinstance(arrays, tuple | list) or axis is None:
        raise NotImplementedError
    return _op("concatenate", arrays, axis)


_REDUCTIONS = "all any argmax argmin cumprod cumsum max mean min prod std sum var"
_REDUCING = {getattr(np, name): name for name in REDUCTIONS} | {np.amax: "max", np.amin: "min"}
_ROUTES: dict[object, Function] = {
    **{getattr(np, name): _reduction(name) for name in _REDUCTIONS.split()},
    np.amax: _reduction("max"),
    np.amin: _reduction("min"),
    np.clip: _clip,
    np.concatenate: _concatenate,
    np.dot: _dot,
    np.einsum: _einsum,
    np.outer: lambda a, b: _op("multiply", a.reshape(-1, 1), b.reshape(1, -1)),
    np.repeat: lambda a, repeats, axis=None: _op("repeat", a, repeats, axis),
    np.take: lambda a, indices, axis=None: _op("take", a, indices, axis),
    np.where: lambda condition, x, y: _op("where", condition, x, y),
}
# Methods that serve every dtype, and give a view where NumPy does
_METHODS: dict[object, Function] = {
    np.astype: lambda x, dtype, *, copy=True: x.astype(dtype, copy=copy),
    np.ravel: lambda a: a.ravel(),
    np.reshape: lambda a, shape: a.reshape(shape),
}


def _suits_ops(args: Args) -> bool:
    """Return whether the arguments hold a real NDArray, and nothing that no op computes with."""
    found = False
    for x in args[0] if args and type(args[0]) in (list, tuple) else args:
        if isinstance(x, Ordered):
            if x.dtype.kind == "c":
                return False
            found = True
        elif isinstance(x, np.ndarray) and type(x) is not np.ndarray:
            return False
    return found


def _attempt(route: Function, args: Args, kwargs: Keywords) -> Any:
    try:
        return route(*args, **kwargs)
    except (*REFUSALS, AttributeError):
        return NotImplemented  # NumPy takes more kinds of argument, and raises in its own words for the rest


def function_caller(kind: type[Ordered], function: Function, unnamed: int = 1) -> Callable[..., Any]:
    """Return a function that calls one of NumPy's, with arrays of `kind` for NumPy's.

    It sees `unnamed` references to an argument that is a temporary.
    """
    method, shortcut = (
        method_for(function),
        shortcut_for(kind, function, function in _VIEWS, function in _ROUTES),
    )
    is_ufunc, reduction = isinstance(function, np.ufunc), _REDUCING.get(function)
    formula = kind._formula(function)

    def caller(*args: Any, **kwargs: Any) -> Any:
        if formula and (result := _attempt(formula, args, kwargs)) is not NotImplemented:
            return result
        if method and (not kwargs or (is_ufunc and kwargs.keys() == {"out"} and len(args) == function.nin)):  # type: ignore[attr-defined]
            given = (*args, kwargs["out"]) if kwargs else args
            if (result := compiled.apply(method.address, given, unnamed)) is not NotImplemented:
                return result
            for x in args:
                is_costly = type(x) is kind and x._term is not None and x._term.form.is_costly
                if is_costly and sys.getrefcount(x) > unnamed + UNNAMED:
                    x._note_name()
        if shortcut and (result := shortcut(args, kwargs)) is not NotImplemented:
            return result
        if is_ufunc:
            return call_ufunc_method(kind, function, "__call__", args, kwargs)  # type: ignore[arg-type]
        if reduction and args and type(args[0]) is kind:
            if sys.getrefcount(args[0]) > UNNAMED:
                args[0]._note_name()
            if (result := reduced(args[0], reduction, args[1:], kwargs)) is not NotImplemented:
                return result
        return call_function(kind, function, args, kwargs)

    return caller


def call_function(
    kind: type[Ordered], function: Function, args: Args, kwargs: Keywords, wraps_scalars: bool = True
) -> Any:
    """Return what any function of NumPy's gives, with arrays of `kind` for NumPy's."""
    is_first = bool(args) and isinstance(args[0], Ordered)
    route = _ROUTES.get(function)
    if not (route and _suits_ops(args)):
        route = (_METHODS.get(function) if is_first else None) or kind._formula(function)
    if route and (result := _attempt(route, args, kwargs)) is not NotImplemented:
        is_numpys = not wraps_scalars and kind._formula(function) is not None and is_scalar(result)
        return result.numpy()[()] if is_numpys else result
    if function in _ON_ATTRIBUTES:
        return function._implementation(*args, **kwargs)  # type: ignore[attr-defined]
    pending = NumPyCall(kind, function, args, kwargs)
    if function in (np.shares_memory, np.may_share_memory):
        return pending.without_values(views=False)
    is_only = is_first and len(pending.arrays) == 1
    if is_only and function in _ON_LAYOUT:
        return pending.without_values(views=False)
    is_view = (is_only and function in _VIEWS) or (is_first and function in _VIEWS_OF_EACH)
    if is_view and (views := pending.without_values(views=True)) is not None:
        return views
    goals = _goals(function, args, kwargs) if pending.arrays or pending.others else ()
    return pending.run(goals, wraps_scalars or function in _ROUTES)


def call_ufunc(
    kind: type[Ordered],
    ufunc: np.ufunc,
    method: str,
    inputs: Args,
    kwargs: Keywords,
    wraps_scalars: bool = True,
) -> Any:
    """As `call_function`, for a ufunc's method. `out` is a tuple among the keywords, as NumPy passes it."""
    outputs = kwargs.get("out", ())
    if method == "__call__":
        written = [x for x in outputs if isinstance(x, Ordered)]
        if len(kwargs) == len(written) and (name := op_of_ufunc(ufunc, inputs)):
            result = kind._apply(get(name), inputs, {}, None)  # type: ignore[arg-type, call-arg]
            if written:
                written[0]._receive(result)
            return written[0] if written else result
    elif method == "outer" and not kwargs and not ufunc.signature and all(type(x) is kind for x in inputs):
        a, b = inputs
        return kind.__array_ufunc__(a, ufunc, "__call__", a[(..., *[None] * b.ndim)], b)
    goals = [x for x in (*outputs, *inputs[: method == "at"]) if x is not None]
    function = ufunc if method == "__call__" else getattr(ufunc, method)
    return NumPyCall(kind, function, inputs, kwargs).run(goals, wraps_scalars or method == "__call__")


def call_ufunc_method(kind: type[Ordered], ufunc: np.ufunc, method: str, args: Args, kwargs: Keywords) -> Any:
    """Call a ufunc's method as a user does, with `out` in any of its forms and perhaps with no NDArray."""
    function = ufunc if method == "__call__" else getattr(ufunc, method)
    if not kwargs and len(args) == ufunc.nin and method in ("__call__", "outer"):
        types = set(map(type, args))
        if kind in types and types <= {kind, int, float}:
            return call_ufunc(kind, ufunc, method, args, kwargs)
    out = kwargs.get("out")
    position = {"__call__": ufunc.nin, "reduceat": 4}.get(method, 3)
    outputs = [*(out if type(out) is tuple else [out]), *args[position : position + ufunc.nout]]
    if any(isinstance(x, Tensor) or has_own_ufuncs(x) for x in (*args, *outputs)):
        return function(*args, **kwargs)  # NumPy puts the arguments in order for `__array_ufunc__`
    return NumPyCall(kind, function, args, kwargs).run([x for x in outputs if x is not None])


def is_scalar(x: object) -> bool:
    """Return whether something is an NDArray that stands for one of NumPy's scalars."""
    return isinstance(x, Ordered) and x._is_scalar


def on_copies(function: Function, args: Args, kwargs: Keywords) -> Any:
    """Call NumPy again on copies. Another library's arrays know NumPy's arrays, but would refuse these."""
    copied: list[np.ndarray] = []

    def copy(x: Any) -> object:
        if not isinstance(x, Ordered):
            return x
        copied.append(np.asarray(x))
        return copied[-1]

    args, kwargs = replaced((args, kwargs), copy)
    return function(*args, **kwargs) if copied else NotImplemented


def has_complex(operands: Args, attrs: Keywords) -> bool:
    """Return whether an op involves complex numbers, for which there are no kernels."""
    for x in operands:
        if (kind := type(x)) is float or kind is int:
            continue
        if kind is complex or getattr(getattr(x, "dtype", None), "kind", None) == "c":
            return True
        if (kind is list or kind is tuple) and has_complex(x, attrs):
            return True
    return False


def apply_to_complex(kind: type[Ordered], op: Op, operands: Args, attrs: Keywords) -> Any:
    """Return an op's result by NumPy's function of the same meaning."""
    if isinstance(op.reference, np.ufunc) or op is get("matmul"):
        ufunc = np.matmul if op is get("matmul") else op.reference
        return NumPyCall(kind, ufunc, operands, {}).run()  # type: ignore[arg-type]
    if op.name == "astype":
        return operands[0].astype(attrs["dtype"])
    if op.view and op.reference:
        pending = NumPyCall(kind, op.reference, operands, attrs)
        views = pending.without_values(views=True)
        return pending.run(name=f"numpy.{op.name}") if views is None else views
    if op.name not in _WITH_COMPLEX or op is not get(op.name):
        raise TypeError(f"{op.name}: expected real operands, got complex ones")
    if op.name == "concatenate":
        operands = [operands]
    given = {key: x for key, x in attrs.items() if x is not None or key == "axis"}
    return NumPyCall(kind, getattr(np, op.name), operands, {**given, **_WITH_COMPLEX[op.name]}).run()


_SAME_IN_NUMPY = f"{_REDUCTIONS} argsort clip concatenate dot repeat sort take take_along_axis where"
_WITH_COMPLEX: dict[str, Keywords] = {**{name: {} for name in _SAME_IN_NUMPY.split()}, "copy": {"order": "C"}}
