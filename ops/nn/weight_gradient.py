"""The op that gives the gradient of a convolution's weight: one matrix product, or Winograd's method."""

import math
from typing import Unpack

from treadle.graph import Shape, T, apply, define
from treadle.graph.checks import expect_rank, floating, integer, working
from treadle.kernels.arguments.products import Slide
from treadle.lowering import Lowering, View
from treadle.lowering.layout import channels_last
from treadle.lowering.products import winograd
from treadle.lowering.products.geometry import Geometry, Sliding, in_pixels, one_by_one, window_of
from treadle.lowering.products.matmul import Epilogue, multiply

from ..indexing import pad_into


def _shape(x: Shape, g: Shape, kernel: Shape, groups: int, **attrs: Unpack[Sliding]) -> Shape:
    expect_rank("a gradient", g, len(x))
    counts = Geometry.of(kernel, **attrs).output(x[2:])
    divides = x[1] % integer(groups, "groups", 1) == g[1] % groups == 0
    if not divides or x[0] != g[0] or any(size > count for size, count in zip(g[2:], counts, strict=True)):
        raise ValueError(f"expected the gradient of a convolution of shape {x}, got {g}")
    return (g[1], x[1] // groups, *kernel)


def _lower(
    lowering: Lowering, x: View, g: View, kernel: Shape, groups: int, **attrs: Unpack[Sliding]
) -> View:
    """Each (tap, channel) is a row of one product, whose inner dimension runs over all output pixels."""
    dtype, order = lowering.types[0].dtype, channels_last(x.ndim)
    if not g.size:
        return lowering.copy(lowering.constant(0, dtype), lowering.output())
    geometry, wide = Geometry.of(kernel, **attrs), working(dtype)
    if groups == 1 and x.size and x.dtype == g.dtype and winograd.suits_gradient(lowering, x, g, geometry):
        return winograd.filter_gradient(lowering, in_pixels(lowering, x), in_pixels(lowering, g), geometry)
    if any(map(sum, geometry.padding)):
        sizes = (size + sum(pair) for size, pair in zip(x.shape[2:], geometry.padding, strict=True))
        shape = (*x.shape[:2], *sizes)
        x = pad_into(lowering, x, lowering.empty(shape, wide, order), [(0, 0), (0, 0), *geometry.padding], 0)
    x, g = lowering.dense(x, order, wide), lowering.dense(g, order, wide)
    inner, outer, pixels = x.shape[1] // groups, g.shape[1] // groups, g.size // g.shape[1]
    steps = [x.strides[0], *(a * b for a, b in zip(x.strides[2:], geometry.stride, strict=True))]
    outputs = x.restride((g.shape[0], *g.shape[2:]), steps)
    if x.shape[2:] == g.shape[2:] and set(geometry.stride) == {1}:
        outputs = x.restride((pixels,), (x.shape[1],))
    item = wide.itemsize
    gaps = [stride * gap * item for stride, gap in zip(x.strides[2:], geometry.dilation, strict=True)]
    lines = [
        Slide(count=1, taps=size, stride=1, dilation=1, padding=0, size=size, step=stride * item)
        for size, stride in zip(outputs.shape[:-1], outputs.strides, strict=False)
    ]
    window = window_of([*map(one_by_one, kernel, gaps), *lines, one_by_one(inner, item)])
    result = lowering.empty((groups, math.prod(kernel) * inner, outer), wide)
    runs = x.restride((groups, 1, outputs.shape[-1]), (inner, 0, outputs.strides[-1]))
    matrices = g.transpose(order).reshape(pixels, groups, outer).swapaxes(0, 1)
    multiply(lowering, runs, window, matrices, result, Epilogue())
    by_filter = result.reshape(groups, math.prod(kernel), inner, outer).transpose(0, 3, 2, 1)
    return lowering.dense(by_filter, dtype=dtype).reshape(lowering.types[0].shape)


@define(shape=_shape, dtype=floating, lower=_lower)
def conv_weight_gradient(x: T, g: T, kernel: Shape, groups: int, **attrs: Unpack[Sliding]) -> T:
    """Return the gradient of a convolution's weight, from its data and its result's gradient."""
    return apply("conv_weight_gradient", x, g, kernel=kernel, groups=groups, **attrs)
