"""Gradients of matrix products, convolution and pooling."""

import math
from typing import Any

import numpy as np

from treadle.graph import Shape, apply, define, get, set_gradient
from treadle.graph.checks import expect_rank, floating, integer, working
from treadle.kernels import Kernel
from treadle.lowering.layout import channels_last
from treadle.lowering.products.geometry import Geometry
from treadle.lowering.products.matmul import Epilogue, Product, batch_offsets, multiply, pack, plain_rows

from . import functions as f
from .gradients_shapes import filled
from .indexing import pad_into
from .linalg.products import converted
from .nn.convolution import is_depthwise
from .nn.pooling import divisor_tables, pool_geometry


def _matrix(x: Any) -> Any:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


@set_gradient("matmul")
def _matmul(g: Any, y: Any, a: Any, b: Any) -> Any:
    g, right = (g[..., None], b[:, None]) if b.ndim == 1 else (g, b)
    g, left = (g[..., None, :], a[None]) if a.ndim == 1 else (g, a)
    for_b = _matrix(left).T @ _matrix(g) if right.ndim == 2 else left.swapaxes(-1, -2) @ g
    return g @ right.swapaxes(-1, -2), for_b[..., 0] if b.ndim == 1 else for_b


@set_gradient("linear")
def _linear(g: Any, y: Any, x: Any, weight: Any, bias: Any = None) -> Any:
    for_weight = _matrix(g).T @ _matrix(x)  # first, so that its scratch is free before the data's is made
    return g @ weight, for_weight, g


