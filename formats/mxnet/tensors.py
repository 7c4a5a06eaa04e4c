"""MXNet's operators that reshape, slice, join, index and create tensors."""

import itertools
import math
from typing import Literal

from treadle.graph import Expression, apply
from treadle.ops import functions as f

from ..expressions import Slot, cast, constant, typed
from ..loaded import ModelFileError
from .table import Axis, DType, Ints, along, counting, deferred, operator, size_of, stated

Bounds = tuple[int | None, ...]


@operator("_contrib_gradientmultiplier", unused="is_int")
def gradient_multiplier(x: Expression, *, scalar: float = 1.0) -> Expression:
    return apply("mx_scale_gradient", x, factor=scalar)


def _reshape(x: Expression, *codes: int) -> Expression:
    return deferred("mx_reshape", x, codes=codes)


@operator("Reshape reshape")
def reshape(
    x: Expression,
    *,
    shape: Ints = (),
    reverse: bool = False,
    target_shape: Ints = (),
    keep_highest: bool = False,
) -> Expression:
    if not shape and not target_shape:
        raise ModelFileError("expected a shape or a target_shape")
    if not shape:  # the older spelling, in which 0 is the size to infer
        codes = [size or -1 for size in target_shape]
        return _reshape(x, 0 if keep_highest else codes[0], *codes[1:])
    if min(shape) >= -1 and all(shape):
        return f.reshape(x, shape)
    return deferred("mx_reshape", x, codes=shape, reverse=reverse)


@operator("reshape_like")
def reshape_like(
    x: Expression,
    like: Expression,
    *,
    lhs_begin: Axis | None = None,
    lhs_end: Axis | None = None,
    rhs_begin: Axis | None = None,
    rhs_end: Axis | None = None,
) -> Expression:
    return deferred("mx_reshape_like", x, like, span=(lhs_begin, lhs_end), like_span=(rhs_begin, rhs_end))


@operator("expand_dims")
def expand_dims(x: Expression, *, axis: Axis) -> Expression:
    return f.expand_dims(x, axis)


@operator("squeeze")
def squeeze(x: Expression, *, axis: Ints | None = None) -> Expression:
    return deferred("mx_at_least_1d", f.squeeze(x, axis))


@operator("transpose")
def transpose(x: Expression, *, axes: Ints = ()) -> Expression:
    return f.transpose(x, axes or None)


@operator("SwapAxis swapaxes")
def swapaxes(x: Expression, *, dim1: Axis = 0, dim2: Axis = 0) -> Expression:
    return f.swapaxes(x, dim1, dim2)


@operator("reverse flip")
def reverse(x: Expression, *, axis: Ints) -> Expression:
    return f.flip(x, axis)


@operator("depth_to_space")
def depth_to_space(x: Expression, *, block_size: int) -> Expression:
    blocks = _reshape(_reshape(x, 0, -4, block_size**2, -1, 0, 0), 0, -4, block_size, block_size, -2)
    return _reshape(blocks.transpose(0, 3, 4, 1, 5, 2), 0, 0, -3, -3)


@operator("space_to_depth")
def space_to_depth(x: Expression, *, block_size: int) -> Expression:
    blocks = _reshape(x, 0, 0, -4, -1, block_size, -4, -1, block_size).transpose(0, 3, 5, 1, 2, 4)
    return _reshape(_reshape(blocks, 0, -3, -2), 0, -3, -2)


@operator("slice crop")
def slice_(x: Expression, *, begin: Bounds, end: Bounds, step: Bounds = ()) -> Expression:
    if len(begin) != len(end) or len(step) not in (0, len(begin)):
        raise ModelFileError(f"expected as many ends and steps as beginnings, got {begin}, {end} and {step}")
    return x[tuple(itertools.starmap(slice, itertools.zip_longest(begin, end, step)))]


@operator("slice_axis")
def slice_axis(x: Expression, *, axis: Axis, begin: int, end: int | None) -> Expression:
    others, part = [slice(None)] * (axis if axis >= 0 else -1 - axis), slice(begin, end)
    return x[*others, part] if axis >= 0 else x[..., part, *others]


@operator("slice_like")
def slice_like(x: Expression, like: Expression, *, axes: Ints = ()) -> Expression:
    return deferred("mx_slice_like", x, like, axes=axes)


@operator("Crop", unused="num_args")
def crop(
    x: Expression, like: Slot = None, *, offset: Ints = (0, 0), h_w: Ints = (0, 0), center_crop: bool = False
) -> Expression:
    return deferred("mx_crop", x, like, sizes=h_w, offsets="centre" if center_crop else offset)


def _parts(x: Expression, cuts: int | Ints, axis: Axis, squeeze_axis: bool) -> list[Expression]:
    return [f.squeeze(part, axis) if squeeze_axis else part for part in f.split(x, cuts, axis)]


@operator("SliceChannel split", output="output{}")
def split(x: Expression, *, num_outputs: int, axis: Axis = 1, squeeze_axis: bool = False) -> list[Expression]:
    return _parts(x, num_outputs, axis, squeeze_axis)


@operator("_split_v2")
def split_v2(
    x: Expression, *, indices: Ints, axis: Axis = 1, squeeze_axis: bool = False, sections: int = 0
) -> list[Expression]:
    if sections <= 0 and indices[:1] != (0,):
        raise ModelFileError(f"expected indices that start with 0, got {indices}")
    return _parts(x, sections if sections > 0 else indices[1:], axis, squeeze_axis)


