"""Resizing, as gathers and weighted sums along one axis at a time, and sampling at given points."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from treadle.graph import Axes, Shape, T, apply, constant_like
from treadle.graph.checks import expect_among, expect_shape, floating, integer, some_axes
from treadle.graph.sizes import computed, from_sizes
from treadle.kernels.arguments.interpolation import MODES, PADDINGS
from treadle.lowering.interpolation import sample_grid

from ..composite import Floats, composite, number
from ..indexing import take
from .numpy_ops import in_numpy

_LARGEST = 2**24  # positions on a resized axis
_UNROLLED_TAPS = 4

_ROUNDINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "round_prefer_floor": lambda at: np.ceil(at - 0.5),
    "round_prefer_ceil": lambda at: np.floor(at + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}
_MAPPINGS = (
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "tf_half_pixel_for_nn",
    "align_corners",
    "asymmetric",
    "tf_crop_and_resize",
)


def _filter(mode: str, distance: np.ndarray, a: float = -0.75) -> np.ndarray:
    """Return the weight of a pixel at some distance: a triangle, or Keys' cubic with the coefficient `a`."""
    d = np.abs(distance)
    if mode == "linear":
        return np.maximum(1 - d, 0)
    near, far = ((a + 2) * d - (a + 3)) * d * d + 1, a * (d - 1) * (d - 2) ** 2
    return np.where(d <= 1, near, np.where(d < 2, far, 0))


def _sources(mapping: str, size: int, count: int, exact: float, crop: tuple[float, float]) -> np.ndarray:
    """Return where each of `count` new pixels lies among the old. `exact` is `count` before rounding."""
    at, (start, end) = np.arange(count, dtype=np.float64), crop
    if mapping == "tf_crop_and_resize":
        if count > 1:
            return start * (size - 1) + at * (end - start) * (size - 1) / (count - 1)
        return start * (size - 1) + (at + (end - start) * (size - 1) / 2)
    if mapping == "align_corners":
        return at * (size - 1) / max(count - 1, 1)
    if mapping == "asymmetric" or (mapping == "pytorch_half_pixel" and count == 1):
        return at * size / exact
    centres = (at + 0.5) * size / exact
    if mapping == "half_pixel_symmetric":
        centres += size / 2 * (1 - count / exact)
    return centres if mapping == "tf_half_pixel_for_nn" else centres - 0.5


class _Axis(NamedTuple):
    """How one axis is resized. `exact` is `length` before rounding, and the rest is as in `resample`."""

    size: int
    length: int
    exact: float
    crop: tuple[float, float]
    mapping: str
    mode: str
    rounding: str
    cubic: float
    antialias: bool
    inside_only: bool
    dtype: np.dtype


class _Taps(NamedTuple):
    """The old pixels that make each new one and their weights, both as [tap, new position]."""

    pixels: np.ndarray
    weights: np.ndarray
    beyond: np.ndarray  # the new positions that a crop puts outside the image
    is_identity: bool


@functools.lru_cache(maxsize=16)
def _taps(axis: _Axis) -> _Taps:
    size, count, exact = axis[:3]
    at = _sources(axis.mapping, size, count, exact or 1, axis.crop)
    is_identity = count == size and np.array_equal(at, np.arange(size))
    beyond = ((at < 0) | (at > size - 1)) & (axis.mapping == "tf_crop_and_resize")
    at = np.clip(at, 0, size - 1) if beyond.any() else at
    if axis.mode == "nearest" or not count:
        rule = axis.rounding if axis.rounding != "legacy" else "ceil" if exact < size else "floor"
        # A scale such as 0.6 is inexact in float32, which must not tip a tie the other way.
        halves = np.rint(2 * at) / 2
        at = np.where(np.abs(at - halves) <= 2**-24 * (at + 1), halves, at)
        nearest = np.clip(_ROUNDINGS[rule](at), 0, size - 1).astype(np.int64)
        return _Taps(nearest[None], np.ones((1, count)), beyond, is_identity)
    stretch = max(size / exact, 1) if axis.antialias else 1
    reach = math.ceil(MODES.index(axis.mode) * stretch)
    pixels = np.floor(at).astype(np.int64)[:, None] + np.arange(1 - reach, reach + 1)
    weights = _filter(axis.mode, (pixels - at[:, None]) / stretch, axis.cubic)
    if axis.inside_only:
        weights *= (pixels >= 0) & (pixels < size)
    weights = weights / weights.sum(axis=1, keepdims=True)
    used = weights.any(axis=0)
    pixels, weights = np.clip(pixels[:, used], 0, size - 1), weights[:, used].astype(axis.dtype)
    # A tap of no weight reads the heaviest one's pixel, so that it brings in no NaN from elsewhere.
    pixels = np.where(weights == 0, np.take_along_axis(pixels, weights.argmax(1)[:, None], 1), pixels)
    return _Taps(pixels.T.copy(), weights.T.copy(), beyond, is_identity)


