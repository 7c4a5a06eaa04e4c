"""MXNet's region pooling and warping, which read images at places that data gives."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from treadle.graph import UNKNOWN, Shape, apply
from treadle.graph.checks import expect_rank, expect_shape, integer
from treadle.kernels.arguments.interpolation import MOST_SAMPLES
from treadle.lowering import Lowering, View
from treadle.lowering.interpolation import align_regions
from treadle.lowering.products.geometry import Geometry, per_axis

from ..composite import Ints, Padding
from ..linalg.products import converted
from ..shapes import stack
from .numpy_ops import in_numpy


def _check_images(x: Shape) -> None:
    expect_rank("images (batch, channels, height, width)", x, 4)
    if 0 in x[2:]:
        raise ValueError(f"expected images that are not empty, got shape {x}")


def _pooled_shape(x: Shape, regions: Shape, *, size: Ints, groups: int = 1, **_: object) -> Shape:
    _check_images(x)
    expect_shape("regions", regions, (UNKNOWN, 5))
    if x[1] % integer(groups, "the number of positions", 1) != 0:
        raise ValueError(f"expected channels that divide among {groups} positions, got {x[1]}")
    return (regions[0], x[1] // groups, *per_axis(size, 2, "pooled size"))


def _regions(x: np.ndarray, regions: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """Yield each region's number, image and corners. One with a negative image number is padding."""
    for number, (item, *corners) in enumerate(regions.astype(np.float32)):
        if not (item < len(x) and np.all(np.abs(corners) < 2**31)):
            raise ValueError(f"expected finite corners in one of {len(x)} images, got {regions[number]}")
        if item > -1:
            yield number, x[int(item)], np.array(corners)


def _rounded(x: np.ndarray) -> np.ndarray:
    return np.trunc(x + np.copysign(np.float32(0.5), x))


def _bins(start: float, length: float | np.float32, count: int, limit: int, shift: float = 0) -> list[slice]:
    edges = np.arange(count + 1, dtype=np.float32) * (length / np.float32(count)) + start
    lows, highs = ((edge + shift).clip(0, limit) for edge in (np.floor(edges[:-1]), np.ceil(edges[1:])))
    return [slice(int(low), int(high)) for low, high in zip(lows, highs, strict=True)]


@in_numpy(_pooled_shape)
def mx_roi_pool(x: np.ndarray, regions: np.ndarray, *, size: Ints, scale: float) -> np.ndarray:
    """Return the largest value in each bin of each region, or 0 where a bin is empty."""
    result = np.zeros(_pooled_shape(x.shape, regions.shape, size=size), x.dtype)
    for number, image, corners in _regions(x, regions):
        left, top, right, bottom = _rounded(corners * np.float32(scale))
        rows = _bins(0, max(bottom - top + 1, 1), result.shape[2], x.shape[2], top)
        columns = _bins(0, max(right - left + 1, 1), result.shape[3], x.shape[3], left)
        for (i, row), (j, column) in itertools.product(enumerate(rows), enumerate(columns)):
            if (window := image[:, row, column]).size:
                result[number, :, i, j] = window.max(axis=(1, 2))
    return result


def _position_shape(x: Shape, regions: Shape, *, size: int, side: int, channels: int, scale: float) -> Shape:
    shape = _pooled_shape(x, regions, size=integer(size, "size"), groups=integer(side, "group size", 1) ** 2)
    expect_shape("a result", shape, (shape[0], channels, *shape[2:]))
    return shape


