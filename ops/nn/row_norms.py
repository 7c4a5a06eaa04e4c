"""Ops that rescale each row by a reduction of it: softmax, log_softmax, layer_norm and rms_norm."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from treadle.graph import Axes, Op, Plain, Shape, T, add_op, apply, define, get
from treadle.graph.checks import expect_shape, floating, some_axes, working
from treadle.graph.sizes import array_of_sizes, larger, smaller
from treadle.kernels import Kernel
from treadle.kernels.arguments.reductions import FOLD_SCRATCH, LayerNorm, Normalise, RmsNorm
from treadle.lowering import Formula, Lowering, View
from treadle.lowering.layout import ceil_div, merge_axes
from treadle.lowering.loops import tile_size
from treadle.lowering.reductions.tiling import Elements

from ..composite import full
from ..elementwise import exp, sqrt
from ..linalg.products import converted
from ..reductions.lowerings import as_floats, run
from ..reductions.rules import deviations, real_dtype, wide_mean
from .norm_gradient import norm_gradient

__all__ = ["layer_norm", "log_softmax", "rms_norm", "softmax"]

_LONGEST = 2**16  # elements in a row that one thread takes through all the passes
_GROUP = 2**11  # elements that go through the passes together
_TILE = 2**13  # elements


class _RowKernel(NamedTuple):
    """A kernel that takes rows through all its passes, and how to call it."""

    kernel: Kernel
    order: Sequence[int]  # of the result's axes; the last `rank` make a row
    rank: int
    cost: float  # rough nanoseconds for each byte
    arguments: Callable[..., Normalise] = Normalise  # given the fields of `Normalise`, adds any others


def _by_rows(lowering: Lowering, x: View, how: _RowKernel) -> View | None:
    """Emit a row kernel, if the rows are short, gapless and evenly spaced."""
    kernel, order, rank, cost, arguments = how

    def loops(axes: Sequence[int]) -> list[tuple[int, int]]:
        sizes, (steps,) = merge_axes([x.shape[i] for i in axes], [[x.strides[i] for i in axes]])
        return list(zip(sizes, steps, strict=True)) or [(1, 1)]

    (rows, row_step), *more_rows = loops(order[: len(order) - rank])
    (length, step), *more_runs = loops(order[len(order) - rank :])
    if more_rows or more_runs or step != 1 or length > _LONGEST:
        return None
    result = lowering.output(order=order)
    group = smaller(larger(1, _GROUP // length), 8)
    tile_rows = group * larger(1, tile_size(rows * length, _TILE) // (group * length))
    sizes = {"length": length, "rows": rows, "tile_rows": tile_rows, "group_rows": group}
    lowering.step(
        kernel,
        arguments(x=x, row_step=row_step * x.dtype.itemsize, y=result, **sizes),
        [result],
        tiles=ceil_div(rows, tile_rows),
        cost=rows * (4 + cost * length * x.dtype.itemsize),
        scratch=FOLD_SCRATCH + group * 128 * ceil_div(length * x.dtype.itemsize, 128),
        in_place=[(result, x)],
    )
    return result


def _by_rows_or(lowering: Lowering, x: View, how: _RowKernel | None, general: Callable[[], View]) -> View:
    """Use the row kernel if it applies, or else the general way.

    That is a reduction and an elementwise loop. Few graphs ever need it, so its kernels are not loaded ahead.
    """
    if how is not None and not lowering.overrides:
        if (result := _by_rows(lowering, x, how)) is not None:
            return result
        lowering.spare_kernels.append(how.kernel)
    return general()


def _add(formula: Formula, op: str, operands: Sequence[int], dtype: np.dtype, /, **attrs: object) -> int:
    number = formula.add(get(op), operands, attrs, dtype)
    assert number is not None  # the ops used here have a compiled form for every float
    return number


def _chain(lowering: Lowering, x: View, dtype: np.dtype, ops: Sequence[tuple[str, View | None]]) -> View:
    """Emit one loop that applies each op in turn to `x` and the op's own operand, computing in `dtype`."""
    formula = Formula([x, *(operand for _, operand in ops if operand is not None)])
    number = _add(formula, "astype", [0], dtype, dtype=dtype)
    others = iter(range(1, len(formula.inputs)))
    for op, operand in ops:
        number = _add(formula, op, [number] if operand is None else [number, next(others)], dtype)
    result = lowering.output(order=lowering.natural_order(x.shape, [x]))
    formula.run(lowering, [(number, result)])
    return result