def _resized(x: T, axis: int, how: _Axis) -> tuple[T, T | None]:
    """Return `x` resized along one axis, and the positions that are to be filled, if there are any."""

    def table(pick: Callable[[_Taps], np.ndarray], *shape: int) -> T:
        return constant_like(x, from_sizes(lambda a, s: pick(_taps(a)).reshape(s), shape, how, shape))

    def ask(question: Callable[[_Taps], Any]) -> int:
        return int(computed(lambda a: question(_taps(a)), how))

    count, after = how.length, (1,) * (x.ndim - axis - 1)
    is_unscaled = not isinstance(how.exact, float) and not how.mapping.startswith("tf_")
    if count == how.size and (is_unscaled or ask(lambda taps: taps.is_identity)):
        return x, None
    is_cropped = how.mapping == "tf_crop_and_resize" and ask(lambda taps: taps.beyond.any())
    beyond = table(lambda taps: taps.beyond, count, *after) if is_cropped else None
    if how.mode == "nearest" or not count:
        return take(x, table(lambda taps: taps.pixels, count), axis), beyond
    if (number := ask(lambda taps: len(taps.pixels))) > _UNROLLED_TAPS:
        pixels = table(lambda taps: taps.pixels.T.copy(), count, number)
        weights = table(lambda taps: taps.weights.T.copy(), count, number, *after)
        return (take(x, pixels, axis) * weights).sum(axis=axis + 1), beyond

    def term(tap: int) -> T:
        pixels = table(lambda taps: taps.pixels[tap], count)
        return take(x, pixels, axis) * table(lambda taps: taps.weights[tap], count, *after)

    return sum(map(term, range(1, number)), term(0)), beyond


def _scaled(size: int, scale: float) -> tuple[int, float]:
    """Scales come as float32, and only in float32 is ten times 0.7 seven."""
    if type(scale) in (int, float) and scale % 1 == 0:
        return size * int(scale), size * int(scale)
    return computed(lambda n, factor: np.float32(n * factor), size, scale, low=0), size * scale


def _extents(
    old: list[int], scales: Floats | None, sizes: Shape | None, aspect: str
) -> list[tuple[int, float]]:
    """Return the new size of each resized axis, rounded and exact."""
    given = sizes or scales
    if bool(sizes) == bool(scales) or not isinstance(given, tuple) or len(given) != len(old):
        raise ValueError(f"expected either {len(old)} scales or as many sizes, got {scales} and {sizes}")
    if scales:
        if not all(0 < number(scale, "each scale") <= _LARGEST for scale in scales):
            raise ValueError(f"expected scales above 0 and at most {_LARGEST}, got {scales}")
        return [_scaled(n, scale) for n, scale in zip(old, scales, strict=True)]
    counts = [integer(size, "each size", 0) for size in given]
    if aspect == "stretch" or 0 in old:
        return [(count, count) for count in counts]
    scale = (min if aspect == "not_larger" else max)(c / n for c, n in zip(counts, old, strict=True))
    return [(int(n * scale + 0.5), n * scale) for n in old]


def check_method(mode: str, mapping: str, rounding: str, aspect: str) -> None:
    """Refuse the names that `resample` does not know."""
    expect_among("the mode", mode, MODES)
    expect_among("the mapping", mapping, _MAPPINGS)
    expect_among("the rounding", rounding, [*_ROUNDINGS, "legacy"])
    expect_among("the aspect policy", aspect, ("stretch", "not_larger", "not_smaller"))


