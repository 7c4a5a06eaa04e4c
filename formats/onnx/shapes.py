"""ONNX's operators that make, rearrange and index tensors."""

import itertools
from typing import Any

import numpy as np

from treadle.graph import apply, value_of
from treadle.ops import functions as f

from ..dtypes import cast, typed, widened
from ..loaded import ModelFileError
from .table import Setting, Tensor, choice, constant, dtype_of, translates

# Shapes


@translates("Identity")
def identity(x: Tensor) -> Tensor:
    return x


@translates("Shape")
def shape_of(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return f.shape(x) if start == 0 and end is None else f.shape(x)[start:end]


@translates("Size")
def size_of(x: Tensor) -> Tensor:
    return f.prod(f.shape(x))


@translates("Reshape")
def reshape(x: Tensor, shape: Setting, *, allowzero: int = 0) -> Tensor:
    if allowzero or (isinstance(shape, tuple) and 0 not in shape):
        return f.reshape(x, shape)
    return apply("reshape_keeping", x, shape=shape)


@translates("Flatten")
def flatten(x: Tensor, *, axis: int) -> Tensor:
    return apply("as_matrix", x, axis=axis)


@translates("Squeeze")
def squeeze(x: Tensor, axes: Setting = None, *, version: int) -> Tensor:
    return f.squeeze(x, (axes or None) if version < 13 else axes)


@translates("Unsqueeze")
def unsqueeze(x: Tensor, axes: Setting) -> Tensor:
    return f.expand_dims(x, axes)


@translates("Transpose")
def transpose(x: Tensor, *, perm: Any = None) -> Tensor:
    return f.transpose(x, perm)


@translates("Expand")
def expand(x: Tensor, shape: Setting) -> Tensor:
    return apply("broadcast_with", x, shape=shape)


@translates("Tile")
def tile(x: Tensor, repeats: Setting) -> Tensor:
    return f.tile(x, repeats)


@translates("Concat")
def concat(*parts: Tensor, axis: int) -> Tensor:
    return f.concatenate(parts, axis)


@translates("Split")
def split(
    x: Tensor, split: Setting = None, *, axis: int, outputs: int, num_outputs: int | None = None
) -> Any:
    if num_outputs not in (None, outputs):
        raise ModelFileError(f"expected num_outputs to be the node's {outputs}, got {num_outputs}")
    return list(apply("split_sizes", x, sizes=split, count=outputs, axis=axis))


@translates("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    blocks_first = choice("mode", mode, {"DCR": True, "CRD": False})
    return apply("channels_to_blocks", x, size=blocksize, blocks_first=blocks_first)


@translates("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    blocks_first = choice("mode", mode, {"DCR": True, "CRD": False})
    return apply("blocks_to_channels", x, size=blocksize, blocks_first=blocks_first)


@translates("Pad")
def pad(
    x: Tensor, pads: Setting, value: Setting = None, axes: Setting = None, *, mode: str = "constant"
) -> Tensor:
    choice("mode", mode, dict.fromkeys(["constant", "reflect", "edge", "wrap"]))
    return apply("pad_or_crop", x, pads=pads, axes=axes, mode=mode, value=value)


# New tensors


@translates("ConstantOfShape")
def constant_of_shape(shape: Setting, *, value: np.ndarray | None = None) -> Tensor:
    fill = np.zeros((), np.float32) if value is None else value
    if fill.size != 1:
        raise ModelFileError(f"expected a value of one element, got {fill.size}")
    return typed(f.broadcast_to(constant(fill.reshape(())), shape), fill.dtype)


@translates("Range")
def arange(start: Tensor, limit: Setting, delta: Setting, *, stash_type: int = 1) -> Tensor:
    return apply("range_like", start, start=start, stop=limit, step=delta)


@translates("EyeLike")
def eye_like(x: Tensor, *, k: int, dtype: int | None = None) -> Tensor:
    ones = f.ones_like(x, bool)
    diagonal = apply("triangle", apply("triangle", ones, k=k, upper=True), k=k, upper=False)
    return cast(diagonal, x.dtype if dtype is None else dtype_of(dtype))


@translates("Trilu")
def trilu(x: Tensor, k: Setting = 0, *, upper: int) -> Tensor:
    return apply("triangle", x, k=k, upper=bool(upper))


@translates("OneHot")
def one_hot(indices: Tensor, depth: Setting, values: Tensor, *, axis: int) -> Tensor:
    # A huge unsigned index must not wrap round to one that counts from the end.
    indices = f.minimum(indices, 2**62) if indices.dtype == np.uint64 else indices
    return f.where(apply("one_hot", cast(indices, np.int64), depth=depth, axis=axis), values[1], values[0])


# Indexing


@translates("Slice")
def strided_slice(
    x: Tensor, starts: Setting, ends: Setting, axes: Setting = None, steps: Setting = None
) -> Tensor:
    return apply("slice_axes", x, starts=starts, stops=ends, axes=axes, steps=steps)


@translates("Gather")
def gather(x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    if value_of(indices).data is not None and indices.shape == () and 0 <= axis < 32:
        return x[(*itertools.repeat(slice(None), axis), value_of(indices).data.item())]  # a view, not a copy
    return f.take(x, indices, axis)


@translates("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    return apply("gather_elements", x, indices, axis=axis)


@translates("GatherND")
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    return apply("gather_tuples", x, indices, batch_axes=batch_dims)


@translates("NonZero")
def non_zero(x: Tensor) -> Tensor:
    return apply("nonzero_places", x)


@translates("Compress")
def compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    return f.take(x, f.squeeze(non_zero(condition), 0), axis)


@translates("Unique")
def unique(x: Tensor, *, sorted: int, axis: int | None = None) -> Any:
    if axis is None:
        x, axis = typed(x.ravel(), x.dtype), 0
    first, which, counts = apply("distinct_places", x, axis=axis, ascending=bool(sorted))
    return f.take(x, first, axis), first, which, counts


def _scatter(op: str, x: Tensor, indices: Tensor, updates: Tensor, **attrs: Any) -> Tensor:
    if attrs["reduction"] in ("add", "mul") and x.dtype == np.float16:  # rounded once, not at each update
        return cast(apply(op, widened(x), indices, widened(updates), **attrs), x.dtype)
    return apply(op, x, indices, updates, **attrs)


@translates("Scatter")
@translates("ScatterElements")
def scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int, reduction: str = "none"
) -> Tensor:
    return _scatter("scatter_along_axis", x, indices, updates, axis=axis, reduction=reduction)


@translates("ScatterND")
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    return _scatter("scatter_tuples", x, indices, updates, reduction=reduction)


@translates("TensorScatter")
def tensor_scatter(cache: Tensor, update: Tensor, starts: Tensor = None, *, axis: int, mode: str) -> Tensor:
    wrap = choice("mode", mode, {"linear": False, "circular": True})
    return apply("write_runs", cache, update, starts, axis=axis, wrap=wrap)


@translates("ReverseSequence")
def reverse_sequence(x: Tensor, lengths: Tensor, *, batch_axis: int, time_axis: int) -> Tensor:
    return apply("reverse_prefixes", x, lengths, batch_axis=batch_axis, time_axis=time_axis)