def _softmax_shape(x: Shape, axis: Axes, unshifted: bool = False) -> Shape:
    some_axes(axis, len(x))
    return x


def _softmax_reference(logarithm: bool, x: np.ndarray, axis: Axes, unshifted: bool = False) -> np.ndarray:
    wide = x.astype(np.float64)
    peak = np.max(wide, axis, keepdims=True, initial=-np.inf)
    weights = np.exp(wide - peak)
    total = np.sum(weights, axis, keepdims=True)
    result, nothing = (wide - peak - np.log(total), -np.inf) if logarithm else (weights / total, 0)
    return np.where((peak == np.inf) & (x < np.inf), nothing, result) if unshifted else result


def _without_outweighed(
    lowering: Lowering, x: View, axes: Sequence[int], result: View, nothing: float
) -> View:
    """Return `result` with `nothing` for the entries of `x` that are outweighed by a +inf in their row."""
    operands = x, x.max(axes, keepdims=True), result
    formula = Formula([*operands, *(lowering.constant(number, result.dtype) for number in (np.inf, nothing))])
    entry, peak, share, infinity, no_share = range(5)

    def add(op: str, *numbers: int) -> int:
        return _add(formula, op, numbers, result.dtype if op == "where" else np.dtype(bool))

    outweighed = add("bitwise_and", add("equal", peak, infinity), add("less", entry, infinity))
    corrected = lowering.output(order=result.order)
    formula.run(lowering, [(add("where", outweighed, no_share, share), corrected)])
    return corrected


def _general_softmax(lowering: Lowering, x: View, axes: Sequence[int], logarithm: bool) -> View:
    elements = as_floats(Elements(x), lowering.types[0].dtype)
    dtype = elements.dtype
    peak, total = run(lowering, "exponentials", elements, axes, [(1, dtype), (3 if logarithm else 2, dtype)])
    rest: list[tuple[str, View | None]] = (
        [("subtract", total)] if logarithm else [("exp", None), ("multiply", total)]
    )
    return _chain(lowering, x, dtype, [("subtract", peak), *rest])


def _lower_softmax(logarithm: bool, lowering: Lowering, x: View, axis: Axes, unshifted: bool = False) -> View:
    """Subtracting the maximum turns a row that holds +inf into NaN throughout.

    An `unshifted` op replaces `exp(x) / sum(exp(x))` as written, where the other entries of such a row are 0.
    """
    axes, result_dtype = some_axes(axis, x.ndim), lowering.types[0].dtype
    dtype = (
        x.dtype if x.dtype == result_dtype == working(x.dtype) else as_floats(Elements(x), result_dtype).dtype
    )
    kernel = Kernel("normalise", "softmax", dtype.name, logarithm)
    how = _RowKernel(kernel, sorted(x.order, key=axes.__contains__), len(axes), 0.06)
    general = partial(_general_softmax, lowering, x, axes, logarithm)
    result = _by_rows_or(lowering, x, how if dtype == x.dtype else None, general)
    nothing = -np.inf if logarithm else 0
    return _without_outweighed(lowering, x, axes, result, nothing) if unshifted else result


def _softmax_rules(logarithm: bool) -> dict[str, object]:
    reference, lower = partial(_softmax_reference, logarithm), partial(_lower_softmax, logarithm)
    return {"shape": _softmax_shape, "dtype": real_dtype, "reference": reference, "lower": lower}


@define(**_softmax_rules(False), gradient=lambda g, y, x, axis: y * (g - (g * y).sum(axis, keepdims=True)))
def softmax(x: T | Plain, axis: Axes = -1, *, name: str | None = None) -> T:
    """Return `exp(x) / sum(exp(x), axis)` without overflow."""
    return apply("softmax", x, axis=axis, name=name)


@define(**_softmax_rules(True), gradient=lambda g, y, x, axis: g - exp(y) * g.sum(axis, keepdims=True))
def log_softmax(x: T | Plain, axis: Axes = -1, *, name: str | None = None) -> T:
    """Return `x - logsumexp(x, axis)`, accurately at any offset."""
    return apply("log_softmax", x, axis=axis, name=name)


