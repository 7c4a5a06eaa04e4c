"""The usual calls of NumPy's functions, in a fraction of the time that `numpy_calls` takes to decide on them.

A shortcut takes a call's arguments and keywords. It gives what the general way would, or NotImplemented.
"""

import functools
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from treadle.graph import get, op_of_ufunc

from . import compiled
from .checks import is_supported
from .fusion.methods import Method, method_of
from .memory.ordered import Ordered
from .numpy_results import shape_rule
from .numpy_tasks import Function

Shortcut = Callable[[tuple[Any, ...], dict[str, Any]], Any]

_ATOMS = frozenset(
    [bool, int, float, complex, str, type(None), type, *(type(np.dtype(code)) for code in "?bBhHiIlLqQefdFD")]
)
_MAKERS = frozenset(
    getattr(np, name) for name in ["arange", "empty", "eye", "full", "identity", "linspace", "ones", "zeros"]
)
_LIKE = frozenset([np.empty_like, np.full_like, np.ones_like, np.zeros_like])
_METHODS: dict[object, str] = {np.dot: "matmul", np.where: "where", np.clip: "clip"}
_LEFT_OUT = frozenset([np.tile, np.nan_to_num])  # one's result may be of any size, and the other may write
_HARMLESS = frozenset(["axis", "decimals", "k", "keepdims", "n", "shift"])  # keywords


def _are_plain(arguments: Collection[object]) -> bool:
    """Return whether there is nothing but numbers, strings and dtypes, and tuples of those."""
    return _ATOMS.issuperset(map(type, arguments)) or all(
        type(x) in _ATOMS or (type(x) is tuple and _ATOMS.issuperset(map(type, x))) for x in arguments
    )


def _adopted(kind: type[Ordered], made: object) -> Any:
    return kind._of_memory(made, None) if type(made) is np.ndarray and is_supported(made) else NotImplemented


def _making(kind: type[Ordered], function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    is_plain = _are_plain(args) and (not kwargs or _are_plain(kwargs.values()))
    return _adopted(kind, function(*args, **kwargs)) if is_plain else NotImplemented


def _on_layout(
    kind: type[Ordered], function: Function, is_view: bool, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    if (
        not args
        or type(x := args[0]) is not kind
        or x._is_scalar
        or not _are_plain((*args[1:], *kwargs.values()))
    ):
        return NotImplemented
    made = function(data := x._data, *args[1:], **kwargs)
    if not is_view:
        return _adopted(kind, made)
    is_window = type(made) is np.ndarray and made.base is (data if data.base is None else data.base)
    return kind._of_memory(made, x._block) if is_window and is_supported(made) else NotImplemented


def _at_once(function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if len(args) > 2 or (kwargs and not (_HARMLESS.issuperset(kwargs) and _are_plain(kwargs.values()))):
        return NotImplemented
    return compiled.call(function, args, kwargs)


@functools.lru_cache(1024)
def method_for(function: Function) -> Method | None:
    """Return the method to try a call with, if that has no keywords."""
    name = _METHODS.get(function)
    if isinstance(function, np.ufunc) and function is getattr(np, function.__name__, None):
        name = op_of_ufunc(function, (0,))
    return method_of(get(name)) if name else None


def shortcut_for(kind: type[Ordered], function: Function, is_view: bool, has_op: bool) -> Shortcut | None:
    """Return the shortcut for any other function, given whether it makes views or has an op."""
    if function in _MAKERS:
        return functools.partial(_making, kind, function)
    if is_view or function in _LIKE:
        return functools.partial(_on_layout, kind, function, is_view)
    is_left_out = function in _LEFT_OUT or isinstance(function, np.ufunc) or shape_rule(function) is None
    if is_left_out or (has_op and function is not np.concatenate):
        return None
    return functools.partial(_at_once, function)