@operator("Concat concat _rnn_param_concat", unused="num_args")
def concat(first: Expression, *others: Expression, dim: Axis = 1) -> Expression:
    return f.concatenate([first, *others], dim)


@operator("stack", unused="num_args")
def stack(first: Expression, *others: Expression, axis: Axis = 0) -> Expression:
    return f.stack([first, *others], axis)


@operator("tile")
def tile(x: Expression, *, reps: Ints) -> Expression:
    return f.tile(x, reps)


@operator("repeat")
def repeat(x: Expression, *, repeats: int, axis: Axis | None = None) -> Expression:
    return f.repeat(x, repeats, axis)


@operator("Pad pad")
def pad(
    x: Expression,
    *,
    mode: Literal["constant", "edge", "reflect"],
    pad_width: Ints,
    constant_value: float = 0.0,
) -> Expression:
    if len(pad_width) % 2:
        raise ModelFileError(f"expected two widths for each axis, got {pad_width}")
    return f.pad(x, list(zip(pad_width[::2], pad_width[1::2], strict=True)), mode, constant_value)


@operator("broadcast_to")
def broadcast_to(x: Expression, *, shape: Ints = ()) -> Expression:
    return deferred("mx_broadcast", x, axes=None, sizes=shape)


@operator("broadcast_axis broadcast_axes")
def broadcast_axis(x: Expression, *, axis: Ints = (), size: Ints = ()) -> Expression:
    return deferred("mx_broadcast", x, axes=axis, sizes=size)


@operator("broadcast_like")
def broadcast_like(
    x: Expression, like: Expression, *, lhs_axes: Ints | None = None, rhs_axes: Ints | None = None
) -> Expression:
    return deferred("mx_broadcast_like", x, like, axes=lhs_axes, like_axes=rhs_axes)


@operator("where")
def where(condition: Expression, x: Expression, y: Expression) -> Expression:
    return f.where(along(x, condition, 0) != 0, x, y)  # a vector chooses whole rows


def _indices(indices: Expression, size: int | Expression, mode: str) -> Expression:
    whole = cast(indices, "int64")
    return f.clip(whole, 0, size - 1) if mode == "clip" else whole % size if mode == "wrap" else whole


@operator("Embedding _contrib_SparseEmbedding", unused="dtype sparse_grad deterministic")
def embedding(x: Expression, weight: Expression, *, input_dim: int, output_dim: int) -> Expression:
    return f.take(stated(weight, "weight", input_dim, output_dim), _indices(x, input_dim, "clip"), 0)


@operator("take")
def take(
    x: Expression, indices: Expression, *, axis: Axis = 0, mode: Literal["clip", "wrap", "raise"] = "clip"
) -> Expression:
    return f.take(x, _indices(indices, size_of(x, axis), mode), axis)


@operator("pick choose_element_0index batch_take")
def pick(
    x: Expression,
    index: Expression,
    *,
    axis: Axis = -1,
    keepdims: bool = False,
    mode: Literal["clip", "wrap"] = "clip",
) -> Expression:
    moved = f.moveaxis(x, axis, -1)
    places = deferred("mx_reshape_like", _indices(index, size_of(x, axis), mode), moved[..., :1])
    chosen = f.take_along_axis(moved, places, -1)
    return f.moveaxis(chosen, -1, axis) if keepdims else deferred("mx_at_least_1d", chosen[..., 0])


@operator("gather_nd")
def gather_nd(x: Expression, indices: Expression) -> Expression:
    return deferred("mx_at_least_1d", deferred("mx_gather_nd", x, cast(indices, "int64")))


@operator("one_hot")
def one_hot(
    x: Expression, *, depth: int, on_value: float = 1.0, off_value: float = 0.0, dtype: DType = "float32"
) -> Expression:
    hot = cast(x, "int64")[..., None] == counting(depth, "int64")
    return f.where(hot, constant(on_value, dtype), constant(off_value, dtype))


@operator("shape_array")
def shape_array(x: Expression) -> Expression:
    return typed(f.shape(x), "int64")


@operator("size_array")
def size_array(x: Expression) -> Expression:
    return shape_array(x).prod(keepdims=True)


@operator("_full")
def full(*, shape: Ints, value: float, dtype: DType = "float32") -> Expression:
    if not shape or min(shape) < 1:
        raise ModelFileError(f"expected every size to be stated, got shape {shape}")
    return f.broadcast_to(constant(value, dtype), shape)


@operator("_zeros")
def zeros(*, shape: Ints, dtype: DType = "float32") -> Expression:
    return full(shape=shape, value=0, dtype=dtype)


@operator("_ones")
def ones(*, shape: Ints, dtype: DType = "float32") -> Expression:
    return full(shape=shape, value=1, dtype=dtype)


@operator("_arange")
def arange(
    *,
    start: float,
    stop: float | None = None,
    step: float = 1.0,
    repeat: int = 1,
    infer_range: bool = False,
    dtype: DType = "float32",
) -> Expression:
    if stop is None:
        if infer_range:
            raise ModelFileError("expected a stop: infer_range is not supported")
        start, stop = 0.0, start
    if step == 0 or not math.isfinite((stop - start) / step):
        raise ModelFileError(f"expected a finite range, got one from {start} to {stop} by {step}")
    return counting(math.ceil((stop - start) / step) * repeat, dtype, start=start, step=step, repeats=repeat)


@operator("_contrib_arange_like")
def arange_like(
    x: Expression, *, start: float = 0.0, step: float = 1.0, repeat: int = 1, axis: Axis | None = None
) -> Expression:
    return deferred("mx_arange_like", x, axis=axis, start=start, step=step, repeats=repeat)