@composite()
def resample(
    x: T,
    *,
    scales: Floats | None,
    sizes: Shape | None,
    axes: Axes,
    crop: Floats | None,
    aspect: str,
    mapping: str,
    mode: str,
    rounding: str,
    cubic: float,
    antialias: bool,
    inside_only: bool,
    fill: float,
) -> T:
    """Resize some axes by `scales` or to `sizes`.

    Args:
        crop: For the mapping "tf_crop_and_resize", all starts and then all ends, as shares of the axes.
            What falls outside `x` becomes `fill`.
        aspect: With sizes, "stretch", or one scale for all that is "not_larger" or "not_smaller".
        mapping: How new positions map to old ones.
        rounding: Which pixel is the nearest. "legacy" is "floor" when enlarging and otherwise "ceil".
        antialias: Widen the filter when shrinking.
        inside_only: Give no weight to taps beyond the edge, where otherwise the edge repeats.
    """
    check_method(mode, mapping, rounding, aspect)
    chosen, dtype, crops = some_axes(axes, x.ndim), x.dtype, mapping == "tf_crop_and_resize"
    crop = crop if crops and crop else (0,) * len(chosen) + (1,) * len(chosen)
    if len(crop) != 2 * len(chosen) or not all(map(math.isfinite, crop)):
        raise ValueError(f"expected a region of {2 * len(chosen)} finite numbers, got {crop}")
    extents = _extents([x.shape[axis] for axis in chosen], scales, sizes, aspect)
    if mode != "nearest":
        x = x if dtype in (np.float32, np.float64) else x.astype(np.promote_types(dtype, np.float32))
    outside = []
    for index, (axis, (count, exact)) in enumerate(zip(chosen, extents, strict=True)):
        size = x.shape[axis]
        if count > _LARGEST or (count and not size):
            raise ValueError(f"expected to resize something, to at most {_LARGEST}, got {size} to {count}")
        span = crop[index], crop[index + len(chosen)]
        how = _Axis(size, count, exact, span, mapping, mode, rounding, cubic, antialias, inside_only, x.dtype)
        x, beyond = _resized(x, axis, how)
        outside += [] if beyond is None else [beyond]
    for beyond in outside:
        x = apply("where", beyond, np.asarray(fill).astype(x.dtype), x)
    if x.dtype != dtype and dtype.kind in "iu":
        # The largest 64-bit integers round up, as floats, to one that is out of range.
        top = np.nextafter(float(np.iinfo(dtype).max), 0) if dtype.itemsize == 8 else np.iinfo(dtype).max
        x = apply("rint", x).clip(float(np.iinfo(dtype).min), float(top))
    return x if x.dtype == dtype else x.astype(dtype)


def _grid_shape(x: Shape, grid: Shape, mode: str, padding: str, align_corners: bool) -> Shape:
    expect_among("the mode", mode, MODES)
    expect_among("the padding", padding, PADDINGS)
    if not 3 <= len(x) <= 5 or any(size == 0 for size in x[2:]):
        raise ValueError(f"expected data (batch, channels, ...) with 1 to 3 axes of pixels, got shape {x}")
    expect_shape("a grid", grid, (x[0], *grid[1:-1], len(x) - 2) if len(grid) == len(x) else x)
    return (*x[:2], *grid[1:-1])


def _folded(at: np.ndarray, size: int, padding: str, align_corners: bool) -> np.ndarray:
    """Bring positions inside an axis, by reflection about its ends or by stopping at them."""
    low, span = (0, size - 1) if align_corners else (-0.5, size)
    if padding == "reflection" and span:
        at = low + span - np.abs((at - low) % (2 * span) - span)
    return np.clip(np.nan_to_num(at), 0, size - 1)


def _grid_taps(
    share: np.ndarray, size: int, mode: str, padding: str, align_corners: bool
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return the pixels and weights of each tap on one axis, for positions from -1 to 1."""
    at = (share + 1) / 2 * (size - 1) if align_corners else ((share + 1) * size - 1) / 2
    if padding != "zeros" and mode != "cubic":
        at = _folded(at, size, padding, align_corners)
    reach = MODES.index(mode)
    pixels = [np.floor(at) + step for step in range(1 - reach, reach + 1)] or [np.rint(at)]
    taps = []
    for pixel in pixels:
        weight = _filter(mode, pixel - at) if reach else np.ones_like(at)
        if padding == "zeros":
            weight = np.where((pixel < 0) | (pixel >= size), 0, weight)
        taps.append((_folded(pixel, size, padding, align_corners).astype(np.int64), weight))
    return taps


@in_numpy(_grid_shape, lambda x, grid, **_: floating(x), lower=sample_grid)
def grid_sample(x: np.ndarray, grid: np.ndarray, **attrs: Any) -> np.ndarray:
    """Interpolate images at the points of a grid, whose coordinates run from -1 to 1."""
    shares = np.moveaxis(grid.astype(np.float64), -1, 0)[::-1]  # a point lists the last axis first
    axes = [_grid_taps(share, size, **attrs) for share, size in zip(shares, x.shape[2:], strict=True)]
    batch, pixels = np.arange(len(x)).reshape(-1, *[1] * len(axes)), np.moveaxis(x, 1, -1)
    total: Any = 0
    for taps in itertools.product(*axes):
        weight: Any = math.prod(weight for _, weight in taps)
        values = pixels[batch, *[pixel for pixel, _ in taps]]
        total = total + np.where(weight[..., None] == 0, 0, values * weight[..., None])
    return np.moveaxis(total, -1, 1)
