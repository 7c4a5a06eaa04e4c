"""The lowering of each reduction: which worker, reading which dtype, with which options.

The operand `x` is a view, or a Formula whose last value is reduced.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from treadle.graph.checks import some_axes, working
from treadle.kernels import Kernel
from treadle.lowering import View
from treadle.lowering.layout import dense_strides
from treadle.lowering.reductions.tiling import Elements, Worker, reduce

from . import rules as rules

_SINGLE, _DOUBLE, _LONG = np.dtype("float32"), np.dtype("float64"), np.dtype("int64")

# Fields in a state, without and with float64 elements, and rough nanoseconds for four bytes of elements.
_WORKERS = {
    "sum": (1, 2, 0.05),
    "prod": (1, 1, 0.06),
    "max": (1, 1, 0.05),
    "min": (1, 1, 0.05),
    "argmax": (2, 2, 0.08),
    "argmin": (2, 2, 0.08),
    "moments": (4, 6, 0.1),
    "length": (1, 3, 0.06),
    "exponentials": (2, 2, 0.25),
}


def run(
    lowering: Any,
    name: str,
    x: Elements,
    axes: Sequence[int],
    wanted: Sequence[tuple[int, Any]],
    divisor: float = 1,
    root: bool = False,
) -> list[View]:
    """Reduce one or more elements with a worker. Return its (number, dtype) results, with keepdims."""
    dtype = np.dtype("uint8") if x.dtype == bool else x.dtype
    narrow, wide, cost = _WORKERS[name]
    fields = wide if dtype == _DOUBLE else narrow
    finds = name.startswith("arg")
    result = x.dtype if name in ("max", "min") else _LONG if finds or dtype.kind != "f" else _DOUBLE
    kernel = Kernel("reduce", "reduce", name, dtype.name, fields)
    worker = Worker(kernel, fields, cost * dtype.itemsize / 4, [float(divisor), int(root)], [result] * 5)

    shape = rules.reduced_shape(x.shape, tuple(axes), True)
    order = lowering.natural_order(shape, x.views)
    outputs = [(number, lowering.empty(shape, kind, order)) for number, kind in wanted]
    positions = None
    if finds:
        numbering = dense_strides(tuple(size if i in axes else 1 for i, size in enumerate(x.shape)))
        positions = tuple(step if i in axes else 0 for i, step in enumerate(numbering))
    if lowering.device:
        lowering.device.reduce(lowering, name, x, axes, outputs, positions, (divisor, root))
    else:
        reduce(lowering, x, axes, worker, outputs, positions)
    return [view for _, view in outputs]


def _results(
    lowering: Any,
    name: str,
    x: Elements,
    axis: Any,
    keepdims: bool,
    *,
    empty: Sequence[float] = (),
    dtypes: Sequence[Any] = (),
    **options: Any,
) -> list[View]:
    """Return a worker's first results in `dtypes`, by default the op's. They are `empty` for no elements."""
    axes, shape = some_axes(axis, len(x.shape)), rules.reduced_shape(x.shape, axis, keepdims)
    dtypes = dtypes or [type.dtype for type in lowering.types]
    if 0 in x.shape:
        pairs = zip(empty, dtypes, strict=False)
        return [
            lowering.copy(lowering.constant(n, dtype), lowering.empty(shape, dtype)) for n, dtype in pairs
        ]
    views = run(lowering, name, x, axes, list(enumerate(dtypes)), **options)
    left = [i for i in range(len(x.shape)) if keepdims or i not in axes]
    return [view.restride(shape, [view.strides[i] for i in left]) for view in views]


def for_totals(x: Elements, result: np.dtype) -> Elements:
    """Return the elements as a sum or product of dtype `result` reads them."""
    if result.kind in "iu" and x.dtype.kind != "f":
        return x.astype(_LONG)  # wrapping early or late comes to the same
    widens = result == _DOUBLE or x.dtype == result
    return (x if widens else x.astype(result)).astype(working(result) if result.kind == "f" else _LONG)


def as_floats(x: Elements, result: np.dtype) -> Elements:
    """Return the elements as float32 if that holds them and the result, or else as float64."""
    return x.astype(_SINGLE if x.dtype.kind == "f" and _DOUBLE not in (x.dtype, result) else _DOUBLE)


def total(name: str, lowering: Any, x: Any, axis: Any, dtype: Any, keepdims: bool) -> View:
    """Lower sum or prod."""
    elements = for_totals(Elements(x), lowering.types[0].dtype)
    return _results(lowering, name, elements, axis, keepdims, empty=[name == "prod"])[0]


def mean(lowering: Any, x: Any, axis: Any, dtype: Any, keepdims: bool) -> View:
    """Lower mean."""
    result = lowering.types[0].dtype
    elements = for_totals(Elements(x), result)
    count = rules.count(elements.shape, axis)
    if result.kind != "f":
        return (_results(lowering, "sum", elements, axis, keepdims, empty=[0])[0] / count).astype(result)
    return _results(lowering, "sum", elements, axis, keepdims, empty=[math.nan], divisor=count)[0]


def extreme(name: str, lowering: Any, x: Any, axis: Any, keepdims: bool) -> View:
    """Lower min, max, argmin or argmax."""
    elements = Elements(x)
    return _results(lowering, name, elements.astype(working(elements.dtype)), axis, keepdims)[0]


def truth(name: str, lowering: Any, x: Any, axis: Any, keepdims: bool) -> View:
    """Lower any as the max of booleans, or all as their min."""
    return _results(lowering, name, Elements(x).astype(bool), axis, keepdims, empty=[name == "min"])[0]


def spread(
    root: bool, lowering: Any, x: Any, axis: Any, correction: float, keepdims: bool, dtype: Any
) -> Any:
    """Lower var, std or var_mean."""
    elements = as_floats(Elements(x), lowering.types[0].dtype)
    freedom = max(rules.count(elements.shape, axis) - correction, 0)
    empty = [0 if freedom else math.nan, math.nan]
    views = _results(lowering, "moments", elements, axis, keepdims, empty=empty, divisor=freedom, root=root)
    return views if len(views) > 1 else views[0]


def logsumexp(lowering: Any, x: Any, axis: Any, keepdims: bool) -> View:
    """Lower logsumexp."""
    elements = as_floats(Elements(x), lowering.types[0].dtype)
    return _results(lowering, "exponentials", elements, axis, keepdims, empty=[-math.inf])[0]


def norm(lowering: Any, x: Any, ord: Any, axis: Any, keepdims: bool) -> View | None:
    """Lower norm, but for the matrix norms that take singular values."""
    result = lowering.types[0].dtype
    elements = as_floats(Elements(x), result)
    sizes = elements.then("absolute", elements.dtype)
    if ord != "fro" and rules.is_matrix_norm(len(elements.shape), ord, axis):
        if ord in (2, -2, "nuc"):
            return None
        axes = some_axes(axis, len(elements.shape))
        summed = axes[0] if abs(ord) == 1 else axes[1]
        (sums,) = _results(lowering, "sum", sizes, summed, True, empty=[0], dtypes=[elements.dtype])
        return _results(lowering, "max" if ord > 0 else "min", Elements(sums), axes, keepdims, empty=[0])[0]
    if ord in (None, "fro", 2):
        return _results(lowering, "length", elements, axis, keepdims, empty=[0])[0]
    if ord in (0, 1):
        terms = sizes if ord else elements.astype(bool).astype(elements.dtype)
        return _results(lowering, "sum", terms, axis, keepdims, empty=[0])[0]
    if math.isinf(ord):
        return _results(lowering, "max" if ord > 0 else "min", sizes, axis, keepdims, empty=[0])[0]
    powers = sizes.astype(_DOUBLE).then("power", _DOUBLE, lowering.constant(float(ord)))
    (sums,) = _results(lowering, "sum", powers, axis, keepdims, empty=[0], dtypes=[_DOUBLE])
    return (sums ** (1 / ord)).astype(result)
