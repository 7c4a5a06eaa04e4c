"""Functions that NumPy builds from slices and arithmetic, written again on NDArrays so that they fuse.

Each takes NumPy's arguments in their usual forms, and raises TypeError or NotImplementedError to leave
any other to NumPy. All but `norm` have NumPy's bits.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from .elementwise.rolling import rolled
from .fusion.layouts import Order, allocate, order_in
from .indexing import Indexing as Array
from .numpy_transforms import TRANSFORMS

_FEW = 32  # arrays that are worth an op each


def _require(condition: object) -> None:
    if not condition:
        raise NotImplementedError


def _check(*arrays: object, kinds: str = "biufc") -> None:
    """Require NDArrays that have axes and elements, and dtypes of these kinds."""
    for x in arrays:
        _require(isinstance(x, Array) and (shape := x.shape) and 0 not in shape and x.dtype.kind in kinds)


def _is_number(x: object) -> bool:
    return isinstance(x, int | float | np.integer | np.floating) or (isinstance(x, Array) and x._is_scalar)


def _order(x: Array) -> Order | None:
    """Return the order of an array's axes in memory, or None for C's, without storing it."""
    if (term := x._term) is not None:
        return term.layout if type(term.layout) is tuple else None
    return order_in(x._data)


def _empty(like: Array, shape: Sequence[int], dtype: np.dtype, order: Order | None = None) -> Array:
    return like._of_memory(allocate(tuple(shape), dtype, order), None)


def _along(axis: int, start: int | None, stop: int | None, step: int | None = None) -> tuple[slice, ...]:
    return (*[slice(None)] * axis, slice(start, stop, step))


def _diff(a: Array, n: int = 1, axis: int = -1) -> Array:
    _check(a, kinds="iufc")
    axis = normalize_axis_index(axis, a.ndim)
    _require(type(n) is int and 0 < n < a.shape[axis])
    for _ in range(n):
        a = a[_along(axis, 1, None)] - a[_along(axis, None, -1)]
    return a


def _gradient(f: Array, *spacings: Any, axis: Any = None, edge_order: int = 1) -> Array | tuple[Array, ...]:
    _check(f, kinds="f")
    axes = range(f.ndim) if axis is None else normalize_axis_tuple(axis, f.ndim)
    _require(edge_order == 1 and len(spacings) in (0, 1, len(axes)) and all(map(_is_number, spacings)))
    _require(axes and all(f.shape[each] > 2 for each in axes))
    results = []
    for each, step in zip(axes, (spacings or (1.0,)) * len(axes), strict=False):
        at = functools.partial(_along, each)
        results.append(out := _empty(f, f.shape, f.dtype, _order(f)))
        out[at(1, -1)] = (f[at(2, None)] - f[at(None, -2)]) / (2.0 * step)
        out[at(0, 1)] = (f[at(1, 2)] - f[at(0, 1)]) / step
        out[at(-1, None)] = (f[at(-1, None)] - f[at(-2, -1)]) / step
    return results[0] if len(results) == 1 else tuple(results)


# For each mode of `pad`, where the elements before and after an axis come from: a start, a stop and a step
# that count from its first element. They are given the two widths and the axis's size.
_SOURCES: dict[str, Callable[[int, int, int], tuple[tuple[int, int, int], ...]]] = {
    "edge": lambda before, after, n: ((0, 1, 1), (n - 1, n, 1)),
    "wrap": lambda before, after, n: ((n - before, n, 1), (0, after, 1)),
    "reflect": lambda before, after, n: ((before, 0, -1), (n - 2, n - 2 - after, -1)),
    "symmetric": lambda before, after, n: ((before - 1, -1, -1), (n - 1, n - 1 - after, -1)),
}


def _pad(array: Array, pad_width: Any, mode: str = "constant", **options: float) -> Array:
    _check(array)
    value = options.pop("constant_values", 0) if mode == "constant" else None
    _require(
        not options
        and (mode in _SOURCES or (type(value) in (int, float) and (not value or array.dtype.kind == "f")))
    )
    _require(type(pad_width) in (int, tuple, list) and (given := np.array(pad_width)).dtype.kind == "i")
    widths = (np.zeros((array.ndim, 2), int) + given).tolist()
    _require(given.ndim <= 2 and len(widths) == array.ndim and _order(array) is None)
    sides = [(before, after, n) for (before, after), n in zip(widths, array.shape, strict=True)]
    _require(all(min(side) >= 0 and (value is not None or max(side[:2]) < side[2] - 1) for side in sides))
    out = _empty(array, [*map(sum, sides)], array.dtype)
    inner = [slice(before, before + n) for before, _, n in sides]
    out[tuple(inner)] = array
    for axis, (before, after, n) in enumerate(sides):  # each takes the corners along with it
        part = out[(*[slice(None)] * (axis + 1), *inner[axis + 1 :])]
        for turn, (start, width) in enumerate([(0, before), (before + n, after)]):
            if width and value is not None:
                part[_along(axis, start, start + width)] = value
            elif width:
                first, last, step = _SOURCES[mode](before, after, n)[turn]
                part[_along(axis, start, start + width)] = part[
                    _along(axis, before + first, before + last, step)
                ]
    return out


def _like(value: int | None, a: Array, /) -> Array:
    """Only for a term, which is not to be stored for the sake of its layout."""
    _require(isinstance(a, Array) and a._term is not None)
    out = _empty(a, a.shape, a.dtype, _order(a))
    if value is not None:
        out._data.fill(value)
    return out


def _stack(arrays: Sequence[Array], axis: int = 0) -> Array:
    _require(type(arrays) in (list, tuple) and 0 < len(arrays) <= _FEW)
    _check(*arrays)
    first = arrays[0]
    _require(all((x.shape, x.dtype, _order(x)) == (first.shape, first.dtype, None) for x in arrays))
    axis = normalize_axis_index(axis, first.ndim + 1)
    out = _empty(first, (*first.shape[:axis], len(arrays), *first.shape[axis:]), first.dtype)
    for number, x in enumerate(arrays):
        out[(*[slice(None)] * axis, number)] = x
    return out


def _array(arrays: Sequence[Array], /) -> Array:
    return _stack(arrays)


def _spread(x: Array, shape: Sequence[int], wanted: Sequence[int]) -> Array:
    """Return an array's elements in one shape, repeated up to another."""
    x = x.reshape(shape)
    return x._of_memory(np.broadcast_to(x._data, wanted), x._block).copy()


