"""Convolutions and pools whose rank or padding follows from shapes, for model readers."""

import math
from typing import Any

import numpy as np

from treadle.graph import Shape, T, apply
from treadle.graph.checks import expect_rank, expect_shape, floating, integer, promoted
from treadle.graph.sizes import larger
from treadle.lowering.layout import ceil_div
from treadle.lowering.products.geometry import Geometry, per_axis

from ..composite import Ints, Padding, composite, full, integers
from ..indexing import pad
from ..nn.transposed_convolution import conv_transpose
from ..shapes import broadcast_to, stack
from .numpy_ops import in_numpy
from .onnx_tensors import pad_or_crop


def _spatial_rank(x: Shape) -> int:
    if not 3 <= len(x) <= 5:
        raise ValueError(f"expected data (batch, channels, ...) with 1 to 3 spatial axes, got shape {x}")
    return len(x) - 2


def _halves(total: int, odd_at_end: bool) -> tuple[int, int]:
    return (total // 2, total - total // 2) if odd_at_end else (total - total // 2, total // 2)


def geometry_of(
    x: Shape, kernel: Ints, stride: Ints, padding: Padding | str, dilation: Ints, ceil_mode: bool = False
) -> Geometry:
    """`padding` may be "same_upper" or "same_lower": just enough for ceil(size / stride) windows."""
    kernel = per_axis(kernel, _spatial_rank(x), "kernel")
    if padding in ("same_upper", "same_lower"):
        bare = Geometry.of(kernel, stride, 0, dilation)
        axes = zip(x[2:], bare.stride, bare.spans, strict=True)
        totals = [larger((ceil_div(size, step) - 1) * step + span - size, 0) for size, step, span in axes]
        padding = tuple(_halves(total, padding == "same_upper") for total in totals)
    return Geometry.of(kernel, stride, padding, dilation, ceil_mode)


@composite(dtype=floating)
def conv_any(x: T, weight: T, bias: T | None = None, *, groups: int, **attrs: Any) -> T:
    """Convolve over as many axes as the data has."""
    attrs["padding"] = geometry_of(x.shape, weight.shape[2:], **attrs).padding
    return apply(f"conv{x.ndim - 2}d", x, weight, bias, groups=groups, **attrs)


@composite()
def pool_any(x: T, kind: str, count_include_pad: bool = False, **attrs: Any) -> T:
    """Pool, by "max" or "avg", over as many axes as the data has."""
    attrs["padding"] = geometry_of(x.shape, **attrs).padding
    if kind == "max":
        return apply(f"max_pool{x.ndim - 2}d", x, **attrs)
    return apply(f"{kind}_pool{x.ndim - 2}d", x, count_include_pad=count_include_pad, **attrs)


@composite()
def sum_pool(x: T, **attrs: Any) -> T:
    """Sum each window."""
    geometry = geometry_of(x.shape, **attrs)
    sizes = x.shape[2:]
    axes = zip(sizes, geometry.output(sizes), geometry.stride, geometry.spans, geometry.padding, strict=True)
    # Padded in full, every window has all its taps, so the sum is a fixed multiple of the mean.
    widths = [
        (before, max((n - 1) * step + span - size - before, 0)) for size, n, step, span, (before, _) in axes
    ]
    padded = pad(x, [(0, 0), (0, 0), *widths])
    mean = pool_any(padded, "avg", **{**attrs, "padding": 0, "ceil_mode": False})
    return mean * math.prod(geometry.kernel)


@composite(dtype=floating)
def conv_transpose_to(
    x: T,
    weight: T,
    bias: T | None = None,
    *,
    sizes: Ints | None,
    odd_at_end: bool,
    output_padding: Ints,
    **attrs: Any,
) -> T:
    """A transposed convolution cut evenly to `sizes`, by default the data's times the stride."""
    rank = _spatial_rank(x.shape)
    if sizes is None:
        strides = per_axis(attrs["stride"], rank, "stride")
        sizes = tuple(n * step for n, step in zip(x.shape[2:], strides, strict=True))
    sizes = per_axis(sizes[2:] if isinstance(sizes, tuple) and len(sizes) == x.ndim else sizes, rank, "size")
    whole = conv_transpose(x, weight, output_padding=output_padding, **attrs)
    totals = [size - wanted for size, wanted in zip(whole.shape[2:], sizes, strict=True)]
    if min(totals) >= 0:
        padding = [_halves(total, odd_at_end) for total in totals]
        return conv_transpose(x, weight, bias, padding=padding, output_padding=output_padding, **attrs)
    cuts = [_halves(total, odd_at_end) if total > 0 else (0, total) for total in totals]
    before, after = zip(*cuts, strict=True)
    y = pad_or_crop(whole, tuple(-n for n in before + after), tuple(range(2, x.ndim)), "constant", 0)
    if bias is None:
        return y
    expect_rank("a bias", bias.shape, 1)
    return y + bias.reshape(-1, *[1] * rank)


def _tap_positions(geometry: Geometry, counts: Shape) -> np.ndarray:
    """Return the input position of each tap of each window, as [axis, tap, *window]."""
    rank = len(counts)
    places = np.indices((*geometry.kernel, *counts)).reshape(2 * rank, -1, *counts)
    return np.stack([geometry.positions(i, counts[i])[places[rank + i], places[i]] for i in range(rank)])


@composite()
def overlap_add(x: T, *, sizes: Ints, kernel: Ints, **window: Any) -> T:
    """Add windows, given as (batch, channels * taps, windows), into the images that they were cut from."""
    sizes = integers(sizes, "each size")
    geometry = Geometry.of(per_axis(kernel, len(sizes), "kernel"), **window)
    counts, taps, pixels = geometry.output(sizes), math.prod(geometry.kernel), math.prod(sizes)
    expect_rank("windows", x.shape, 3)
    batch, channels = x.shape[0], x.shape[1] // taps
    expect_shape("windows", x.shape, (batch, channels * taps, math.prod(counts)))
    at = _tap_positions(geometry, counts).reshape(len(sizes), -1)
    inside = np.flatnonzero(((at >= 0) & (sizes > at.T).T).all(axis=0))
    places = np.ravel_multi_index(tuple(at[:, inside]), sizes)[:, None]
    terms = x.reshape(batch * channels, at.shape[1]).T.take(inside, 0)
    blank = full(x, (pixels, batch * channels), 0)
    return apply("scatter_tuples", blank, places, terms, reduction="add").T.reshape(batch, channels, *sizes)


@composite(dtype=lambda x, weight, offsets, *others, **_: promoted(x, weight, *others))
def deformed_conv(
    x: T, weight: T, offsets: T, bias: T, mask: T | None = None, *, groups: int, fields: int, **window: Any
) -> T:
    """Convolve with taps moved by `offsets` and scaled by `mask`, one set for each of `fields` groups."""
    geometry = geometry_of(x.shape, weight.shape[2:], **window)
    (batch, channels), sizes, rank = x.shape[:2], x.shape[2:], x.ndim - 2
    counts, taps = geometry.output(sizes), math.prod(geometry.kernel)
    if channels % integer(fields, "the number of offset groups", 1):
        raise ValueError(f"expected channels that divide into {fields} offset groups, got {channels}")
    expect_shape("offsets", offsets.shape, (batch, fields * taps * rank, *counts))
    moves = offsets.astype("float64").reshape(batch * fields, taps, rank, *counts)
    at = _tap_positions(geometry, counts)
    shares = [(2 * (moves[:, :, axis] + at[axis]) + 1) / sizes[axis] - 1 for axis in reversed(range(rank))]
    grid = stack(shares, -1).reshape(batch * fields, taps * counts[0], *counts[1:], rank)
    images = x.reshape(batch * fields, channels // fields, *sizes)
    seen = apply("grid_sample", images, grid, mode="linear", padding="zeros", align_corners=False)
    if mask is not None:
        expect_shape("a mask", mask.shape, (batch, fields * taps, *counts))
        seen = seen * mask.reshape(batch * fields, 1, *grid.shape[1:-1])
    flat = weight.reshape(weight.shape[0], weight.shape[1] * taps, *[1] * rank)
    seen = seen.reshape(batch, channels * taps, *counts)
    bias = broadcast_to(bias, flat.shape[:1])
    return conv_any(seen, flat, bias, groups=groups, stride=1, padding=0, dilation=1)


def _indices_shape(x: Shape, column_major: bool, **attrs: Any) -> Shape:
    return (*x[:2], *geometry_of(tuple(map(int, x)), **attrs).output(x[2:]))


@in_numpy(_indices_shape, lambda x, **_: np.int64)
def max_pool_indices(x: np.ndarray, column_major: bool, **attrs: Any) -> np.ndarray:
    """Return where in the flattened data each window's first largest value lies."""
    geometry, sizes = geometry_of(x.shape, **attrs), x.shape[2:]
    inside = np.arange(math.prod(sizes)).reshape(sizes, order="F" if column_major else "C")
    places = np.arange(math.prod(x.shape[:2])).reshape(*x.shape[:2], *[1] * len(sizes)) * inside.size + inside
    values, places = geometry.padded(x, 0), geometry.padded(places, -1)
    shape = _indices_shape(x.shape, column_major, **attrs)
    best, found = np.zeros(shape, x.dtype), np.full(shape, -1)
    for _, slices in geometry.taps(shape[2:]):
        value, place = values[..., *slices], places[..., *slices]
        better = (place >= 0) & ((found < 0) | (value > best))
        best, found = np.where(better, value, best), np.where(better, place, found)
    return found
