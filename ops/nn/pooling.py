"""Max and average pooling."""

import functools
import math
from typing import Any

import numpy as np

from treadle.graph import Shape, apply, define, shown_as
from treadle.graph.checks import expect_rank, floating, working
from treadle.graph.registry import F
from treadle.kernels import Kernel
from treadle.lowering.layout import ceil_div, channels_last
from treadle.lowering.products.geometry import Geometry, in_pixels, per_axis, pixel_step

from ..linalg.products import converted

__all__ = ["avg_pool1d", "avg_pool2d", "avg_pool3d", "max_pool1d", "max_pool2d", "max_pool3d"]


def pool_geometry(
    rank: int, kernel: Any, stride: Any, count_include_pad: bool = True, **attrs: Any
) -> Geometry:
    return Geometry.of(per_axis(kernel, rank, "kernel"), kernel if stride is None else stride, **attrs)


def _shape(rank: int, x: Shape, **attrs: Any) -> Shape:
    expect_rank("data (batch, channels, ...)", x, rank + 2)
    return (*x[:2], *pool_geometry(rank, **attrs).output(x[2:]))


def _numeric(x: np.dtype, **attrs: Any) -> np.dtype:
    if x.kind == "b":
        raise TypeError("expected numbers, got bool")
    return x


def _windows(x: np.ndarray, geometry: Geometry, fill: Any) -> Any:
    padded = geometry.padded(x, fill)
    return (padded[..., *slices] for _, slices in geometry.taps(geometry.output(x.shape[2:])))


def _max_reference(x: np.ndarray, **attrs: Any) -> np.ndarray:
    lowest = -np.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min
    return functools.reduce(np.maximum, _windows(x, pool_geometry(x.ndim - 2, **attrs), lowest))


def _divisors(sizes: Shape, geometry: Geometry, count_include_pad: bool) -> list[np.ndarray]:
    """Return, for each axis, how many taps of each window count. What `ceil_mode` adds never does."""
    counted = []
    for axis, count in enumerate(geometry.output(sizes)):
        before, after = geometry.padding[axis] if count_include_pad else (0, 0)
        at = geometry.positions(axis, count)
        counted.append(((at >= -before) & (at < sizes[axis] + after)).sum(axis=1, dtype=np.float64))
    return counted


def _mean_reference(x: np.ndarray, **attrs: Any) -> np.ndarray:
    geometry = pool_geometry(x.ndim - 2, **attrs)
    divisor = functools.reduce(
        np.multiply.outer, _divisors(x.shape[2:], geometry, attrs["count_include_pad"])
    )
    return sum(_windows(x.astype(np.float64), geometry, 0)) / divisor


def divisor_tables(lowering: Any, x: Any, geometry: Geometry, attrs: Any) -> list[Any]:
    """Return the factors of a mean's divisor, by line and by column."""
    *leading, last = _divisors(x.shape[2:], geometry, attrs["count_include_pad"])
    lines = functools.reduce(np.multiply.outer, leading, np.ones(x.shape[0]))
    return [lowering.constant(lines), lowering.constant(last)]


def _lower(mode: str, lowering: Any, x: Any, **attrs: Any) -> Any:
    geometry, order = pool_geometry(x.ndim - 2, **attrs), channels_last(x.ndim)
    dtype, name = working(x.dtype), f"{'max' if mode == 'max' else 'avg'}_pool{x.ndim - 2}d"
    if dtype != x.dtype or (y := lowering.concatenation_slot(name)) is None:
        y = lowering.empty(lowering.types[0].shape, dtype, order)
    source = in_pixels(lowering, x) if dtype == x.dtype else lowering.dense(x, order, dtype)
    divisors = divisor_tables(lowering, x, geometry, attrs) if mode == "mean" else [0, 0]
    channels, taps = y.shape[1], math.prod(geometry.kernel)
    pixels, tile_pixels = y.size // channels, max(1, 2**16 // (taps * max(channels, 16)))
    lowering.step(
        Kernel("pooling", "slide", dtype.name, mode),
        [
            source,
            *divisors,
            y,
            pixel_step(y),
            channels,
            pixels,
            tile_pixels,
            *geometry.window(lowering, source),
        ],
        [y],
        tiles=ceil_div(pixels, tile_pixels),
        cost=pixels * taps * (1 + 0.03 * channels),
        scratch=8 * (taps + 1),
    )
    return converted(y, x.dtype)


def _max_pool(
    x: Any,
    kernel: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    dilation: Any = 1,
    *,
    name: str | None = None,
) -> Any:
    """Take the largest value of each window of data (batch, channels, ...).

    `stride` defaults to `kernel`. With `ceil_mode`, a last window may reach past the padding.
    """


def _avg_pool(
    x: Any,
    kernel: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    dilation: Any = 1,
    *,
    name: str | None = None,
) -> Any:
    """Take the mean of each window of data (batch, channels, ...). By default, padding counts too."""


def _max_pool_of(look: F, rank: int) -> F:
    def largest(
        x: Any,
        kernel: Any,
        stride: Any = None,
        padding: Any = 0,
        ceil_mode: bool = False,
        dilation: Any = 1,
        *,
        name: str | None = None,
    ) -> Any:
        attrs = {"kernel": kernel, "stride": stride, "padding": padding, "dilation": dilation}
        return apply(largest.__name__, x, ceil_mode=ceil_mode, name=name, **attrs)

    rules = {"shape": functools.partial(_shape, rank), "lower": functools.partial(_lower, "max")}
    return define(dtype=_numeric, reference=_max_reference, **rules)(
        shown_as(look, f"max_pool{rank}d", largest)
    )


def _avg_pool_of(look: F, rank: int) -> F:
    def average(
        x: Any,
        kernel: Any,
        stride: Any = None,
        padding: Any = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        dilation: Any = 1,
        *,
        name: str | None = None,
    ) -> Any:
        attrs = {"kernel": kernel, "stride": stride, "padding": padding, "dilation": dilation}
        counting = {"ceil_mode": ceil_mode, "count_include_pad": count_include_pad}
        return apply(average.__name__, x, name=name, **attrs, **counting)

    rules = {"shape": functools.partial(_shape, rank), "lower": functools.partial(_lower, "mean")}
    return define(dtype=floating, reference=_mean_reference, **rules)(
        shown_as(look, f"avg_pool{rank}d", average)
    )


max_pool1d, avg_pool1d = _max_pool_of(_max_pool, 1), _avg_pool_of(_avg_pool, 1)
max_pool2d, avg_pool2d = _max_pool_of(_max_pool, 2), _avg_pool_of(_avg_pool, 2)
max_pool3d, avg_pool3d = _max_pool_of(_max_pool, 3), _avg_pool_of(_avg_pool, 3)
