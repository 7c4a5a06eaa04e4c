"""Normalisation and resampling layers of image models. Each is defined by simpler ops."""

from collections.abc import Sequence

import numpy as np

from treadle.graph import Plain, T, Tensor, apply, define
from treadle.graph.checks import expect_shape, floating, integer, working

from ..elementwise import sqrt
from ..indexing import pad, take
from ..linalg.products import converted

__all__ = ["adaptive_avg_pool2d", "instance_norm", "lrn", "resize_bilinear"]


_WIDEST = 1023  # channels in one window of lrn
_LONGEST = 2**20  # pixels along one axis of a resampled image


def widened(x: T, lowest_rank: int) -> T:
    """Check float data (batch, channels, ...), and return it in the dtype that kernels compute in."""
    if x.ndim < lowest_rank:
        raise ValueError(f"expected data with at least {lowest_rank} dimensions, got shape {x.shape}")
    return x if x.dtype is None else converted(x, working(floating(x.dtype)))


def per_channel(what: str, vector: T, x: T) -> T:
    """Return a vector with an entry for each channel of `x`, shaped to broadcast against it."""
    expect_shape(what, vector.shape, x.shape[1:2])
    return converted(vector, x.dtype).reshape(x.shape[1], *[1] * (x.ndim - 2))


def _lrn(x: T, size: int, alpha: float, beta: float, bias: float) -> T:
    if integer(size, "size", 1) > _WIDEST:
        raise ValueError(f"expected size to be at most {_WIDEST}, got {size}")
    wide = widened(x, 2)
    squares = pad(wide * wide, [(0, 0), ((size - 1) // 2, size // 2), *[(0, 0)] * (x.ndim - 2)])
    first, *others = (squares[:, start : start + x.shape[1]] for start in range(size))
    base = sum(others, first) * (float(alpha) / size) + float(bias)
    if beta == 0.75:  # the usual exponent, for which roots are much cheaper than a power
        root = sqrt(base)
        return converted(wide / (root * sqrt(root)), x.dtype)
    return converted(wide / base ** float(beta), x.dtype)


@define(expand=_lrn)
def lrn(
    x: T | Plain,
    size: int,
    alpha: float = 1e-4,
    beta: float = 0.75,
    bias: float = 1.0,
    *,
    name: str | None = None,
) -> T:
    """Divide by `(bias + alpha * m) ** beta`, where `m` is the mean square over `size` nearby channels."""
    return apply("lrn", x, size=size, alpha=alpha, beta=beta, bias=bias, name=name)


def _instance_norm(x: T, gamma: T, beta: T, eps: float) -> T:
    wide, axes = widened(x, 3), tuple(range(2, x.ndim))
    scale = per_channel("gamma", gamma, wide) / sqrt(wide.var(axis=axes, keepdims=True) + float(eps))
    centred = wide - wide.mean(axis=axes, keepdims=True)
    return converted(centred * scale + per_channel("beta", beta, wide), x.dtype)


@define(expand=_instance_norm, parameters=lambda x, *others, **attrs: dict.fromkeys((1, 2), (x[1],)))
def instance_norm(
    x: T | Plain, gamma: T | Plain, beta: T | Plain, eps: float = 1e-5, *, name: str | None = None
) -> T:
    """Normalise each channel of each item of data (batch, channels, ...), then scale and shift it."""
    return apply("instance_norm", x, gamma, beta, eps=eps, name=name)


def _image_size(x: Tensor, size: int | Sequence[int]) -> list[int]:
    given = size if isinstance(size, tuple) else (size, size)
    if x.ndim != 4 or 0 in x.shape[2:] or len(given) != 2:
        raise ValueError(f"expected images (batch, channels, height, width) and two sizes, got {size}")
    sizes = [integer(number, "each size", 1) for number in given]
    if max(*sizes, *x.shape[2:]) > _LONGEST:
        raise ValueError(f"expected at most {_LONGEST} pixels on an axis, got {x.shape[2:]} and {size}")
    return sizes


def _interpolate(x: T, axis: int, count: int, align_corners: bool) -> T:
    size, steps = x.shape[axis], np.arange(count)
    if align_corners:
        at = steps * ((size - 1) / max(count - 1, 1))
    else:
        at = np.clip((steps + 0.5) * (size / count) - 0.5, 0, size - 1)
    below = at.astype(np.int64)
    share = (at - below).astype(x.dtype).reshape(count, *[1] * (3 - axis))
    return take(x, below, axis) * (1 - share) + take(x, np.minimum(below + 1, size - 1), axis) * share


def _resize_bilinear(x: T, size: int | Sequence[int], align_corners: bool) -> T:
    result = widened(x, 4)
    for axis, count in zip((3, 2), _image_size(x, size)[::-1], strict=True):
        if count != x.shape[axis]:
            result = _interpolate(result, axis, count, align_corners)
    return x.copy() if result is x else converted(result, x.dtype)


@define(expand=_resize_bilinear)
def resize_bilinear(
    x: T | Plain, size: int | Sequence[int], align_corners: bool = False, *, name: str | None = None
) -> T:
    """Resample images (batch, channels, height, width) to `size`, with no antialiasing.

    With `align_corners` the centres of the corner pixels coincide, and otherwise the images' outer edges.
    """
    return apply("resize_bilinear", x, size=size, align_corners=align_corners, name=name)


def _average_bins(x: T, axis: int, count: int) -> T:
    size, bins = x.shape[axis], np.arange(count)[:, None]
    starts, ends = bins * size // count, -(-(bins + 1) * size // count)
    at = starts + np.arange((ends - starts).max())
    # A short bin repeats its last pixel. That is masked, since a weight of 0 would turn an infinity into NaN.
    inside = (at < ends).reshape(*at.shape, *[1] * (3 - axis))
    weights = (1 / (ends - starts)).astype(x.dtype).reshape(count, *[1] * (4 - axis))
    return apply("where", inside, take(x, np.minimum(at, ends - 1), axis) * weights, 0).sum(axis=axis + 1)


def _adaptive_avg_pool2d(x: T, size: int | Sequence[int]) -> T:
    wide, (height, width) = widened(x, 4), _image_size(x, size)
    if height == width == 1:
        return x.mean(axis=(2, 3), keepdims=True)
    if x.shape[2] % height or x.shape[3] % width:
        return converted(_average_bins(_average_bins(wide, 2, height), 3, width), x.dtype)
    bins = wide.reshape(*x.shape[:2], height, x.shape[2] // height, width, x.shape[3] // width)
    return converted(bins.mean(axis=(3, 5)), x.dtype)


@define(expand=_adaptive_avg_pool2d)
def adaptive_avg_pool2d(x: T | Plain, size: int | Sequence[int], *, name: str | None = None) -> T:
    """Average images (batch, channels, height, width) over a grid of `size` bins, which may overlap."""
    return apply("adaptive_avg_pool2d", x, size=size, name=name)
