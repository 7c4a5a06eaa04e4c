"""Convolutions and pools whose rank or padding follows from shapes, for model readers."""

import math
from typing import Any

import numpy as np

from treadle.graph import Op, Shape

from ._checks import expect_rank, parts
from ._conv_transpose import conv_transpose
from ._geometry import Geometry, per_axis
from ._indexing import pad
from ._late import late, pad_or_crop
from ._registry import add_op, apply


def _spatial_rank(x: Shape) -> int:
    if not 3 <= len(x) <= 5:
        raise ValueError(f"expected data (batch, channels, ...) with 1 to 3 spatial axes, got shape {x}")
    return len(x) - 2


def _halves(total: int, odd_at_end: bool) -> tuple[int, int]:
    return (total // 2, total - total // 2) if odd_at_end else (total - total // 2, total // 2)


def _geometry(
    x: Shape, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool = False
) -> Geometry:
    """`padding` may be "same_upper" or "same_lower": just enough for ceil(size / stride) windows."""
    kernel = per_axis(kernel, _spatial_rank(x), "kernel")
    if padding in ("same_upper", "same_lower"):
        bare = Geometry.of(kernel, stride, 0, dilation)
        axes = zip(x[2:], bare.stride, bare.spans, strict=True)
        totals = [max((parts(size, step) - 1) * step + span - size, 0) for size, step, span in axes]
        padding = tuple(_halves(total, padding == "same_upper") for total in totals)
    return Geometry.of(kernel, stride, padding, dilation, ceil_mode)


@late
def conv_any(x: Any, weight: Any, bias: Any = None, *, groups: int, **attrs: Any) -> Any:
    """Convolve over as many axes as the data has."""
    attrs["padding"] = _geometry(x.shape, weight.shape[2:], **attrs).padding
    return apply(f"conv{x.ndim - 2}d", x, weight, bias, groups=groups, **attrs)


@late
def pool_any(x: Any, kind: str, count_include_pad: bool = False, **attrs: Any) -> Any:
    """Pool, by "max" or "avg", over as many axes as the data has."""
    attrs["padding"] = _geometry(x.shape, **attrs).padding
    if kind == "max":
        return apply(f"max_pool{x.ndim - 2}d", x, **attrs)
    return apply(f"{kind}_pool{x.ndim - 2}d", x, count_include_pad=count_include_pad, **attrs)


@late
def sum_pool(x: Any, **attrs: Any) -> Any:
    """Sum each window."""
    geometry = _geometry(x.shape, **attrs)
    sizes = x.shape[2:]
    axes = zip(sizes, geometry.output(sizes), geometry.stride, geometry.spans, geometry.padding, strict=True)
    # Padded in full, every window has all its taps, so the sum is a fixed multiple of the mean.
    widths = [
        (before, max((n - 1) * step + span - size - before, 0)) for size, n, step, span, (before, _) in axes
    ]
    padded = pad(x, [(0, 0), (0, 0), *widths])
    mean = pool_any(padded, "avg", **{**attrs, "padding": 0, "ceil_mode": False})
    return mean * math.prod(geometry.kernel)


@late
def conv_transpose_to(
    x: Any, weight: Any, bias: Any = None, *, sizes: Any, odd_at_end: bool, output_padding: Any, **attrs: Any
) -> Any:
    """A transposed convolution cut evenly to `sizes`, by default the data's times the stride."""
    rank = _spatial_rank(x.shape)
    if sizes is None:
        sizes = tuple(
            n * step for n, step in zip(x.shape[2:], per_axis(attrs["stride"], rank, "stride"), strict=True)
        )
    sizes = per_axis(sizes[2:] if isinstance(sizes, tuple) and len(sizes) == x.ndim else sizes, rank, "size")
    whole = conv_transpose(x, weight, output_padding=output_padding, **attrs)
    totals = [size - wanted for size, wanted in zip(whole.shape[2:], sizes, strict=True)]
    if min(totals) >= 0:
        padding = [_halves(total, odd_at_end) for total in totals]
        return conv_transpose(x, weight, bias, padding=padding, output_padding=output_padding, **attrs)
    before, after = zip(
        *[_halves(total, odd_at_end) if total > 0 else (0, total) for total in totals], strict=True
    )
    y = pad_or_crop(whole, tuple(-n for n in before + after), tuple(range(2, x.ndim)), "constant", 0)
    if bias is None:
        return y
    expect_rank("a bias", bias.shape, 1)
    return y + bias.reshape(-1, *[1] * rank)


def _indices_shape(x: Shape, column_major: bool, **attrs: Any) -> Shape:
    return (*x[:2], *_geometry(tuple(map(int, x)), **attrs).output(x[2:]))


def _indices_reference(x: np.ndarray, column_major: bool, **attrs: Any) -> np.ndarray:
    geometry, sizes = _geometry(x.shape, **attrs), x.shape[2:]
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


# Where in the flattened data each window's first largest value lies.
add_op(Op("max_pool_indices", _indices_shape, lambda x, **attrs: np.int64, _indices_reference))
