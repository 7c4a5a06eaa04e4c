"""What the lowerings of reductions share: the dtype that the elements are read in, and emitting the steps.

A reducer is a class of `kernels.dsl.reducers`, named here by its key in `REDUCERS`. It gives several numbered
results, such as the variance and the mean, of which a lowering asks for those that it wants.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from treadle.graph import Axes
from treadle.graph.checks import some_axes, working
from treadle.graph.sizes import is_surely
from treadle.kernels import Kernel
from treadle.kernels.arguments.reductions import ReduceOptions
from treadle.lowering import Lowering, View
from treadle.lowering.layout import dense_strides
from treadle.lowering.reductions.tiling import Elements, Reduction, Worker, reduce

from .rules import reduced_shape

_SINGLE, DOUBLE, _LONG = np.dtype("float32"), np.dtype("float64"), np.dtype("int64")


class _Reducer(NamedTuple):
    """What a lowering needs to know of a reducer, without loading the compiler."""

    fields: tuple[int, int]  # in its state, without and with float64 elements
    cost: float  # nanoseconds for four bytes
    is_total: bool = False  # a state of one field is its result, before any division


_REDUCERS = {
    "sum": _Reducer((1, 2), 0.08, is_total=True),
    "prod": _Reducer((1, 1), 0.08, is_total=True),
    "max": _Reducer((1, 1), 0.05, is_total=True),
    "min": _Reducer((1, 1), 0.05, is_total=True),
    "argmax": _Reducer((2, 2), 0.08),
    "argmin": _Reducer((2, 2), 0.08),
    "moments": _Reducer((4, 6), 0.13),
    "length": _Reducer((1, 3), 0.08),
    "exponentials": _Reducer((2, 2), 0.25),
}


def run(
    lowering: Lowering,
    name: str,
    x: Elements,
    axes: Sequence[int],
    wanted: Sequence[tuple[int, np.dtype]],
    divisor: float = 1,
    root: bool = False,
) -> list[View]:
    """Reduce one or more elements with a reducer. Return the (number, dtype) results, with keepdims."""
    dtype = np.dtype("uint8") if x.dtype == bool else x.dtype
    (narrow, wide), cost, is_total = _REDUCERS[name]
    fields = wide if dtype == DOUBLE else narrow
    finds = name.startswith("arg")
    result = x.dtype if name in ("max", "min") else _LONG if finds or dtype.kind != "f" else DOUBLE
    kernel = Kernel("reduce", "reduce", name, dtype.name, fields)
    options = ReduceOptions(divisor=divisor, root=int(root))
    finishes = not (fields == 1 and is_total and is_surely(divisor, 1))  # type: ignore[arg-type]
    worker = Worker(kernel, fields, cost * dtype.itemsize / 4, options, [result] * 5, finishes=finishes)

    shape = reduced_shape(x.shape, tuple(axes), True)
    order = lowering.natural_order(shape, (x.stored or x).views)
    outputs = [(number, lowering.empty(shape, kind, order)) for number, kind in wanted]
    positions = None
    if finds:
        numbering = dense_strides(tuple(size if i in axes else 1 for i, size in enumerate(x.shape)))
        positions = tuple(step if i in axes else 0 for i, step in enumerate(numbering))
    job = Reduction(x, axes, positions, outputs)
    if override := lowering.overrides.get("reduce"):
        override(lowering, job, name, options)
    else:
        reduce(lowering, job, worker)
    return [view for _, view in outputs]


def reduced(
    lowering: Lowering,
    name: str,
    x: Elements,
    axis: Axes,
    keepdims: bool,
    *,
    empty: Sequence[float] = (),
    dtypes: Sequence[np.dtype] = (),
    divisor: float = 1,
    root: bool = False,
) -> list[View]:
    """Return a reducer's first results in `dtypes`, by default the op's. No elements give `empty`."""
    axes, shape = some_axes(axis, len(x.shape)), reduced_shape(x.shape, axis, keepdims)
    dtypes = dtypes or [type.dtype for type in lowering.types]
    if 0 in x.shape:
        pairs = zip(empty, dtypes, strict=False)
        return [
            lowering.copy(lowering.constant(n, dtype), lowering.empty(shape, dtype)) for n, dtype in pairs
        ]
    views = run(lowering, name, x, axes, list(enumerate(dtypes)), divisor, root)
    left = [i for i in range(len(x.shape)) if keepdims or i not in axes]
    return [view.restride(shape, [view.strides[i] for i in left]) for view in views]


def for_totals(x: Elements, result: np.dtype) -> Elements:
    """Return the elements as a sum or product of dtype `result` reads them."""
    if result.kind in "iu" and x.dtype.kind != "f":
        return x.astype(_LONG)  # wrapping early or late comes to the same
    widens = result == DOUBLE or x.dtype == result
    return (x if widens else x.astype(result)).astype(working(result) if result.kind == "f" else _LONG)


def as_floats(x: Elements, result: np.dtype) -> Elements:
    """Return the elements as float32 if that holds them and the result, or else as float64."""
    return x.astype(_SINGLE if x.dtype.kind == "f" and DOUBLE not in (x.dtype, result) else DOUBLE)
