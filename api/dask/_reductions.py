"""mean, var and std of a dask.array: kernels reduce each chunk to a state, and Dask's tree merges those."""

import functools
import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
from dask.core import flatten
from numpy.lib.array_utils import normalize_axis_tuple

from treadle import nd, sym
from treadle.engine import NaiveEngine
from treadle.graph import Axes, Op, apply, get
from treadle.ops.reductions.partial_states import PARTIAL_MOMENTS, PARTIAL_TOTAL

_Axes = tuple[int, ...]  # as Dask passes them
_FAN_IN = 32  # a merge costs far less than the Dask task that it runs in

_engine = NaiveEngine()  # Dask runs a chunk on each of its threads, so a kernel takes no more


class _State(NamedTuple):
    """How many elements went into each result, and the float64 fields of one of the `PARTIAL_` ops."""

    size: int
    fields: Sequence[np.ndarray]


def reduce(op: str, x: da.Array, fan_in: object, axis: Axes, keepdims: bool, **options: object) -> da.Array:
    """Return the lazy result of the op "mean", "var" or "std"."""
    x = da.asanyarray(x)
    if type(x._meta) is not np.ndarray and not isinstance(x._meta, np.memmap):
        raise TypeError(f"expected chunks that are plain NumPy arrays, got {type(x._meta).__name__}")
    # The op's own rules check the arguments now, and not in every task.
    stand_in = sym.Variable("x", (None,) * x.ndim, x.dtype)
    (node,) = getattr(sym, op)(stand_in, axis=axis, keepdims=keepdims, name=op, **options).nodes
    result, attrs = node.outputs[0], node.attrs
    if result.dtype.kind != "f":
        raise TypeError(f"{op}: expected float16, float32 or float64 for dtype, got {result.dtype}")
    axes = normalize_axis_tuple(range(x.ndim) if axis is None else attrs["axis"], x.ndim)

    if all(x.numblocks[i] == 1 for i in axes):  # nothing to merge
        steps: Any = partial(_whole, op, {**attrs, "keepdims": True}), _only
    else:
        steps = partial(_summarise, op), partial(_finish, op, attrs.get("correction", 0))
    return da.reduction(
        x,
        *steps,
        axis=axes,
        keepdims=keepdims,
        dtype=result.dtype,
        split_every=fan_in or _FAN_IN,
        combine=partial(_merge, op),
        name=f"treadle_{op}",
        concatenate=False,
        meta=np.empty((0,) * len(result.shape), result.dtype),
    )


def _on_this_thread(op: Op, chunk: np.ndarray, attrs: Mapping[str, Any]) -> list[np.ndarray]:
    def work() -> list[np.ndarray]:
        results = op.results(apply(op, nd.asarray(chunk), **attrs))
        return [np.asarray(result, copy=False) for result in results]

    return _engine.push(work, name=op.name).result()


def _whole(
    op: str,
    attrs: Mapping[str, Any],
    chunk: np.ndarray,
    axis: _Axes,
    keepdims: bool,
    computing_meta: bool = False,
) -> Any:
    return chunk if computing_meta else _on_this_thread(get(op), chunk, attrs)[0]


def _only(results: object, axis: _Axes, keepdims: bool) -> np.ndarray:
    (result,) = flatten([results])
    return result if keepdims else result.squeeze(axis)[()]


def _summarise(
    op: str, chunk: np.ndarray, axis: _Axes, keepdims: bool, dtype: np.dtype, computing_meta: bool = False
) -> Any:
    if computing_meta:  # Dask asks what kind of array comes out
        return chunk
    size = math.prod(chunk.shape[i] for i in axis)
    if not chunk.size:
        shape = [1 if i in axis else n for i, n in enumerate(chunk.shape)]
        return _State(size, [np.zeros(shape)] * (2 if op == "mean" else 4))
    state = PARTIAL_TOTAL if op == "mean" else PARTIAL_MOMENTS
    return _State(size, _on_this_thread(state, chunk, {"axis": axis, "dtype": dtype.name}))


def _two_sum(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the rounded sum and exactly what the rounding lost."""
    total = a + b
    share = total - a
    return total, (a - (total - share)) + (b - share)


def _add_totals(states: Sequence[_State]) -> Sequence[np.ndarray]:
    total, rest = states[0].fields
    for _, (other, other_rest) in states[1:]:
        total, lost = _two_sum(total, other)
        rest = rest + other_rest + lost
    return total, rest


def _pool(states: Sequence[_State]) -> Sequence[np.ndarray]:
    """Merge moments: the variance is the mean of the parts' variances plus the variance of their means."""
    size = sum(state.size for state in states)

    def average(parts: Sequence[np.ndarray]) -> Any:
        return sum(state.size * part for state, part in zip(states, parts, strict=True)) / size

    # All is measured in the largest of the parts' units, so that no square leaves the range.
    means, rests, variances, units = zip(*[state.fields for state in states], strict=True)
    unit = functools.reduce(np.maximum, units)
    # The means are taken about a rough centre, since their leading digits may be all that one float holds.
    scaled = [mean / unit for mean in means]
    centre = average(scaled)
    offsets = [(mean - centre) + rest / unit for mean, rest in zip(scaled, rests, strict=True)]
    shift = average(offsets)
    parts = zip(variances, units, offsets, strict=True)
    variance = average([own * (scale / unit) ** 2 + (offset - shift) ** 2 for own, scale, offset in parts])
    mean, rest = _two_sum(centre, shift)
    return mean * unit, rest * unit, variance, unit


def _merge(op: str, nested: object, axis: _Axes, keepdims: bool) -> _State:
    states = list(flatten([nested]))
    states = [state for state in states if state.size] or states[:1]
    if len(states) == 1:
        return states[0]
    with np.errstate(all="ignore"):  # as in the kernels, NaNs and infinities spread in silence
        return _State(sum(state.size for state in states), (_add_totals if op == "mean" else _pool)(states))


def _finish(
    op: str, correction: float, nested: object, axis: _Axes, keepdims: bool, dtype: np.dtype
) -> np.ndarray:
    size, fields = _merge(op, nested, axis, keepdims)
    with np.errstate(all="ignore"):
        if op == "mean":
            total, rest = fields
            result = np.where(np.isfinite(total), total + rest, total) / size
        else:
            *_, variance, unit = fields
            variance = variance * size / max(size - correction, 0) if correction or not size else variance
            result = (np.sqrt(variance) if op == "std" else variance * unit) * unit
        return _only(result.astype(dtype), axis, keepdims)
