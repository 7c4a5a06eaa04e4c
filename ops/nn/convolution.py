"""Convolution. Users see NCHW and OIHW; in memory, channels come last."""

import functools
import math
from typing import Any

import numpy as np

from treadle.graph import UNKNOWN, Shape, apply, define, shown_as
from treadle.graph.checks import expect_rank, expect_shape, floating, integer, working
from treadle.graph.registry import F
from treadle.lowering.layout import channels_last
from treadle.lowering.products import depthwise as _depthwise
from treadle.lowering.products import winograd as _winograd
from treadle.lowering.products.geometry import Geometry, in_pixels, pixel_step
from treadle.lowering.products.matmul import Epilogue, Product, multiply, pack, plain_rows

from ..indexing import pad_into
from ..linalg.products import converted

__all__ = ["conv1d", "conv2d", "conv3d"]

_FEW_CHANNELS = 16  # with fewer, the taps along a line are read as one run


def check_groups(rank: int, x: Shape, weight: Shape, groups: Any) -> int:
    expect_rank("data (batch, channels, ...)", x, rank + 2)
    expect_rank("a weight", weight, rank + 2)
    count = integer(groups, "groups", 1)
    if weight[0] % count != 0:
        raise ValueError(f"expected a weight whose first size divides into {count} groups, got {weight}")
    return count


def _shape(
    rank: int, x: Shape, weight: Shape, bias: Shape | None = None, *, groups: int, **attrs: Any
) -> Shape:
    count = check_groups(rank, x, weight, groups)
    if x[1] != weight[1] * count:
        raise ValueError(f"expected data with {weight[1] * count} channels for a weight {weight}, got {x[1]}")
    if bias is not None:
        expect_shape("a bias", bias, weight[:1])
    return (x[0], weight[0], *Geometry.of(weight[2:], **attrs).output(x[2:]))


def _parameters(x: Shape, weight: Any, bias: Any = None, *, groups: int, **attrs: Any) -> dict[int, Shape]:
    if not weight:
        return {}
    channels = x[1] // integer(groups, "groups", 1) if weight[1] is UNKNOWN else weight[1]
    return {1: (weight[0], channels, *weight[2:]), 2: weight[:1]}


def with_bias(y: np.ndarray, bias: np.ndarray | None) -> np.ndarray:
    return y if bias is None else y + bias.reshape(-1, *[1] * (y.ndim - 2))


def _reference(
    x: np.ndarray, weight: np.ndarray, bias: Any = None, *, groups: int, **attrs: Any
) -> np.ndarray:
    geometry = Geometry.of(weight.shape[2:], **attrs)
    counts, padded = geometry.output(x.shape[2:]), geometry.padded(x.astype(np.float64), 0)
    grouped = weight.reshape(groups, len(weight) // groups, *weight.shape[1:])
    y = np.zeros((len(x), groups, len(weight) // groups, math.prod(counts)))
    for tap, slices in geometry.taps(counts):
        y += grouped[..., *tap] @ padded[..., *slices].reshape(len(x), groups, weight.shape[1], y.shape[-1])
    return with_bias(y.reshape(len(x), len(weight), *counts), bias)


def is_depthwise(weight: Shape, groups: int) -> bool:
    """Whether each channel is filtered by itself. Such a convolution's epilogue has no residual."""
    return groups > 1 and weight[:2] == (groups, 1)


def convolve(
    lowering: Any,
    x: Any,
    weight: Any,
    bias: Any,
    epilogue: Epilogue,
    *,
    winograd: bool,
    groups: int,
    y: Any = None,
    **attrs: Any,
) -> Any:
    """Emit a convolution and its epilogue, on float32 or float64 views that are not empty.

    `y`, if given, takes the result. Its pixels are rows of channels.
    """
    geometry, order = Geometry.of(weight.shape[2:], **attrs), channels_last(x.ndim)
    if y is None:
        y = lowering.empty((x.shape[0], weight.shape[0], *geometry.output(x.shape[2:])), x.dtype, order)
    bias = None if bias is None else lowering.prepared(bias)
    if epilogue.residual is not None:
        epilogue = epilogue._replace(residual=in_pixels(lowering, epilogue.residual))
    if winograd and groups == 1 and (square := _winograd.best_square(lowering, weight, y, geometry)):
        _winograd.convolve(lowering, in_pixels(lowering, x), weight, bias, y, geometry, epilogue, square)
        return y
    if is_depthwise(weight.shape, groups):
        _depthwise.convolve(lowering, in_pixels(lowering, x), weight, bias, y, geometry, epilogue)
        return y

    item, columns, run = x.dtype.itemsize, weight.shape[0] // groups, weight.shape[1]
    rows, group = y.size // weight.shape[0], np.arange(groups) * item
    matrices = weight.transpose(order).reshape(groups, columns, -1).swapaxes(1, 2)
    if groups == 1 and run < _FEW_CHANNELS and geometry.dilation[-1] == 1 and geometry.kernel[-1] > 1:
        widths = [(0, 0)] * (x.ndim - 1) + [geometry.padding[-1]]
        shape = (*x.shape[:-1], x.shape[-1] + sum(widths[-1]))
        x = pad_into(lowering, x, lowering.empty(shape, x.dtype, order), widths, 0)
        window = geometry._replace(padding=(*geometry.padding[:-1], (0, 0))).window(lowering, x)
        window, run = window.replace(column_taps=1), run * geometry.kernel[-1]
    else:
        x = in_pixels(lowering, x)
        pointwise = set(geometry.kernel + geometry.stride) == {1} and y.shape[2:] == x.shape[2:]
        window = plain_rows(lowering, rows, pixel_step(x)) if pointwise else geometry.window(lowering, x)
    job = Product(
        x=x,
        window=window,
        panels=pack(lowering, matrices, rows),
        bias=bias,
        y=y,
        rows=rows,
        columns=columns,
        run=run,
        y_step=pixel_step(y),
        residual_step=0 if epilogue.residual is None else pixel_step(epilogue.residual),
        offsets=(group * weight.shape[1], group * columns, group * columns, group * columns),
    )
    multiply(lowering, job, epilogue)
    return y


def _lower(lowering: Any, x: Any, weight: Any, bias: Any = None, **attrs: Any) -> Any:
    if not x.size:
        return None
    dtype = lowering.types[0].dtype
    x, weight, bias = (converted(view, working(dtype)) for view in (x, weight, bias))
    return converted(convolve(lowering, x, weight, bias, Epilogue(), winograd=False, **attrs), dtype)


def _conv(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    *,
    name: str | None = None,
) -> Any:
    """Cross-correlate data (batch, channels, ...) with a weight (out, in / groups, ...).

    `stride`, `padding` and `dilation` are one integer or one for each spatial axis. An axis's padding
    may also be a (before, after) pair.
    """


def _convolution(look: F, rank: int) -> F:
    def function(
        x: Any,
        weight: Any,
        bias: Any = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        *,
        name: str | None = None,
    ) -> Any:
        attrs = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
        return apply(function.__name__, x, weight, bias, name=name, **attrs)

    rules = {"shape": functools.partial(_shape, rank), "dtype": floating, "parameters": _parameters}
    return define(reference=_reference, lower=_lower, **rules)(shown_as(look, f"conv{rank}d", function))


conv1d, conv2d, conv3d = _convolution(_conv, 1), _convolution(_conv, 2), _convolution(_conv, 3)
