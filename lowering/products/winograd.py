"""Planning 3x3 convolution by Winograd's minimal filtering, which needs up to four times fewer products."""

import dataclasses
import functools
from typing import Any

import numpy as np

from treadle.graph import get
from treadle.kernels import Kernel, target

from ..layout import ceil_div
from ..shortcuts import fail
from .geometry import Geometry, pixel_step
from .matmul import Epilogue, choose_tile, padded_columns
from .tiling import CACHED_BYTES, Costs, cut, weight_time

# Interpolation points by the side of the output square. These round less than the usual 0, 1, -1, 2, -2.
_POINTS = {2: (0, 1, -1), 4: (0, 0.625, -0.625, 1.5, -1.5)}
_KEY = "winograd"  # one for all layers, since an infinity that one meets goes on to the next
_FLOPS_PER_BYTE = 6  # what a core computes while a byte of weights arrives from memory
_TRANSFORM = 12  # one position's transform costs as much as this many more channels on the other side

# The product that transforms filters. Not by BLAS, whose rounding depends on how many threads it has.
_FILTERS = dataclasses.replace(get("matmul"), reference=functools.partial(np.einsum, "pk,bkn->bpn"))


@functools.cache
def _matrices(square: int) -> tuple[Any, np.ndarray, Any]:
    """Return the Toom-Cook matrices that transform an input line, a filter, and products back to output."""
    points = np.array(_POINTS[square], float)

    def evaluation(terms: int) -> np.ndarray:
        return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])

    interpolation = np.linalg.inv(evaluation(square + 2)).T
    leading = np.array([row[np.abs(row) > 1e-9][-1] for row in interpolation])[:, None]
    to_patch, to_output = (interpolation / leading).round(12), evaluation(square).T
    return (
        tuple(map(tuple, to_patch.tolist())),
        evaluation(3) * leading,
        tuple(map(tuple, to_output.tolist())),
    )


def _kernel(square: int) -> Kernel:
    to_patch, _, to_output = _matrices(square)
    return Kernel("winograd", "convolve", to_patch, to_output)


def _patches(y: Any, square: int) -> int:
    return y.shape[0] * ceil_div(y.shape[2], square) * ceil_div(y.shape[3], square)


def best_square(lowering: Any, weight: Any, y: Any, geometry: Geometry) -> int | None:
    """Return the side of the output square that should be fastest, or None for the direct product."""
    outer, inner = weight.shape[:2]
    lanes = target().lanes(y.dtype)
    plain = geometry.kernel == (3, 3) and set(geometry.stride + geometry.dilation) == {1}
    if (
        not plain
        or y.dtype != np.float32
        or inner % lanes
        or outer % lanes
        or _KEY in lowering.shortcuts.failed
    ):
        return None
    lowering.spare_kernels += [Kernel("matmul", "multiply"), *map(_kernel, _POINTS)]
    passes = 1 if weight.derivation else 4  # over the weights, which are otherwise transformed in every run

    def time(positions: int, rows: int, transforms: int) -> float:
        compute = 2 * positions * rows * (inner * outer + transforms * (inner + outer))
        memory = _FLOPS_PER_BYTE * passes * 4 * positions * inner * outer
        return max(compute, memory) + min(compute, memory) / 2

    times: dict[Any, float] = {None: 0.9 * time(9, y.size // outer, 0)}
    times |= {side: time((side + 2) ** 2, _patches(y, side), _TRANSFORM) for side in _POINTS}
    return min(times, key=times.__getitem__)


def convolve(
    lowering: Any, x: Any, weight: Any, bias: Any, y: Any, geometry: Geometry, epilogue: Epilogue, square: int
) -> None:
    """Emit the convolution. The pixels of `x`, `y` and the residual are rows of channels."""
    (outer, inner), positions = weight.shape[:2], (square + 2) ** 2
    to_filter = _matrices(square)[1]
    tile = choose_tile(y.dtype, outer, stable=True)
    filters = padded_columns(weight.transpose(2, 3, 1, 0), tile.width).reshape(9, inner, -1, tile.width)
    filters = filters.transpose(2, 0, 1, 3).reshape(-1, 9, inner * tile.width)
    transform = np.kron(to_filter, to_filter).astype(np.float32)
    weights = lowering.prepared(lowering.apply(_FILTERS, [transform, filters], {}))

    patches, panel_bytes = _patches(y, square), 4 * positions * inner * tile.width
    vectors = tile.height * positions / target().lanes(y.dtype)  # in a strip, for each channel
    costs = Costs(
        block=vectors * tile.width * (inner + _TRANSFORM) / 6,
        strip=vectors * inner * _TRANSFORM / 6,
        panel=weight_time(panel_bytes, 4 * weights.size),
    )
    most = max(5, min(8, CACHED_BYTES // (4 * positions * (inner + tile.width) * tile.height)))
    strips, task_panels, downs, acrosses, cost = cut(
        1, ceil_div(patches, tile.height), weights.shape[0], most, costs
    )
    task_patches = strips * tile.height
    steps = (1, downs) if weights.size > x.size else (acrosses, 1)
    # One cache line more between positions keeps them from all falling into one set of the cache.
    x_step, y_step = (4 * task_patches * channels + 64 for channels in (inner, tile.width))

    zeros, residual = (
        lowering.constant(np.zeros(max(inner, outer, tile.width), np.float32)),
        epilogue.residual,
    )
    args = [x, weights, zeros if bias is None else bias, 0 if residual is None else residual, y, zeros]
    args += [float(epilogue.low), float(epilogue.high), epilogue.activation or 0, tile.kernel, tile.width]
    args += [*x.shape[2:], inner, *y.shape[2:], outer, *(before for before, _ in geometry.padding)]
    args += [patches, task_patches, task_panels, downs, acrosses, *steps, x_step, y_step]
    args += [0 if image is None else pixel_step(image) for image in (x, y, residual)]
    args.append(int(lowering.shortcuts.during_run))
    lowering.step(
        _kernel(square),
        args,
        [y],
        tiles=downs * acrosses,
        cost=cost,
        explain=functools.partial(fail, _KEY),
        scratch=1088 + 8 * task_patches + positions * (x_step + y_step) + 4 * tile.width,
        in_place=[(y, residual)] if residual is not None and residual.buffer is not x.buffer else [],
    )
