"""The shapes and dtypes of what NumPy's functions will return, found without the operands' values.

A function that may raise or warn over values, as `linalg.inv` does, has no rule: programs catch that at the
call. A rule raises whenever it is in doubt, and the call then waits.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from treadle.graph import Axes, Shape, get

Rule = Callable[..., Shape]  # takes the function's arguments, with `hollow` arrays

_NOTHING = np.dtype([])


def hollow(array: np.ndarray) -> np.ndarray:
    """Return an array of this shape whose elements have no bytes, so that moving them costs nothing."""
    return np.empty(array.shape, _NOTHING)


def tiny(array: np.ndarray) -> np.ndarray:
    """Return an array of this dtype and rank on which a function shows its results' dtypes."""
    return np.ones([min(size, 2) for size in array.shape], array.dtype)


def _same(x: np.ndarray, *args: object, **kwargs: object) -> Shape:
    return x.shape


def _broadcast(*operands: np.ndarray, out: tuple[Any, ...] = (), **kwargs: object) -> Shape:
    given: list[Any] = [x for x in (*operands, *out, kwargs.get("where")) if x is not None]
    shape = np.broadcast_shapes(*map(np.shape, given))
    if any(x is None or x.shape != shape for x in out):
        raise ValueError
    return shape


def _outer(a: np.ndarray, b: np.ndarray) -> Shape:
    return np.shape(a) + np.shape(b)


def _reduced(x: np.ndarray, axis: Axes = None, *, keepdims: bool = False, dtype: object = None) -> Shape:
    axes = range(x.ndim) if axis is None else normalize_axis_tuple(axis, x.ndim)
    return tuple(1 if i in axes else n for i, n in enumerate(x.shape) if keepdims or i not in axes)


def _along(x: np.ndarray, axis: int | None = -1, *args: object, **kwargs: object) -> Shape:
    return (x.size,) if axis is None else x.shape


def _scanned(x: np.ndarray, axis: int | None = None, dtype: object = None) -> Shape:
    return _along(x, axis)


def _differences(x: np.ndarray, n: int = 1, axis: int = -1) -> Shape:
    if n < 1:
        raise ValueError
    return _resized(x, axis, max(x.shape[axis] - n, 0))


def _resized(x: np.ndarray, axis: int, size: int) -> Shape:
    axis = normalize_axis_index(axis, x.ndim)
    return (*x.shape[:axis], size, *x.shape[axis + 1 :])


def _transformed(size: Callable[[int, int | None], int]) -> Rule:
    def rule(x: np.ndarray, n: int | None = None, axis: int = -1, norm: str | None = None) -> Shape:
        return _resized(x, axis, size(x.shape[axis], n))

    return rule


def _transformed_whole(x: np.ndarray, *, axes: object = None, norm: str | None = None) -> Shape:
    return x.shape


def _triangle(x: np.ndarray, k: int = 0) -> Shape:
    return x.shape * 2 if x.ndim == 1 else x.shape


def _moving(function: Callable[..., np.ndarray]) -> Rule:
    return lambda *args, **kwargs: function(*args, **kwargs).shape


_MOVING = np.append, np.column_stack, np.concatenate, np.dstack, np.hstack, np.stack, np.tile, np.vstack
_RULES: dict[object, Rule] = {
    **{function: _moving(function) for function in _MOVING},
    **dict.fromkeys([np.angle, np.around, np.round, np.sinc, np.ndarray.astype], _same),
    **dict.fromkeys([np.fft.fftshift, np.fft.ifftshift, np.roll], _same),
    **dict.fromkeys([np.all, np.any, np.argmax, np.argmin, np.count_nonzero, np.max, np.mean], _reduced),
    **dict.fromkeys([np.median, np.min, np.prod, np.ptp, np.std, np.sum, np.var], _reduced),
    **dict.fromkeys([np.argsort, np.sort], _along),
    **dict.fromkeys((np.cumprod, np.cumsum), _scanned),
    np.tril: _triangle,
    np.triu: _triangle,
    **dict.fromkeys((np.fft.fft, np.fft.ifft), _transformed(lambda size, n: n or size)),
    **dict.fromkeys([np.fft.fft2, np.fft.fftn, np.fft.ifft2, np.fft.ifftn], _transformed_whole),
    np.fft.rfft: _transformed(lambda size, n: (n or size) // 2 + 1),
    np.fft.irfft: _transformed(lambda size, n: n or 2 * (size - 1)),
    np.copy: lambda x, *, order="K": x.shape,
    np.diff: _differences,
    np.matmul: lambda a, b: get("matmul").shape(a.shape, b.shape),  # type: ignore[dict-item, return-value]
    np.nan_to_num: lambda x, **limits: x.shape,
    np.outer: lambda a, b: (a.size, b.size),
    np.where: lambda condition, x, y: _broadcast(condition, x, y),
}


def shape_rule(function: Callable[..., Any]) -> Rule | None:
    """Return the rule for the shape that all of a function's results have, if there is one."""
    ufunc = getattr(function, "__self__", function)
    if isinstance(ufunc, np.ufunc) and not ufunc.signature and ufunc is getattr(np, ufunc.__name__, None):
        return _broadcast if ufunc is function else _outer if function.__name__ == "outer" else None
    return _RULES.get(function)