def _check_eps(eps: float) -> None:
    if not float(eps) >= 0:
        raise ValueError(f"expected eps not to be negative, got {eps}")


def _layer_norm_shape(x: Shape, gamma: Shape, beta: Shape | None = None, *, eps: float) -> Shape:
    if not 1 <= len(gamma) <= len(x):
        raise ValueError(f"expected gamma to have the last one or more sizes of {x}, got shape {gamma}")
    _check_eps(eps)
    expect_shape("gamma", gamma, x[-len(gamma) :])
    if beta is not None:
        expect_shape("beta", beta, x[-len(gamma) :])
    return x


def _layer_norm_parameters(x: Shape, *given: Shape | None, eps: float) -> dict[int, Shape]:
    rank = next((len(shape) for shape in given if shape is not None), 1)
    return dict.fromkeys(range(1, 1 + len(given)), x[-rank:])


def _layer_norm_reference(
    x: np.ndarray, gamma: np.ndarray, beta: np.ndarray | int = 0, *, eps: float
) -> np.ndarray:
    axes = tuple(range(-gamma.ndim, 0))
    centred = deviations(x, axes)
    return centred / np.sqrt(wide_mean(centred**2, axes) + eps) * gamma + beta


def _general_layer_norm(lowering: Lowering, x: View, gamma: View, shift: View, eps: float) -> View:
    wide, axes = np.dtype("float64"), tuple(range(x.ndim - gamma.ndim, x.ndim))
    elements, wanted = (
        as_floats(Elements(x), lowering.types[0].dtype),
        [(number, wide) for number in range(3)],
    )
    std, mean, mean_low = run(lowering, "moments", elements, axes, wanted, divisor=gamma.size, root=True)
    scale = 1 / apply("hypot", std, math.sqrt(eps))
    centring = [("subtract", mean), ("subtract", mean_low)]
    return _chain(lowering, x, wide, [*centring, ("multiply", scale), ("multiply", gamma), ("add", shift)])


def _lower_layer_norm(
    lowering: Lowering, x: View, gamma: View, beta: View | None = None, *, eps: float
) -> View:
    dtype, axes = lowering.types[0].dtype, tuple(range(x.ndim - gamma.ndim, x.ndim))
    shift = lowering.constant(0, dtype).spread(gamma.shape) if beta is None else beta
    how = None
    if x.dtype == dtype == working(dtype):
        order = [*(axis for axis in x.order if axis not in axes), *axes]
        factor, offset = (lowering.prepared(converted(view, dtype)) for view in (gamma, shift))
        arguments = partial(LayerNorm, gamma=factor, beta=offset, eps=float(eps))
        how = _RowKernel(Kernel("normalise", "layer_norm", dtype.name), order, len(axes), 0.04, arguments)
    return _by_rows_or(lowering, x, how, partial(_general_layer_norm, lowering, x, gamma, shift, float(eps)))


def _layer_norm_gradient(g: T, y: T, x: T, gamma: T, beta: T | None = None, *, eps: float) -> tuple[T, T, T]:
    return norm_gradient(g, x, gamma, eps, centres=True)


@define(
    shape=_layer_norm_shape,
    dtype=floating,
    reference=_layer_norm_reference,
    lower=_lower_layer_norm,
    gradient=_layer_norm_gradient,
    parameters=_layer_norm_parameters,
)
def layer_norm(
    x: T | Plain,
    gamma: T | Plain,
    beta: T | Plain | None = None,
    eps: float = 1e-5,
    *,
    name: str | None = None,
) -> T:
    """Bring the trailing axes that `gamma` has to mean 0 and variance 1, then scale and shift."""
    return apply("layer_norm", x, gamma, beta, eps=eps, name=name)


def _broadcast_layer_norm(x: T, gamma: T, beta: T, *, eps: float) -> T:
    """Layer norm over a last axis that is only known at bind, and may have size 1 where gamma has more.

    Repeating that one value changes neither its mean nor its variance.
    """
    if x.ndim and x.shape[-1] == 1:
        x = apply("broadcast_to", x, shape=(*x.shape[:-1], *gamma.shape))
    return layer_norm(x, gamma, beta, eps)


add_op(Op("broadcast_layer_norm", expand=_broadcast_layer_norm, dtype=floating))