def _meshgrid(*vectors: Array, indexing: str = "xy") -> tuple[Array, ...]:
    _check(*vectors)
    _require(indexing in ("xy", "ij") and len(vectors) > 1)
    axes = [*([1, 0] if indexing == "xy" else [0, 1]), *range(2, len(vectors))]
    shape = [vectors[axis].size for axis in axes]
    return tuple(
        _spread(x, [-1 if i == axis else 1 for i in range(len(axes))], shape)
        for x, axis in zip(vectors, axes, strict=True)
    )


def _tile(A: Array, reps: Any) -> Array:
    _check(A)
    counts = [*map(operator.index, reps if isinstance(reps, tuple | list) else [reps])]
    _require(min(counts) > 0 and _order(A) is None)
    rank = max(len(counts), A.ndim)
    pairs = [*zip([1] * (rank - len(counts)) + counts, [1] * (rank - A.ndim) + [*A.shape], strict=True)]
    tiled = _spread(A, [n for _, size in pairs for n in (1, size)], [n for pair in pairs for n in pair])
    return tiled.reshape([*map(math.prod, pairs)])


def _cross(a: Array, b: Array) -> Array:
    _check(a, b, kinds="if")
    _require(a.shape[-1] == b.shape[-1] == 3 and a.dtype == b.dtype)
    out = _empty(a, np.broadcast_shapes(a.shape, b.shape), a.dtype)
    x, y = ([each[..., i : i + 1] for i in range(3)] for each in (a, b))
    for i in range(3):
        out[..., i : i + 1] = x[i - 2] * y[i - 1] - x[i - 1] * y[i - 2]
    return out


def _norm(x: Array, ord: None = None, axis: int | None = None, keepdims: bool = False) -> Any:
    _check(x, kinds="f")
    _require(x.itemsize > 2 and (axis is None or type(axis) is int))
    _require(ord is None or (type(ord) is int and ord == 2 and (axis is not None or x.ndim == 1)))
    return np.sqrt((x * x).sum(axis, keepdims=keepdims))


def _round(a: Array, decimals: int = 0) -> Any:
    _check(a, kinds="f")
    _require(type(decimals) is int and not decimals)
    return np.rint(a)


def _isclose(a: Array, b: Any, rtol: float = 1e-5, atol: float = 1e-8) -> Any:
    _check(a, *[] if type(b) is float else [b], kinds="f")
    _require({type(rtol), type(atol)} <= {int, float} and math.isfinite(rtol + atol))
    return (abs(a - b) <= atol + rtol * abs(b)) & np.isfinite(b) | (a == b)


def _allclose(*args: Any, **kwargs: Any) -> bool:
    return bool(_isclose(*args, **kwargs).all())


def _select(condlist: Sequence[Any], choicelist: Sequence[Any], default: Array | float = 0) -> Any:
    _require(
        {type(condlist), type(choicelist)} <= {list, tuple} and 0 < len(condlist) == len(choicelist) <= _FEW
    )
    arrays = [
        x for x in (*choicelist, default) if not isinstance(x, int | float) or isinstance(x, np.generic)
    ]
    _check(*condlist, kinds="b")
    _check(*arrays, kinds="f")
    (dtype,) = {x.dtype for x in arrays}
    result: Any = dtype.type(default) if isinstance(default, int | float) else default
    for condition, choice in zip(condlist[::-1], choicelist[::-1], strict=True):
        result = np.where(condition, choice, result)
    return result


FORMULAS: dict[object, Callable[..., Any]] = {
    np.allclose: _allclose, np.around: _round, np.array: _array, np.cross: _cross, np.diff: _diff,
    np.gradient: _gradient, np.isclose: _isclose, np.linalg.norm: _norm, np.meshgrid: _meshgrid, np.pad: _pad,
    np.roll: rolled, np.round: _round, np.select: _select, np.stack: _stack, np.tile: _tile,
    np.empty_like: functools.partial(_like, None), np.ones_like: functools.partial(_like, 1),
    np.zeros_like: functools.partial(_like, 0), **TRANSFORMS,
}  # fmt: skip