@in_numpy(_position_shape)
def mx_position_roi_pool(
    x: np.ndarray, regions: np.ndarray, *, size: int, side: int, channels: int, scale: float
) -> np.ndarray:
    """Return the mean in each bin of each region, over the channels that belong to the bin's position."""
    result = np.zeros((len(regions), channels, size, size), x.dtype)
    for number, image, corners in _regions(x, regions):
        edges = _rounded(corners) + np.array([0, 0, 1, 1], np.float32)
        left, top, right, bottom = edges * np.float32(scale)
        rows = _bins(top, max(bottom - top, np.float32(0.1)), size, x.shape[2])
        columns = _bins(left, max(right - left, np.float32(0.1)), size, x.shape[3])
        maps = image.reshape(channels, side, side, *x.shape[2:])
        for (i, row), (j, column) in itertools.product(enumerate(rows), enumerate(columns)):
            if (window := maps[:, i * side // size, j * side // size, row, column]).size:
                result[number, :, i, j] = window.mean(axis=(1, 2))
    return result


def _sample_weights(start: float, length: float, count: int, samples: int, limit: int) -> np.ndarray:
    """Return each pixel's weight in each interpolated sample along an axis, as [bin, sample, pixel]."""
    samples = samples if samples > 0 else max(int(np.ceil(length / count)), 0)
    if samples > MOST_SAMPLES:
        raise ValueError(f"expected at most {MOST_SAMPLES} samples across a bin, got {samples}")
    at = start + (np.arange(count)[:, None] + (np.arange(samples) + 0.5) / samples) * (length / count)
    nearness = np.maximum(1 - np.abs(at.clip(0, limit - 1)[..., None] - np.arange(limit)), 0)
    return nearness * ((at >= -1) & (at <= limit))[..., None]


def _samples(
    x: np.ndarray, regions: np.ndarray, size: Shape, scale: float, samples: int, aligned: bool
) -> Iterator[tuple[int, np.ndarray, np.ndarray, np.ndarray]]:
    """Yield each region's number and image, and the weights of its samples for rows and for columns."""
    for number, image, corners in _regions(x, regions):
        left, top, right, bottom = corners * np.float32(scale) - (0.5 if aligned else 0)
        shortest = 0 if aligned else 1
        rows = _sample_weights(top, max(bottom - top, shortest), size[0], samples, x.shape[2])
        columns = _sample_weights(left, max(right - left, shortest), size[1], samples, x.shape[3])
        yield number, image, rows, columns


def _aligned_shape(x: Shape, regions: Shape, *, groups: int, **attrs: Any) -> Shape:
    shape = _pooled_shape(x, regions, groups=groups, **attrs)
    if groups not in (1, math.prod(shape[2:])):
        raise ValueError(f"expected one group of channels, or one for each of {shape[2:]} bins, got {groups}")
    return shape


def _lower_align(lowering: Lowering, x: View, regions: View, **attrs: Any) -> View | None:
    samples = integer(attrs["samples"], "the number of samples")
    if samples > MOST_SAMPLES or not x.size:
        return None
    largest = "groups" not in attrs  # which `roi_align_max` lacks
    explain = functools.partial(roi_align_max if largest else mx_roi_align, **attrs)
    scale, aligned, groups = attrs["scale"], attrs["aligned"], attrs.get("groups", 1)
    return align_regions(lowering, x, regions, scale, samples, aligned, explain, largest, groups)


@in_numpy(_aligned_shape, lower=_lower_align)
def mx_roi_align(
    x: np.ndarray, regions: np.ndarray, *, size: Ints, scale: float, samples: int, groups: int, aligned: bool
) -> np.ndarray:
    """Return the mean of bilinear samples in each bin. With `groups`, each bin has channels of its own."""
    result = np.zeros(_pooled_shape(x.shape, regions.shape, size=size, groups=groups), x.dtype)
    height, width = result.shape[2:]
    for number, image, down, across in _samples(x, regions, (height, width), scale, samples, aligned):
        rows, columns = ((w.sum(axis=1) / max(w.shape[1], 1)).astype(x.dtype) for w in (down, across))
        seen_rows, seen_columns = rows.any(axis=0), columns.any(axis=0)
        pooled = rows[:, seen_rows] @ image[:, seen_rows][..., seen_columns] @ columns[:, seen_columns].T
        if groups > 1:
            pooled = np.einsum("cijij->cij", pooled.reshape(-1, height, width, height, width))
        result[number] = pooled
    return result


def _taps(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the two pixels that each sample reads along an axis, and their weights, as [bin, tap]."""
    padded = np.pad(weights, [(0, 0), (0, 0), (0, 1)])
    pixels = (weights > 0).argmax(axis=2)[..., None] + np.arange(2)
    shares = np.take_along_axis(padded, pixels, 2)
    return np.minimum(pixels, weights.shape[2] - 1).reshape(len(weights), -1), shares.reshape(
        len(weights), -1
    )


@in_numpy(_pooled_shape, lower=_lower_align)
def roi_align_max(
    x: np.ndarray, regions: np.ndarray, *, size: Ints, scale: float, samples: int, aligned: bool
) -> np.ndarray:
    """Return the largest term, a pixel times its weight, of any bilinear sample in each bin, as ONNX does."""
    result = np.zeros(_pooled_shape(x.shape, regions.shape, size=size), x.dtype)
    for number, image, down, across in _samples(x, regions, result.shape[2:], scale, samples, aligned):
        if down.size and across.size:
            (rows, heights), (columns, widths) = _taps(down), _taps(across)
            # No weight is negative, so the maximum can be taken along one axis at a time.
            tallest = (image[:, rows] * heights[..., None]).max(axis=2)
            result[number] = (tallest[..., columns] * widths).max(axis=3)
    return result


def _sample(image: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Interpolate (channels, height, width) at fractional places, with zeros all round it."""
    padded, result = np.pad(image, [(0, 0), (1, 2), (1, 2)]), 0
    rows, columns = (
        np.nan_to_num(at + 1).clip(0, size + 1)
        for at, size in zip((rows, columns), image.shape[1:], strict=True)
    )
    for i, j in itertools.product((0, 1), repeat=2):
        row, column = np.floor(rows) + i, np.floor(columns) + j
        weight = (1 - np.abs(rows - row)) * (1 - np.abs(columns - column))
        result = result + padded[:, row.astype(np.int64), column.astype(np.int64)] * weight
    return np.asarray(result)


def _sampled(lowering: Lowering, images: View, rows: View, columns: View) -> View:
    """Emit `_sample` for a batch of images. A place that is NaN is outside."""
    shares = [
        (2 * apply("where", apply("isnan", at), -2, at).astype(np.float64) + 1) / size - 1
        for at, size in ((columns, images.shape[3]), (rows, images.shape[2]))
    ]
    images, attrs = converted(images, lowering.types[0].dtype), {"mode": "linear", "padding": "zeros"}
    return apply("grid_sample", images, stack(shares, -1), align_corners=False, **attrs)


def _sampler_shape(x: Shape, grid: Shape) -> Shape:
    _check_images(x)
    expect_shape("a grid", grid, (x[0], 2, UNKNOWN, UNKNOWN))
    return (*x[:2], *grid[2:])


def _lower_sampler(lowering: Lowering, x: View, grid: View) -> View:
    rows, columns = ((grid[:, 1 - axis] + 1) * (x.shape[2 + axis] - 1) / 2 for axis in range(2))
    return _sampled(lowering, x, rows, columns)


@in_numpy(_sampler_shape, lower=_lower_sampler)
def mx_bilinear_sample(x: np.ndarray, grid: np.ndarray) -> np.ndarray:
    """Read images at a grid of (x, y) places, which run from -1 to 1 between the corner pixels."""
    result = np.empty(_sampler_shape(x.shape, grid.shape), x.dtype)
    for goal, image, (across, down) in zip(result, x, grid, strict=True):
        goal[...] = _sample(image, (down + 1) * (x.shape[2] - 1) / 2, (across + 1) * (x.shape[3] - 1) / 2)
    return result


def _taps_shape(x: Shape, offsets: Shape, *, groups: int, **window: Any) -> Shape:
    _check_images(x)
    geometry = Geometry.of(per_axis(window.pop("kernel"), 2, "kernel"), **window)
    taps, places = geometry.kernel[0] * geometry.kernel[1], geometry.output(x[2:])
    if x[1] % integer(groups, "the number of deformable groups", 1) != 0:
        raise ValueError(f"expected channels that divide into {groups} deformable groups, got {x[1]}")
    expect_shape("offsets", offsets, (x[0], groups * taps * 2, *places))
    return (x[0], x[1] * taps, *places)


def _lower_taps(
    lowering: Lowering, x: View, offsets: View, *, groups: int, kernel: Ints, **window: Any
) -> View:
    geometry, (down, across) = Geometry.of(per_axis(kernel, 2, "kernel"), **window), offsets.shape[2:]
    images = x.reshape(x.shape[0] * groups, x.shape[1] // groups, *x.shape[2:])
    moves = offsets.reshape(images.shape[0], *geometry.kernel, 2, down, across)
    starts = geometry.positions(0, down).T[:, None, :, None], geometry.positions(1, across).T[:, None]
    places = []
    for axis, size in enumerate(x.shape[2:]):
        at = moves[:, :, :, axis] + starts[axis].astype(x.dtype)
        at = apply("where", (at >= 0) & (at < size), apply("minimum", at, size - 1), -2)
        places.append(at.reshape(images.shape[0], -1, across))
    return _sampled(lowering, images, *places).reshape(lowering.types[0].shape)


@in_numpy(_taps_shape, lower=_lower_taps)
def mx_deformed_taps(
    x: np.ndarray,
    offsets: np.ndarray,
    *,
    groups: int,
    kernel: Ints,
    stride: Ints,
    padding: Padding,
    dilation: Ints,
) -> np.ndarray:
    """Return what each displaced tap of each window sees, as channels for a 1x1 convolution."""
    geometry = Geometry.of(per_axis(kernel, 2, "kernel"), stride, padding, dilation)
    places = offsets.shape[2:]
    images = x.reshape(len(x) * groups, x.shape[1] // groups, *x.shape[2:])
    moves = offsets.reshape(len(images), *geometry.kernel, 2, *places)
    result = np.empty((*images.shape[:2], *geometry.kernel, *places), x.dtype)
    for goal, image, move in zip(result, images, moves, strict=True):
        rows = geometry.positions(0, places[0]).T[:, None, :, None].astype(x.dtype) + move[:, :, 0]
        columns = geometry.positions(1, places[1]).T[None, :, None, :].astype(x.dtype) + move[:, :, 1]
        inside = (rows >= 0) & (rows < x.shape[2]) & (columns >= 0) & (columns < x.shape[3])
        goal[...] = _sample(image, rows.clip(max=x.shape[2] - 1), columns.clip(max=x.shape[3] - 1)) * inside
    return result.reshape(len(x), -1, *places)