def _sizes_along(x: Shape, axis: Axes) -> Shape:
    return tuple(x[i] for i in sorted(some_axes(axis, len(x))))


def _lined_up(x: Shape, axis: Axes) -> Shape:
    """Return the shape in which gamma broadcasts along the axes that it spans."""
    axes = some_axes(axis, len(x))
    return tuple(size if i in axes else 1 for i, size in enumerate(x))


def _rms_norm_shape(x: Shape, gamma: Shape | None = None, *, axis: Axes, eps: float) -> Shape:
    sizes = _sizes_along(x, axis)
    _check_eps(eps)
    if gamma is not None:
        expect_shape("gamma", gamma, sizes)
    return x


def _rms_norm_parameters(x: Shape, *gamma: Shape | None, axis: Axes, eps: float) -> dict[int, Shape]:
    return {1: _sizes_along(x, axis)} if gamma else {}


def _rms_norm_reference(
    x: np.ndarray, gamma: np.ndarray | None = None, *, axis: Axes, eps: float
) -> np.ndarray:
    wide = x.astype(np.float64)
    peak = np.max(abs(wide), axis, keepdims=True, initial=0)
    unit = np.where((peak > 0) & (peak < np.inf), peak, 1)  # keeps the squares in range
    y = wide / np.hypot(np.sqrt(wide_mean((wide / unit) ** 2, axis)) * unit, math.sqrt(eps))
    return y if gamma is None else y * gamma.reshape(_lined_up(x.shape, axis))


def _general_rms_norm(lowering: Lowering, x: View, gamma: View, axes: Sequence[int], eps: float) -> View:
    wide = np.dtype("float64")
    (length,) = run(lowering, "length", as_floats(Elements(x), lowering.types[0].dtype), axes, [(0, wide)])
    count = lowering.constant(array_of_sizes([math.prod(x.shape[i] for i in axes)], ()))
    scale = 1 / apply("hypot", length / sqrt(count), math.sqrt(eps))
    return _chain(lowering, x, wide, [("multiply", scale), ("multiply", gamma)])


def _lower_rms_norm(
    lowering: Lowering, x: View, gamma: View | None = None, *, axis: Axes, eps: float
) -> View:
    dtype, axes = lowering.types[0].dtype, tuple(sorted(some_axes(axis, x.ndim)))
    how = None
    if x.dtype == dtype == working(dtype):
        order = [*(axis for axis in x.order if axis not in axes), *axes]
        factor = None if gamma is None else lowering.prepared(converted(gamma, dtype))
        arguments = partial(RmsNorm, gamma=factor, eps=float(eps))
        how = _RowKernel(Kernel("normalise", "rms_norm", dtype.name), order, len(axes), 0.04, arguments)
    shape = _lined_up(x.shape, axis)
    weight = lowering.constant(1, dtype).spread(shape) if gamma is None else gamma.reshaped(shape)
    return _by_rows_or(lowering, x, how, partial(_general_rms_norm, lowering, x, weight, axes, float(eps)))


def _rms_norm_gradient(g: T, y: T, x: T, gamma: T | None = None, *, axis: Axes, eps: float) -> tuple[T, ...]:
    axes = sorted(some_axes(axis, x.ndim))
    order = [*(i for i in range(x.ndim) if i not in axes), *axes]
    factors = full(g, _sizes_along(x.shape, axis), 1) if gamma is None else gamma
    for_x, for_gamma, _ = norm_gradient(g.transpose(order), x.transpose(order), factors, eps, centres=False)
    return for_x.transpose([*map(order.index, range(x.ndim))]), for_gamma


@define(
    shape=_rms_norm_shape,
    dtype=floating,
    reference=_rms_norm_reference,
    lower=_lower_rms_norm,
    gradient=_rms_norm_gradient,
    parameters=_rms_norm_parameters,
)
def rms_norm(
    x: T | Plain,
    gamma: T | Plain | None = None,
    axis: Axes = -1,
    eps: float = 1e-5,
    *,
    name: str | None = None,
) -> T:
    """Return `x / sqrt(mean(x ** 2, axis) + eps) * gamma`, where `gamma` has the sizes of just those axes."""
    return apply("rms_norm", x, gamma, axis=axis, eps=eps, name=name)
