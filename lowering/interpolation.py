"""Planning the kernels that read images between their pixels."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from treadle.graph.checks import working
from treadle.graph.sizes import larger
from treadle.kernels import Kernel
from treadle.kernels.arguments.interpolation import (
    AXES,
    MODES,
    MOST_SAMPLES,
    PADDINGS,
    GridSample,
    RoiAlign,
    list_words,
)

from .layout import ceil_div, channels_last
from .lowering import Lowering
from .view import View

_TILE = 2**13  # elements of the result


def _images(lowering: Lowering, x: View, taps: int, groups: int = 1) -> dict[str, Any]:
    """Return the fields of `Interpolation`, with new memory for the op's result.

    With `groups`, the channels of an image are dealt in turn to that many images.
    """
    dtype, channels = working(lowering.types[0].dtype), x.shape[1] // groups
    dealt = x.reshaped((x.shape[0], channels, groups, *x.shape[2:]))
    return {
        "x": lowering.dense(dealt, channels_last(dealt.ndim), dtype),
        "y": lowering.empty(lowering.types[0].shape, dtype, channels_last(x.ndim)),
        "channels": channels,
        "image_step": channels * math.prod(x.shape[2:]),
        "list_words": list_words(taps),
    }


def sample_grid(
    lowering: Lowering, x: View, grid: View, mode: str, padding: str, align_corners: bool
) -> View:
    """Emit the interpolation of images (batch, channels, ...) at points (batch, ..., coordinates)."""
    taps = max(2 * MODES.index(mode), 1)
    fields, each = _images(lowering, x, taps), math.prod(grid.shape[1:-1])
    y, points, tile_points = fields["y"], x.shape[0] * each, larger(1, _TILE // (x.shape[1] + 16))
    args = GridSample(
        grid=lowering.dense(grid, dtype=np.float64), sizes=x.shape[:1:-1], mode=MODES.index(mode),
        padding=PADDINGS.index(padding), align_corners=int(bool(align_corners)),
        image_points=each, points=points, tile_points=tile_points, **fields,
    )  # fmt: skip
    lowering.step(
        Kernel("interpolation", "grid_sample", y.dtype.name), args, [y], tiles=ceil_div(points, tile_points),
        cost=points * taps ** (x.ndim - 2) * (8 + 0.1 * x.shape[1]), scratch=8 * AXES * args.list_words,
    )  # fmt: skip
    return y.astype(x.dtype, copy=False)


def align_regions(
    lowering: Lowering, x: View, regions: View, scale: float, samples: int, aligned: bool,
    explain: Callable[[np.ndarray, np.ndarray], object], largest: bool, groups: int,
) -> View:  # fmt: skip
    """Emit each bin's mean or largest term. For a bad region, `explain(x, regions)` raises the error."""
    fields = _images(lowering, x, 2 * (samples if samples > 0 else MOST_SAMPLES), groups)
    y = fields["y"]
    args = RoiAlign(
        regions=lowering.dense(regions, dtype=np.float32), images=x.shape[0], height=x.shape[2],
        width=x.shape[3], down=y.shape[2], across=y.shape[3], scale=scale, samples=samples,
        aligned=int(bool(aligned)), groups=groups, **fields,
    )  # fmt: skip
    lowering.step(
        Kernel("interpolation", "roi_align", y.dtype.name, largest), args, [y], tiles=y.shape[0],
        cost=2.0 * y.size, scratch=8 * AXES * args.list_words, explain=explain, about=[x, regions],
    )  # fmt: skip
    return y.astype(lowering.types[0].dtype, copy=False)
