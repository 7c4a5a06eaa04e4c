"""Reading images between their pixels, at the points of a grid or in the bins of regions.

A result is a weighted sum of pixels. A kernel lists the taps along each axis in its scratch memory, and sums
over their combinations. Every tap is clamped into the image, whatever the coordinates are.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..arguments.interpolation import AXES, MODES, MOST_SAMPLES, PADDINGS, GridSample, RoiAlign
from ..dsl.math import maximum
from ..dsl.memory import Memory
from ..dsl.record import Record
from ..dsl.simd import Vec, fma
from ..dsl.trace import helper, pointer_to, traced, words
from ..jit.target import Target

_NEAREST, _LINEAR, _CUBIC = range(len(MODES))
_ZEROS, _BORDER, _REFLECTION = range(len(PADDINGS))
_VECTORS = 4  # of channels, summed side by side

_doubles, _singles = pointer_to("float64"), pointer_to("float32")


@helper
def _add_tap(taps: int, offset: int, weight: float) -> None:
    """Add to the list at `taps`. A pixel with no weight is left out, so that a NaN there has no effect."""
    count = words(taps)[0]
    if weight != 0:
        words(taps)[1 + 2 * count], _doubles(taps)[2 + 2 * count] = offset, weight
        words(taps)[0] = count + 1


@helper
def _clear(scratch: int, list_words: int, used: int) -> None:
    """Empty the first lists, and give each of the others one tap that changes nothing."""
    for axis in range(AXES):
        taps = scratch + 8 * list_words * axis
        words(taps)[0] = 0
        _add_tap(taps, 0, 0.0 if axis < used else 1.0)


def _blender(unit: Target, dtype: np.dtype, largest: bool = False) -> Callable[..., None]:
    """Return the function that sums the listed taps of an image into one result, or takes the largest."""
    lanes = unit.lanes(dtype)
    starts, block = range(0, _VECTORS * lanes, lanes), _VECTORS * lanes

    @traced
    def filled(value: Vec) -> list[Vec]:
        return [value.astype(dtype).splat(lanes)] * _VECTORS

    @traced
    def add(sums: Sequence[Vec], args: Record, at: Vec, left: Vec, weight: Vec) -> list[Vec]:
        x, factor = Memory(args.x, dtype), weight.astype(dtype).splat(lanes)
        pairs = zip([x.load(at + i, lanes, left - i) for i in starts], sums, strict=True)
        return [maximum(a * factor, total) if largest else fma(a, factor, total) for a, total in pairs]

    @traced
    def store(sums: Sequence[Vec], args: Record, at: Vec, left: Vec) -> None:
        for i, total in zip(starts, sums, strict=True):
            Memory(args.y, dtype).store(at + i, total, left - i)

    @helper
    def blend(args: GridSample | RoiAlign, scratch: int, image: int, result: int, start: float) -> None:
        a, b, c = scratch, scratch + 8 * args.list_words, scratch + 16 * args.list_words
        for channel in range(0, args.channels, block):
            sums, left = filled(start), args.channels - channel
            for k in range(1, 2 * words(c)[0], 2):
                for j in range(1, 2 * words(b)[0], 2):
                    line = image * args.image_step + words(c)[k] + words(b)[j] + channel
                    share = _doubles(c)[k + 1] * _doubles(b)[j + 1]
                    for i in range(1, 2 * words(a)[0], 2):
                        sums = add(sums, args, line + words(a)[i], left, share * _doubles(a)[i + 1])
            store(sums, args, result * args.channels + channel, left)

    return blend


@helper
def _clamped(at: float, size: int) -> float:
    """Return the nearest position inside an axis, or 0 for NaN."""
    return min(at, size - 1.0) if at > 0 else 0.0


@helper
def _folded(at: float, size: int, args: GridSample) -> float:
    low, span = (0.0, size - 1.0) if args.align_corners else (-0.5, size * 1.0)
    if args.padding == _REFLECTION and span:
        at = low + span - abs(at - low - np.floor((at - low) / (2 * span)) * 2 * span - span)
    return _clamped(at, size)


@helper
def _weight(mode: int, distance: float) -> float:
    """Return 1, a triangle, or Keys' cubic with the coefficient -0.75."""
    if mode == _NEAREST:
        return 1.0
    if mode == _LINEAR:
        return 1 - distance
    if distance <= 1:
        return (1.25 * distance - 2.25) * distance * distance + 1
    return -0.75 * (distance - 1) * (distance - 2) * (distance - 2) if distance < 2 else 0.0


