"""Transposed convolution. The outputs at each phase of the stride are a plain convolution of the input."""

import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from treadle.graph import UNKNOWN, Shape, apply, define
from treadle.graph.checks import expect_shape, floating, working
from treadle.lowering.layout import ceil_div, channels_last
from treadle.lowering.products.geometry import Geometry, per_axis
from treadle.lowering.products.matmul import Epilogue

from ..linalg.products import converted
from .convolution import check_groups, convolve, with_bias

__all__ = ["conv_transpose"]

_MAX_PHASES = 4096  # with more, the op runs through NumPy


def _canvas(sizes: Shape, geometry: Geometry, output_padding: Any) -> tuple[Shape, Any]:
    """Return the extent that the input reaches, and the part of it that is the result."""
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
    x: Shape, weight: Shape, bias: Shape | None = None, *, groups: int, output_padding: Any, **attrs: Any
) -> Shape:
    channels = check_groups(max(len(x) - 2, 1), x, weight, groups) * weight[1]
    expect_shape("a weight (in, out / groups, ...)", weight, (x[1], *[UNKNOWN] * (len(x) - 1)))
    if bias is not None:
        expect_shape("a bias", bias, (channels,))
    _, kept = _canvas(x[2:], Geometry.of(weight[2:], **attrs), output_padding)
    return (x[0], channels, *[part.stop - part.start for part in kept])


def _filters(weight: Any, groups: int) -> Any:
    """Return the weight as (groups, out / groups, in / groups, ...)."""
    return weight.reshape(groups, weight.shape[0] // groups, *weight.shape[1:]).swapaxes(1, 2)


def _reference(
    x: Any, weight: Any, bias: Any = None, *, groups: int, output_padding: Any, **attrs: Any
) -> np.ndarray:
    geometry = Geometry.of(weight.shape[2:], **attrs)
    extent, kept = _canvas(x.shape[2:], geometry, output_padding)
    pixels = x.astype(np.float64).reshape(len(x), groups, x.shape[1] // groups, math.prod(x.shape[2:]))
    canvas = np.zeros((len(x), groups * weight.shape[1], *extent))
    for tap, slices in geometry.taps(x.shape[2:]):
        canvas[..., *slices] += (_filters(weight, groups)[..., *tap] @ pixels).reshape(
            *canvas.shape[:2], *x.shape[2:]
        )
    return with_bias(canvas[..., *kept], bias)


class _Phase(NamedTuple):
    """On one axis, the convolution that gives every `stride`-th output."""

    taps: slice
    inputs: slice
    dilation: int
    padding: Shape


def _phase(geometry: Geometry, axis: int, first: int, size: int, outputs: int) -> _Phase | None:
    """Return the phase of the outputs from `first` on, or None if no input reaches them."""
    stride, dilation, shift = (
        geometry.stride[axis],
        geometry.dilation[axis],
        first + geometry.padding[axis][0],
    )
    common, kernel = math.gcd(stride, dilation), geometry.kernel[axis]
    step = stride // common
    last = next((k for k in range(kernel)[::-1][:step] if (shift - k * dilation) % stride == 0), None)
    if last is None:
        return None
    low = (shift - last * dilation) // stride
    high = low + last // step * (dilation // common) + ceil_div(outputs - first, stride)
    if high <= 0 or low >= size:
        return None
    return _Phase(
        slice(last, None, -step),
        slice(max(low, 0), high),
        dilation // common,
        (max(-low, 0), max(high - size, 0)),
    )


def _lower(
    lowering: Any, x: Any, weight: Any, bias: Any = None, *, groups: int, output_padding: Any, **attrs: Any
) -> Any:
    geometry, (dtype, shape) = Geometry.of(weight.shape[2:], **attrs), lowering.types[0]
    if not x.size or math.prod(geometry.stride) > _MAX_PHASES:
        return None
    order, wide = channels_last(x.ndim), working(dtype)
    x, bias = lowering.dense(x, order, wide), converted(bias, wide)
    filters = _filters(converted(weight, wide), groups).reshape(shape[1], -1, *weight.shape[2:])
    result = lowering.output(order=order)
    for firsts in itertools.product(
        *[range(min(pair)) for pair in zip(geometry.stride, shape[2:], strict=True)]
    ):
        phases: Any = [
            _phase(geometry, i, first, x.shape[2 + i], shape[2 + i]) for i, first in enumerate(firsts)
        ]
        if None in phases:
            y = lowering.constant(0, dtype) if bias is None else bias.reshape(-1, *[1] * len(firsts))
        else:
            taps, inputs, dilation, padding = zip(*phases, strict=True)
            how: Any = {"stride": 1, "dilation": dilation, "padding": padding, "groups": groups}
            y = convolve(
                lowering, x[..., *inputs], filters[..., *taps], bias, Epilogue(), winograd=False, **how
            )
        lowering.copy(
            y,
            result[
                ..., *[slice(first, None, step) for first, step in zip(firsts, geometry.stride, strict=True)]
            ],
        )
    return result


@define(shape=_shape, dtype=floating, reference=_reference, lower=_lower)
def conv_transpose(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    *,
    name: str | None = None,
) -> Any:
    """The transpose of a convolution over any number of axes. The weight is (in, out / groups, ...)."""
    attrs = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    return apply("conv_transpose", x, weight, bias, output_padding=output_padding, name=name, **attrs)
