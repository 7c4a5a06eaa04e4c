"""Transposed convolution. The outputs at each phase of the stride are a plain convolution of the input."""

import itertools
import math
from typing import Any, NamedTuple, Unpack

import numpy as np

from treadle.graph import UNKNOWN, Plain, Shape, T, apply, define
from treadle.graph.checks import expect_shape, floating, working
from treadle.lowering import Lowering, View
from treadle.lowering.layout import ceil_div, channels_last
from treadle.lowering.products.geometry import Geometry, Grouped, Padding, PerAxis, Sliding, per_axis
from treadle.lowering.products.matmul import Epilogue

from ..linalg.products import converted
from .convolution import check_groups, convolve, per_channel, swap_channels, with_bias
from .weight_gradient import conv_weight_gradient

__all__ = ["conv_transpose"]

_MAX_PHASES = 4096  # with more, the op runs through NumPy


class _Attrs(Grouped):
    output_padding: PerAxis


def _uncropped(sizes: Shape, geometry: Geometry, output_padding: PerAxis) -> tuple[Shape, Any]:
    """Return the sizes of the result before the padding is cut off, and the slices that cut it off."""
    extra = per_axis(output_padding, len(sizes), "output_padding", 0)
    axes = zip(sizes, geometry.stride, geometry.spans, extra, strict=True)
    extent = tuple((size - 1) * stride + span + more for size, stride, span, more in axes)
    kept = tuple(slice(a, size - b) for size, (a, b) in zip(extent, geometry.padding, strict=True))
    if any(size == 0 for size in sizes) or any(part.stop <= part.start for part in kept):
        raise ValueError(
            f"expected data and a padding that leave a result, got {sizes} and {geometry.padding}"
        )
    return extent, kept


def _shape(
    x: Shape,
    weight: Shape,
    bias: Shape | None = None,
    *,
    groups: int,
    output_padding: PerAxis,
    **attrs: Unpack[Sliding],
) -> Shape:
    channels = check_groups(max(len(x) - 2, 1), x, weight, groups) * weight[1]
    expect_shape("a weight (in, out / groups, ...)", weight, (x[1], *[UNKNOWN] * (len(x) - 1)))
    if bias is not None:
        expect_shape("a bias", bias, (channels,))
    _, kept = _uncropped(x[2:], Geometry.of(weight[2:], **attrs), output_padding)
    return (x[0], channels, *[part.stop - part.start for part in kept])


def _reference(
    x: np.ndarray, weight: np.ndarray, bias: np.ndarray | None = None, **attrs: Unpack[_Attrs]
) -> np.ndarray:
    geometry, groups = Geometry.sliding(weight.shape[2:], attrs), attrs["groups"]
    extent, kept = _uncropped(x.shape[2:], geometry, attrs["output_padding"])
    pixels = x.astype(np.float64).reshape(len(x), groups, x.shape[1] // groups, math.prod(x.shape[2:]))
    grouped = weight.reshape(groups, len(weight) // groups, *weight.shape[1:])
    y = np.zeros((len(x), groups * weight.shape[1], *extent))
    for tap, slices in geometry.taps(x.shape[2:]):
        share = grouped[..., *tap].mT @ pixels
        y[..., *slices] += share.reshape(*y.shape[:2], *x.shape[2:])
    return with_bias(y[..., *kept], bias)


class _Phase(NamedTuple):
    """On one axis, the convolution that gives every `stride`-th output."""

    taps: slice
    inputs: slice
    dilation: int
    padding: Shape


def _phase(geometry: Geometry, axis: int, first: int, size: int, outputs: int) -> _Phase | None:
    """Return the phase of the outputs from `first` on, or None if no input reaches them."""
    kernel, stride, dilation = geometry.kernel[axis], geometry.stride[axis], geometry.dilation[axis]
    common, shift = math.gcd(stride, dilation), first + geometry.padding[axis][0]
    step = stride // common
    last = next((k for k in range(kernel)[::-1][:step] if (shift - k * dilation) % stride == 0), None)
    if last is None:
        return None
    low = (shift - last * dilation) // stride
    high = low + last // step * (dilation // common) + ceil_div(outputs - first, stride)
    if high <= 0 or low >= size:
        return None
    # Inputs past the end are left out by the padding. A slice would need a guard on the size's parity.
    padding = max(-low, 0), high - size
    return _Phase(slice(last, None, -step), slice(max(low, 0), None), dilation // common, padding)


def _lower(
    lowering: Lowering, x: View, weight: View, bias: View | None = None, **attrs: Unpack[_Attrs]
) -> View | None:
    geometry, (dtype, shape) = Geometry.sliding(weight.shape[2:], attrs), lowering.types[0]
    if not x.size or math.prod(geometry.stride) > _MAX_PHASES:
        return None
    order, wide, groups = channels_last(x.ndim), working(dtype), attrs["groups"]
    x, bias = lowering.dense(x, order, wide), converted(bias, wide)
    filters = swap_channels(converted(weight, wide), groups).reshape(shape[1], -1, *weight.shape[2:])
    result = lowering.output(order=order)
    counts = map(min, geometry.stride, shape[2:])
    for firsts in itertools.product(*map(range, counts)):
        phases = [_phase(geometry, i, first, x.shape[2 + i], shape[2 + i]) for i, first in enumerate(firsts)]
        if None in phases:
            y = lowering.constant(0, dtype) if bias is None else bias.reshape(-1, *[1] * len(firsts))
        else:
            taps, inputs, dilation, padding = zip(*phases, strict=True)
            chosen = filters[..., *taps]
            window = Geometry(chosen.shape[2:], (1,) * len(taps), dilation, padding)
            y = convolve(lowering, x[..., *inputs], chosen, Epilogue(bias), window, groups)
        places = [slice(first, None, step) for first, step in zip(firsts, geometry.stride, strict=True)]
        lowering.copy(y, result[..., *places])
    return result


def _gradient(
    g: T, y: T, x: T, weight: T, bias: T | None = None, *, output_padding: PerAxis, **attrs: Unpack[Grouped]
) -> tuple[T, T, T]:
    for_x = apply(f"conv{x.ndim - 2}d", g, weight, **attrs)[tuple(map(slice, x.shape))]
    return for_x, conv_weight_gradient(g, x, weight.shape[2:], **attrs), per_channel(g)


@define(shape=_shape, dtype=floating, reference=_reference, lower=_lower, gradient=_gradient)
def conv_transpose(
    x: T | Plain,
    weight: T | Plain,
    bias: T | Plain | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    *,
    name: str | None = None,
) -> T:
    """The transpose of a convolution over any number of axes. The weight is (in, out / groups, ...)."""
    attrs = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    return apply("conv_transpose", x, weight, bias, output_padding=output_padding, name=name, **attrs)