def grid_sample(unit: Target, dtype: str) -> Callable[..., int]:
    """Return the kernel that interpolates at points whose coordinates run from -1 to 1."""
    blend = _blender(unit, np.dtype(dtype))

    def kernel(args: GridSample, tile: int, scratch: int) -> int:
        rank, mode = len(args.sizes), args.mode
        for point in range(tile * args.tile_points, min((tile + 1) * args.tile_points, args.points)):
            _clear(scratch, args.list_words, rank)
            step = args.channels
            for axis in range(rank):
                size, share = args.sizes[axis], _doubles(args.grid)[point * rank + axis] + 1
                at = share / 2 * (size - 1) if args.align_corners else (share * size - 1) / 2
                if args.padding != _ZEROS and mode != _CUBIC:
                    at = _folded(at, size, args)
                first = np.rint(at) if mode == _NEAREST else np.floor(at) + (1 - mode)
                for tap in range(max(2 * mode, 1)):
                    pixel = first + tap
                    if args.padding != _ZEROS or not (pixel < 0 or pixel >= size):
                        offset = np.int64(_folded(pixel, size, args)) * step
                        _add_tap(scratch + 8 * args.list_words * axis, offset, _weight(mode, abs(pixel - at)))
                step *= size
            blend(args, scratch, point // args.image_points, point, 0.0)
        return 0

    return kernel


@helper
def _list_bin(
    taps: int, start: float, extent: float, number: int, samples: int, size: int, step: int, parts: int
) -> None:
    """List the taps of linear samples across one bin of `extent` pixels, each divided by `parts`."""
    words(taps)[0] = 0
    for sample in range(samples):
        at = start + (number + (sample + 0.5) / samples) * extent
        if -1 <= at <= size:
            at = _clamped(at, size)
            pixel: Any = np.int64(at)
            _add_tap(taps, pixel * step, (1 - (at - pixel)) / parts)
            _add_tap(taps, min(pixel + 1, size - 1) * step, (at - pixel) / parts)


@helper
def _bins(args: RoiAlign, low: float, high: float, count: int) -> tuple[float, float, int]:
    """Return where the bins of one axis start, their extent, and their samples, or -1 for too many."""
    scale, shift = np.float32(args.scale), np.float32(0.5 if args.aligned else 0)
    start, end = low * scale - shift, high * scale - shift
    extent = max(end - start, np.float32(0 if args.aligned else 1)) / np.float32(count)
    needed: Any = np.int64(np.ceil(extent)) if extent <= MOST_SAMPLES else -1
    return np.float64(start), np.float64(extent), args.samples if args.samples > 0 else needed


def roi_align(unit: Target, dtype: str, largest: bool = False) -> Callable[..., int]:
    """Return the kernel for the bins of one region. It returns 1 if that is no place in an image."""
    blend = _blender(unit, np.dtype(dtype), largest)

    def kernel(args: RoiAlign, tile: int, scratch: int) -> int:
        region = _singles(args.regions + 20 * tile)
        left, bin_width, across = _bins(args, region[1], region[3], args.across)
        top, bin_height, down = _bins(args, region[2], region[4], args.down)
        is_padding = region[0] <= -1
        is_valid = region[0] < args.images and (is_padding or min(across, down) >= 0)
        for corner in range(1, 5):
            is_valid = is_valid and abs(region[corner]) < 2**31
        if not is_valid:
            return 1
        image, down, across = (0, 0, 0) if is_padding else (np.int64(region[0]), down, across)
        _clear(scratch, args.list_words, 2)
        for i in range(args.down):
            lines, line_step = scratch + 8 * args.list_words, args.width * args.channels
            _list_bin(lines, top, bin_height, i, down, args.height, line_step, 1 if largest else down)
            for j in range(args.across):
                _list_bin(
                    scratch, left, bin_width, j, across, args.width, args.channels, 1 if largest else across
                )
                # A tap that is left out is a term of 0, which may be the largest.
                is_whole = words(lines)[0] * words(scratch)[0] == 4 * down * across > 0
                start = -np.inf if largest and is_whole else 0.0
                place = i * args.across + j
                source = image * args.groups + place % args.groups
                blend(args, scratch, source, tile * args.down * args.across + place, start)
        return 0

    return kernel