def _weights_shape(x: Shape, g: Shape, kernel: Shape, groups: int, **attrs: Any) -> Shape:
    expect_rank("a gradient", g, len(x))
    counts = Geometry.of(kernel, **attrs).output(x[2:])
    divides = x[1] % integer(groups, "groups", 1) == g[1] % groups == 0
    if not divides or x[0] != g[0] or any(size > count for size, count in zip(g[2:], counts, strict=True)):
        raise ValueError(f"expected the gradient of a convolution of shape {x}, got {g}")
    return (g[1], x[1] // groups, *kernel)


def _lower_weights(lowering: Any, x: Any, g: Any, kernel: Shape, groups: int, **attrs: Any) -> Any:
    """Each (tap, channel) is a row of one product, whose inner dimension runs over all output pixels."""
    dtype, order = lowering.types[0].dtype, channels_last(x.ndim)
    if not g.size:
        return lowering.copy(lowering.constant(0, dtype), lowering.output())
    geometry, wide = Geometry.of(kernel, **attrs), working(dtype)
    if any(map(sum, geometry.padding)):
        shape = (
            *x.shape[:2],
            *(n + sum(pair) for n, pair in zip(x.shape[2:], geometry.padding, strict=True)),
        )
        x = pad_into(lowering, x, lowering.empty(shape, wide, order), [(0, 0), (0, 0), *geometry.padding], 0)
    x, g = lowering.dense(x, order, wide), lowering.dense(g, order, wide)
    inner, outer, item, pixels = (
        x.shape[1] // groups,
        g.shape[1] // groups,
        wide.itemsize,
        g.size // g.shape[1],
    )
    steps = [x.strides[0], *(a * b for a, b in zip(x.strides[2:], geometry.stride, strict=True))]
    outputs = x.restride((g.shape[0], *g.shape[2:]), steps)
    if x.shape[2:] == g.shape[2:] and set(geometry.stride) == {1}:
        outputs = x.restride((pixels,), (x.shape[1],))
    taps = x.restride(kernel, [a * b for a, b in zip(x.strides[2:], geometry.dilation, strict=True)])
    lines = np.add.outer(
        batch_offsets(taps, taps.ndim).ravel(), batch_offsets(outputs, outputs.ndim - 1).ravel()
    )
    rows = math.prod(kernel) * inner
    result = lowering.empty((groups, rows, outer), wide)
    group = np.arange(groups) * item
    job = Product(
        x=x,
        window=plain_rows(lowering, inner, item).replace(
            lines=lowering.constant(lines, np.int64), line_taps=lines.shape[1]
        ),
        panels=pack(lowering, g.transpose(order).reshape(pixels, groups, outer).swapaxes(0, 1), rows),
        bias=None,
        y=result,
        rows=rows,
        columns=outer,
        run=outputs.shape[-1],
        y_step=outer * item,
        residual_step=0,
        offsets=(group * inner, 0, 0, group * rows * outer),
        run_step=outputs.strides[-1],
    )
    multiply(lowering, job, Epilogue())
    by_filter = result.reshape(groups, math.prod(kernel), inner, outer).transpose(0, 3, 2, 1)
    return lowering.dense(by_filter, dtype=dtype).reshape(lowering.types[0].shape)


@define(shape=_weights_shape, dtype=floating, lower=_lower_weights)
def conv_weight_gradient(x: Any, g: Any, kernel: Shape, groups: int, **attrs: Any) -> Any:
    """Return the gradient of a convolution's weight, from its data and its result's gradient."""
    return apply("conv_weight_gradient", x, g, kernel=kernel, groups=groups, **attrs)


def _per_channel(g: Any) -> Any:
    return g.sum(axis=(0, *range(2, g.ndim)))


def _convolution(g: Any, y: Any, x: Any, weight: Any, bias: Any = None, *, groups: int, **attrs: Any) -> Any:
    kernel = weight.shape[2:]
    geometry = Geometry.of(kernel, **attrs)
    rest = [
        (span - 1 - a, span - 1 - b) for span, (a, b) in zip(geometry.spans, geometry.padding, strict=True)
    ]
    if set(geometry.stride) == {1} and min(map(min, rest)) >= 0:
        # This transpose is a convolution itself, which a backend can fuse and speed up like any other.
        turned = weight.reshape(groups, weight.shape[0] // groups, *weight.shape[1:]).swapaxes(1, 2)
        turned = f.flip(
            turned.reshape(x.shape[1], weight.shape[0] // groups, *kernel), tuple(range(2, x.ndim))
        )
        for_x = apply(f"conv{len(kernel)}d", g, turned, groups=groups, **{**attrs, "padding": rest})
    else:
        axes = zip(x.shape[2:], geometry.padding, geometry.spans, geometry.stride, strict=True)
        extra = [(size + sum(pair) - span) % stride for size, pair, span, stride in axes]
        for_x = f.conv_transpose(g, weight, output_padding=extra, groups=groups, **attrs)
    if is_depthwise(weight.shape, groups):
        padded = f.pad(x, [(0, 0), (0, 0), *geometry.padding])
        sums = [_per_channel(padded[..., *slices] * g) for _, slices in geometry.taps(g.shape[2:])]
        return for_x, f.stack(sums, -1).reshape(weight.shape), _per_channel(g)
    return for_x, conv_weight_gradient(x, g, kernel, groups, **attrs), _per_channel(g)


@set_gradient("conv_transpose")
def _transpose(
    g: Any, y: Any, x: Any, weight: Any, bias: Any = None, *, output_padding: Any, **attrs: Any
) -> Any:
    for_x = apply(f"conv{x.ndim - 2}d", g, weight, **attrs)[tuple(map(slice, x.shape))]
    return for_x, conv_weight_gradient(g, x, weight.shape[2:], **attrs), _per_channel(g)


def _pool_shape(g: Shape, x: Shape, mode: str, **attrs: Any) -> Shape:
    if mode not in ("max", "mean") or get(f"max_pool{len(x) - 2}d").shape(x, **attrs) != g:
        raise ValueError(f"expected the gradient of a pooling of shape {x}, got {g}")
    return x


def _lower_pool(lowering: Any, g: Any, x: Any, mode: str, **attrs: Any) -> Any:
    geometry, order, dtype = pool_geometry(x.ndim - 2, **attrs), channels_last(x.ndim), working(x.dtype)
    result = lowering.copy(lowering.constant(0, dtype), lowering.empty(x.shape, dtype, order))
    extras = (
        divisor_tables(lowering, x, geometry, attrs)
        if mode == "mean"
        else [lowering.dense(x, order, dtype), 0]
    )
    channels, taps = x.shape[1], math.prod(geometry.kernel)
    lowering.step(
        Kernel("pooling", "spread", dtype.name, mode),
        [
            lowering.dense(g, order, dtype),
            *extras,
            result,
            channels,
            math.prod(g.shape[2:]),
            *geometry.window(lowering, result),
        ],
        [result],
        tiles=x.shape[0],  # windows overlap, so one thread has a whole image
        cost=g.size * taps * 0.1,
        scratch=16 * (taps + 1),
    )
    return converted(result, lowering.types[0].dtype)


@define(shape=_pool_shape, dtype=floating, lower=_lower_pool)
def pool_gradient(g: Any, x: Any, mode: str, **attrs: Any) -> Any:
    """Return the gradient of "max" or "mean" pooling. Of equal largest values, the first has it all."""
    return apply("pool_gradient", g, x, mode=mode, **attrs)


for _rank in (1, 2, 3):
    set_gradient(f"conv{_rank}d")(_convolution)
    set_gradient(f"max_pool{_rank}d")(lambda g, y, x, **attrs: pool_gradient(g, x, "max", **attrs))
    # Only the shape of the data counts, so the data need not be kept.
    set_gradient(f"avg_pool{_rank}d")(
        lambda g, y, x, **attrs: pool_gradient(g, filled(x, x.shape), "mean", **attrs)
    )
