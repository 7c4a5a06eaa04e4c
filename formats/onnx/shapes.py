"""ONNX's operators that make, rearrange and index tensors."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from treadle.graph import Expression, Shape, apply, value_of
from treadle.graph.checks import expect_among
from treadle.ops import functions as f
from treadle.ops.composite import along
from treadle.ops.selection import distinct_places, indices_of

from ..expressions import Slot, cast, constant, typed, widened
from ..loaded import ModelFileError
from .narrow import Typed, converted, element_of, held_array, tagged
from .table import Setting, choice, same_as, translates

same_as("Flatten", "as_matrix", axis="axis")
same_as("GatherElements", "gather_elements", axis="axis")
same_as("ReverseSequence", "reverse_prefixes", batch_axis="batch_axis", time_axis="time_axis")

# Shapes


@translates("Shape")
def shape_of(x: Expression, *, start: int = 0, end: int | None = None) -> Expression:
    return f.shape(x) if start == 0 and end is None else f.shape(x)[start:end]


@translates("Size")
def size_of(x: Expression) -> Expression:
    return f.prod(f.shape(x))


@translates("Reshape")
def reshape(x: Expression, shape: Setting, *, allowzero: int = 0) -> Expression:
    if allowzero or (isinstance(shape, tuple) and 0 not in shape):
        return f.reshape(x, shape)
    return apply("reshape_keeping", x, shape=shape)


@translates("Squeeze")
def squeeze(x: Expression, axes: Setting = None, *, version: int) -> Expression:
    return f.squeeze(x, (axes or None) if version < 13 else axes)


@translates("Unsqueeze")
def unsqueeze(x: Expression, axes: Setting) -> Expression:
    return f.expand_dims(x, axes)


@translates("Transpose")
def transpose(x: Expression, *, perm: Shape | None = None) -> Expression:
    return f.transpose(x, perm)


@translates("Expand")
def expand(x: Expression, shape: Setting) -> Expression:
    return apply("broadcast_with", x, shape=shape)


@translates("Tile")
def tile(x: Expression, repeats: Setting) -> Expression:
    return f.tile(x, repeats)


@translates("Concat")
def concat(*parts: Expression, axis: int) -> Expression:
    is_alone = len(parts) == 1 and parts[0].shape is not None and -parts[0].ndim <= axis < parts[0].ndim
    return parts[0] if is_alone else f.concatenate(parts, axis)  # PyTorch's tracer joins a cache to nothing


@translates("Split")
def split(
    x: Expression, split: Setting = None, *, axis: int, outputs: int, num_outputs: int | None = None
) -> list[Expression]:
    if num_outputs not in (None, outputs):
        raise ModelFileError(f"expected num_outputs to be the node's {outputs}, got {num_outputs}")
    return list(apply("split_sizes", x, sizes=split, count=outputs, axis=axis))


def _blocks(op: str, x: Expression, *, blocksize: int, mode: str = "DCR") -> Expression:
    return apply(op, x, size=blocksize, blocks_first=choice("mode", mode, {"DCR": True, "CRD": False}))


translates("DepthToSpace")(functools.partial(_blocks, "channels_to_blocks"))
translates("SpaceToDepth")(functools.partial(_blocks, "blocks_to_channels"))


@translates("Pad")
def pad(
    x: Expression, pads: Setting, value: Setting = None, axes: Setting = None, *, mode: str = "constant"
) -> Expression:
    expect_among("mode", mode, ("constant", "reflect", "edge", "wrap"))
    if isinstance(pads, tuple) and not any(pads) and axes is None and x.shape and len(pads) == 2 * x.ndim:
        return x
    return apply("pad_or_crop", x, pads=pads, axes=axes, mode=mode, value=value)


# New tensors


@translates("ConstantOfShape")
def constant_of_shape(shape: Setting, *, value: np.ndarray | None = None) -> Typed:
    fill = np.zeros((), np.float32) if value is None else value
    if fill.size != 1:
        raise ModelFileError(f"expected a value of one element, got {fill.size}")
    element = constant(held_array(fill.reshape(())))
    return tagged(typed(f.broadcast_to(element, shape), element.dtype), fill.dtype)


@translates("Range")
def arange(start: Expression, limit: Setting, delta: Setting, *, stash_type: int = 1) -> Expression:
    return apply("range_like", start, start=start, stop=limit, step=delta)


@translates("EyeLike")
def eye_like(x: Expression, *, k: int, dtypes: Sequence[np.dtype], dtype: int | None = None) -> Typed:
    ones = f.ones_like(x, bool)
    diagonal = apply("triangle", apply("triangle", ones, k=k, upper=True), k=k, upper=False)
    return converted(typed(diagonal, bool), dtypes[0] if dtype is None else element_of(dtype))


@translates("Trilu")
def trilu(x: Expression, k: Setting = 0, *, upper: int) -> Expression:
    return apply("triangle", x, k=k, upper=bool(upper))


@translates("OneHot")
def one_hot(indices: Expression, depth: Setting, values: Expression, *, axis: int) -> Expression:
    # A huge unsigned index must not wrap round to one that counts from the end.
    indices = f.minimum(indices, 2**62) if indices.dtype == np.uint64 else indices
    return f.where(apply("one_hot", cast(indices, np.int64), depth=depth, axis=axis), values[1], values[0])


# Indexing


@translates("Slice")
def strided_slice(
    x: Expression, starts: Setting, ends: Setting, axes: Setting = None, steps: Setting = None
) -> Expression:
    return apply("slice_axes", x, starts=starts, stops=ends, axes=axes, steps=steps)


@translates("Gather")
def gather(x: Expression, indices: Expression, *, axis: int) -> Expression:
    if value_of(indices).data is not None and indices.shape == () and 0 <= axis < 32:
        return along(x, axis, value_of(indices).data.item())  # a view, not a copy
    return f.take(x, indices, axis)


@translates("GatherND")
def gather_nd(x: Expression, indices: Expression, *, batch_dims: int = 0) -> Expression:
    return apply("gather_tuples", x, indices, batch_axes=batch_dims)


@translates("NonZero")
def nonzero(x: Expression) -> Expression:
    return indices_of(x)


@translates("Compress")
def compress(x: Expression, condition: Expression, *, axis: int | None = None) -> Expression:
    return f.compress(condition, x, axis)


@translates("Unique")
def unique(x: Expression, *, sorted: int, axis: int | None = None) -> list[Expression]:
    if axis is None:
        x, axis = typed(x.ravel(), x.dtype), 0
    first, which, counts = distinct_places(x, axis, bool(sorted))
    return [f.take(x, first, axis), first, which, counts]


def _scatter(op: str, x: Expression, indices: Expression, updates: Expression, **attrs: Any) -> Expression:
    if attrs["reduction"] in ("add", "mul") and x.dtype == np.float16:  # rounded once, not at each update
        return cast(apply(op, widened(x), indices, widened(updates), **attrs), x.dtype)
    return apply(op, x, indices, updates, **attrs)


@translates("Scatter")
@translates("ScatterElements")
def scatter_elements(
    x: Expression, indices: Expression, updates: Expression, *, axis: int, reduction: str = "none"
) -> Expression:
    return _scatter("scatter_along_axis", x, indices, updates, axis=axis, reduction=reduction)


@translates("ScatterND")
def scatter_nd(
    x: Expression, indices: Expression, updates: Expression, *, reduction: str = "none"
) -> Expression:
    return _scatter("scatter_tuples", x, indices, updates, reduction=reduction)


@translates("TensorScatter")
def tensor_scatter(
    cache: Expression, update: Expression, starts: Slot = None, *, axis: int, mode: str
) -> Expression:
    wrap = choice("mode", mode, {"linear": False, "circular": True})
    return apply("write_runs", cache, update, starts, axis=axis, wrap=wrap)
