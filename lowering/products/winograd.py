"""Planning convolution by Winograd's minimal filtering, which needs up to four times fewer products."""

import dataclasses
import functools
import itertools

import numpy as np

from treadle.graph import Op, Shape, get
from treadle.graph.sizes import computed, if_less, larger, pin, smaller
from treadle.graph.sizes.values import savable
from treadle.kernels import Kernel, target
from treadle.kernels.arguments.declaration import At
from treadle.kernels.arguments.products import (
    Image,
    Winograd,
    WinogradFilters,
    WinogradGradient,
    WinogradLines,
)

from ..buffers import Unwritten
from ..layout import ceil_div
from ..lowering import Lowering
from ..shortcuts import Scaled, fail, then_unscaled
from ..steps import EitherKernel
from ..view import View
from .geometry import Geometry, pixel_step
from .matmul import Epilogue, Tile, choose_tile, is_stable, padded_columns
from .tiling import CACHED_BYTES, Costs, cut, is_streamed, weight_time

_Matrix = tuple[tuple[float, ...], ...]  # plain data, as a kernel's options must be

# Interpolation points by the length of a patch, apart from infinity, which comes last. Those for 6 round
# less than the usual 0, 1, -1, 2, -2.
_POINTS = {
    4: (0, 0.625, -0.625),
    6: (0, 0.625, -0.625, 1.5, -1.5),
    7: (0, 1, -1, 0.5, -0.5, 2),
    8: (0, 1, -1, 0.5, -0.5, 2, -2),
}
_SMALL, _LARGE = _SQUARES = 2, 4  # the sides of the output that one patch of an image gives
# Of a large patch's points, those that a small one has too, and the rest. Transformed filters begin with the
# positions that both have, so those for large squares serve small ones as well.
_SHARED, _OTHERS = [0, 1, 2, 5], [3, 4]
_OUTPUTS = 4  # that one patch of a line gives. A long filter is cut into pieces of as many taps
_SHORTEST = 32  # pixels of a line that repay reading the larger weights
_GROUP_COLUMNS = 64
_KEY = "winograd"  # one for all layers, since an infinity that one meets goes on to the next
_FLOPS_PER_BYTE = 6  # what a core computes while a byte of weights arrives from memory
_TRANSFORM = 12  # one position's transform costs as much as this many more channels on the other side
_BLOCK = 64  # channels on each side whose gradient one task finds
_CHUNK = 64  # patches that such a task transforms at a time
_GRADIENT_TASKS = 8  # that are aimed at. It must not follow the cores, since the cut changes the rounding
_PART = 128  # patches that repay a share of the gradient, which is transformed back and added to the others
_FEWEST_PIXELS = 64  # that repay transforming a gradient back into filters


@functools.cache
def _matrices(square: int, taps: int = 3) -> tuple[_Matrix, np.ndarray, _Matrix]:
    """Return the Toom-Cook matrices that transform an input line, a filter, and products back to output."""
    points = np.array(_POINTS[square + taps - 1], float)

    def evaluation(terms: int) -> np.ndarray:
        return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])

    interpolation = np.linalg.inv(evaluation(square + taps - 1)).T
    leading = np.array([row[np.abs(row) > 1e-9][-1] for row in interpolation])[:, None]
    to_patch, to_output = (interpolation / leading).round(12), evaluation(square).T
    to_filter = evaluation(taps) * leading
    if square == _SMALL:
        shared = _matrices(_LARGE)[1][_SHARED]
        to_filter, to_output = shared, (to_output * to_filter.sum(1) / shared.sum(1)).round(12)
    return _plain(to_patch), to_filter, _plain(to_output)


def _plain(matrix: np.ndarray) -> _Matrix:
    return tuple(map(tuple, matrix.tolist()))


@functools.cache
def _places(square: int) -> tuple[int, ...]:
    """Return where each position of a patch, counted row by row, lies among the transformed filters."""
    groups = (_SHARED, _OTHERS) if square == _LARGE else (range(square + 2),)
    blocks = itertools.product(groups, groups)
    order = [i * (square + 2) + j for rows, columns in blocks for i in rows for j in columns]
    return tuple(np.argsort(order).tolist())


def _filter_kernel(square: int, is_scaled: bool = False) -> Kernel:
    to_filter = _plain(_matrices(square)[1])
    return Kernel("products.winograd", "transform_filters", to_filter, _places(square), is_scaled)


def _kernel(square: int) -> Kernel:
    to_patch, _, to_output = _matrices(square)
    return Kernel("products.winograd", "convolve", to_patch, to_output, _places(square))


def _patches(y: View, square: int) -> int:
    return y.shape[0] * ceil_div(y.shape[2], square) * ceil_div(y.shape[3], square)


def _image(view: View) -> Image:
    height = view.shape[2] if view.ndim == 4 else 1
    return Image(channels=view.shape[1], height=height, width=view.shape[-1], pixel_step=pixel_step(view))


def _is_possible(lowering: Lowering, weight: View, geometry: Geometry) -> bool:
    (outer, inner), lanes = weight.shape[:2], target().lanes(weight.dtype)
    whole_vectors = weight.dtype == np.float32 and inner % lanes == outer % lanes == 0
    return whole_vectors and set(geometry.stride) == {1} and _KEY not in lowering.shortcuts.failed


def best_square(lowering: Lowering, weight: View, y: View, geometry: Geometry) -> int | None:
    """Return the side of the output square that should be fastest, or None for the direct product.

    Where the filters are transformed ahead of the run, the side may stay symbolic.
    """
    outer, inner = weight.shape[:2]
    if (
        geometry.kernel != (3, 3)
        or set(geometry.dilation) != {1}
        or not _is_possible(lowering, weight, geometry)
    ):
        return None
    lowering.spare_kernels += [Kernel("products.matmul", "multiply"), *map(_kernel, _SQUARES)]
    lowering.spare_kernels += [] if is_stable(weight) else map(_filter_kernel, _SQUARES)
    passes = 1 if weight.derivation else 4  # over the weights, which are otherwise transformed in every run
    sizes = y.shape[0], *y.shape[2:]
    square = computed(_fastest_square, inner, outer, passes, *sizes, low=0, high=_LARGE)
    # The choice changes the rounding, so it is a guard or it is made on the tape. The times leave no guard.
    if square < _SMALL:
        return None
    return square if is_stable(weight) else pin(square)


@savable
def _fastest_square(inner: int, outer: int, passes: int, batch: int, height: int, width: int) -> int:
    """Return the side for `best_square`, or 0.

    The squares that overhang an image are counted by their average. So the times are smooth in its size, and
    the choice changes only twice as it grows.
    """

    def time(positions: int, rows: float, transforms: int) -> float:
        compute = 2 * positions * rows * (inner * outer + transforms * (inner + outer))
        memory = _FLOPS_PER_BYTE * passes * 4 * positions * inner * outer
        return max(compute, memory) + min(compute, memory) / 2

    times = {0: 0.9 * time(9, batch * height * width, 0)}
    for side in _SQUARES:
        down, across = (max(1, (size + (side - 1) / 2) / side) for size in (height, width))
        times[side] = time((side + 2) ** 2, batch * down * across, _TRANSFORM)
    return min(times, key=times.__getitem__)


def _filtering(
    x: View | At, y: View | At, shape: Shape, strides: Shape, width: int, streams: int = 0, blocks: int = 1
) -> WinogradFilters:
    """Return the arguments that transform filters of this layout. Scratch needs a step for each position."""
    steps = dict(zip(("outer_step", "inner_step", "down_step", "across_step"), strides, strict=True))
    sizes = {
        "outer": shape[0],
        "inner": shape[1],
        "width": width,
        "tile_inner": _BLOCK,
        "tile_blocks": blocks,
    }
    step = 4 * _BLOCK * width + 64
    return WinogradFilters(x=x, y=y, factors=None, position_step=step, streams=streams, **sizes, **steps)


@savable
def _filter_panels(scaled: Scaled, kernel: Kernel, positions: int, width: int) -> Unwritten:
    """Return `_transformed` of an array. The kernel scales it on the way."""
    (outer, inner), factors = scaled.weight.shape[:2], scaled.factors()

    def write(panels: np.ndarray, first: int) -> None:
        start, end = first * width, (first + len(panels)) * width
        some = np.require(scaled.weight[start:end], np.float32, "A")
        strides = tuple(step // some.itemsize for step in some.strides)
        x, y, blocks = At(some.ctypes.data), At(panels.ctypes.data), len(panels) * ceil_div(inner, _BLOCK)
        args = _filtering(x, y, some.shape, strides, width, blocks=blocks)
        if kernel.run(args.replace(factors=At(factors[start:].ctypes.data)), positions * args.position_step):
            scaled.rows(start, end)  # which raises if the factors may not be folded

    return Unwritten((ceil_div(outer, width), positions, inner * width), scaled.dtype, write)


def _transformed(lowering: Lowering, weight: View, tile: Tile, square: int) -> View:
    """Return the filters as `[panel, position, inner * width]`."""
    outer, inner = weight.shape[:2]
    shape = ceil_div(outer, tile.width), (square + 2) ** 2, inner * tile.width
    if weight.derivation and is_stable(weight):
        lowering.spare_kernels.append(kernel := _filter_kernel(square, is_scaled=True))
        derivation = then_unscaled(weight.derivation, _filter_panels, kernel, shape[1], tile.width)
        return lowering.derived(derivation, shape, weight.dtype)
    result = lowering.empty(shape, weight.dtype)
    args = _filtering(weight, result, weight.shape, weight.strides, tile.width, is_streamed(4 * result.size))
    tiles, scratch = shape[0] * ceil_div(inner, _BLOCK), shape[1] * args.position_step
    lowering.step(
        _filter_kernel(square), args, [result], tiles=tiles, cost=0.3 * result.size, scratch=scratch
    )
    return result


def convolve(
    lowering: Lowering, x: View, weight: View, y: View, geometry: Geometry, epilogue: Epilogue, square: int
) -> None:
    """Emit the convolution. The pixels of `x`, `y` and the residual are rows of channels."""
    (outer, inner), positions = weight.shape[:2], (square + 2) * (square + 2)
    tile = choose_tile(y.dtype, outer, stable=True)
    is_fixed = type(square) is int
    weights = _transformed(lowering, weight, tile, square if is_fixed else _LARGE)
    kernel = _kernel(square) if is_fixed else EitherKernel(square - _LARGE, *map(_kernel, _SQUARES))

    patches, panel_bytes = _patches(y, square), 4 * positions * inner * tile.width
    weight_bytes = weights.shape[0] * panel_bytes
    vectors = tile.height * positions / target().lanes(y.dtype)  # in a strip, for each channel
    costs = Costs(
        block=vectors * tile.width * (inner + _TRANSFORM) / 6,
        strip=vectors * inner * _TRANSFORM / 6,
        panel=weight_time(panel_bytes, weight_bytes),
    )
    most = larger(5, smaller(8, CACHED_BYTES // (4 * positions * (inner + tile.width) * tile.height)))
    tasks = cut(1, ceil_div(patches, tile.height), weights.shape[0], most, costs)
    orders = (1, tasks.acrosses), (tasks.downs, 1)  # tasks in a row share the larger operand
    grid = tasks.grid(tile.height, *[if_less(4 * x.size, weight_bytes, *steps) for steps in orders])
    # One cache line more between positions keeps them from all falling into one set of the cache.
    x_step, y_step = (4 * grid.rows * channels + 64 for channels in (inner, tile.width))

    zeros = lowering.zeros(max(inner, outer, tile.width), y.dtype)
    residual = epilogue.residual
    args = Winograd(
        x=x,
        weights=weights,
        y=y,
        zeros=zeros,
        input=_image(x),
        output=_image(y),
        residual_step=0 if residual is None else pixel_step(residual),
        pad_top=geometry.padding[0][0],
        pad_left=geometry.padding[1][0],
        patches=patches,
        grid=grid,
        strips=tile.kernel,
        width=tile.width,
        panel_step=4 * weights.strides[0],
        inputs_step=x_step,
        products_step=y_step,
        is_checked=lowering.shortcuts.during_run,
        **epilogue.fields(default_bias=zeros),
    )
    lowering.step(
        kernel,
        args,
        [y],
        tiles=tasks.downs * tasks.acrosses,
        cost=tasks.cost,
        explain=functools.partial(fail, _KEY),
        scratch=576 + (16 * square * square + 8) * grid.rows + positions * (x_step + y_step) + 4 * outer,
        in_place=[(y, residual)] if residual is not None and residual.buffer is not x.buffer else [],
    )


def suits_gradient(lowering: Lowering, x: View, g: View, geometry: Geometry) -> bool:
    """Return whether `filter_gradient` should be faster than the direct product, for one group."""
    is_plain = geometry.kernel == (3, 3) and set(geometry.stride + geometry.dilation) == {1}
    if not is_plain or g.dtype != np.float32:
        return False
    if any(view.shape[1] % target().lanes(g.dtype) or view.shape[1] < _TRANSFORM for view in (x, g)):
        return False
    lowering.spare_kernels += [Kernel("products.matmul", "multiply"), _gradient_kernel()]
    return all(size > 2 for size in g.shape[2:]) and g.size // g.shape[1] >= _FEWEST_PIXELS


def _gradient_kernel() -> Kernel:
    to_patch, to_filter, to_output = _matrices(_LARGE)
    return Kernel(
        "products.winograd", "filter_gradient", to_patch, _plain(np.transpose(to_output)), _plain(to_filter.T)
    )


def filter_gradient(lowering: Lowering, x: View, g: View, geometry: Geometry) -> View:
    """Emit the gradient of 3x3 filters. The pixels of `x` and `g` are rows of channels."""
    (inner, outer), square, lanes = pin((x.shape[1], g.shape[1])), _LARGE, target().lanes(g.dtype)
    tile, positions, patches = (
        choose_tile(g.dtype, outer, stable=False),
        (square + 2) ** 2,
        _patches(g, square),
    )
    downs, acrosses = ceil_div(inner, _BLOCK), ceil_div(outer, _BLOCK)
    rows = ceil_div(inner, downs * lanes) * lanes
    columns = ceil_div(outer, acrosses * tile.width) * tile.width
    paired = if_less(_PART, patches, 2 * ceil_div(patches, 2 * _PART), 1)  # an odd one would leave cores idle
    parts = smaller(ceil_div(_GRADIENT_TASKS, downs * acrosses), paired)
    # An odd number of rows keeps the positions from all falling into one set of the cache.
    step = 4 * rows * (ceil_div(_CHUNK * (rows + columns), rows) + columns | 1)
    shares = lowering.empty((parts, inner * 9, outer), g.dtype)
    args = WinogradGradient(
        x=x, g=g, y=shares, zeros=lowering.zeros(max(rows, columns), g.dtype), input=_image(x),
        output=_image(g), pad_top=geometry.padding[0][0], pad_left=geometry.padding[1][0], patches=patches,
        parts=parts, chunk=_CHUNK, inner_block=rows, outer_block=columns, position_step=step,
        strips=tile.kernel, height=tile.height, width=tile.width,
    )  # fmt: skip
    lowering.step(
        _gradient_kernel(),
        args,
        [shares],
        tiles=parts * ceil_div(inner, rows) * ceil_div(outer, columns),
        cost=patches * positions * (inner + _TRANSFORM) * outer / (6 * lanes),
        scratch=2048 + positions * step,
    )
    total = shares[0] if parts == 1 else shares.sum(0)
    return lowering.dense(total.T).reshaped((outer, inner, 3, 3))


@functools.cache
def _filter_product() -> Op:
    """Return the op that transforms lines' filters, in a run or, without BLAS, ahead of it."""
    return dataclasses.replace(get("matmul"), reference=functools.partial(np.einsum, "pk,bkn->bpn"))


def _piece_taps(taps: int) -> int:
    return taps if taps + _OUTPUTS - 1 in _POINTS else _OUTPUTS


def _line_kernel(taps: int) -> Kernel:
    to_patch, _, to_output = _matrices(_OUTPUTS, _piece_taps(taps))
    return Kernel("products.winograd", "convolve_lines", to_patch, to_output)


def suits_lines(lowering: Lowering, weight: View, y: View, geometry: Geometry) -> bool:
    """Return whether this is a convolution along one axis that `convolve_lines` should do faster."""
    if weight.ndim != 3 or weight.shape[2] < 3 or min(weight.shape[:2]) < 2 * _TRANSFORM:
        return False
    if not _is_possible(lowering, weight, geometry):
        return False
    lowering.spare_kernels += [Kernel("products.matmul", "multiply"), _line_kernel(pin(weight.shape[2]))]
    # Nearly the same limit for every layer, so that a network has few regimes
    return y.shape[2] >= max(_SHORTEST, 4 * _OUTPUTS * geometry.dilation[0]) * (1 if weight.derivation else 4)


def convolve_lines(
    lowering: Lowering, x: View, weight: View, y: View, geometry: Geometry, epilogue: Epilogue
) -> None:
    """As `convolve`, along one axis."""
    (outer, inner, taps), (gap,) = pin(weight.shape), geometry.dilation
    pieces, tile = ceil_div(taps, piece := _piece_taps(taps)), choose_tile(y.dtype, outer, stable=True)
    filters = padded_columns(padded_columns(weight, piece).transpose(2, 1, 0), tile.width)
    filters = filters.reshape(pieces, piece, inner, -1, tile.width).transpose(3, 1, 0, 2, 4)
    transform = _matrices(_OUTPUTS, piece)[1].astype(np.float32)
    operands = [transform, filters.reshape(-1, piece, pieces * inner * tile.width)]
    weights, positions = lowering.prepared(lowering.apply(_filter_product(), operands, {})), len(transform)

    patches, depth = ceil_div(y.shape[2], _OUTPUTS * gap) * gap, pieces * inner
    vectors = tile.height * positions / target().lanes(y.dtype)  # in a strip, for each channel
    costs = Costs(
        block=vectors * tile.width * (depth + _TRANSFORM) / 6,
        strip=vectors * inner * _TRANSFORM / 6,
        panel=weight_time(4 * positions * depth * tile.width, 4 * weights.size),
    )
    group = min(ceil_div(_GROUP_COLUMNS, tile.width), weights.shape[0])
    most = max(6, min(16, CACHED_BYTES // 2 // (4 * positions * (inner + group * tile.width) * tile.height)))
    tasks = cut(y.shape[0], ceil_div(patches, tile.height), weights.shape[0], most, costs)
    orders = (1, tasks.acrosses), (tasks.downs, 1)
    grid = tasks.grid(tile.height, *[if_less(x.size, weights.size, *steps) for steps in orders])
    x_step, y_step = (
        4 * (grid.rows + (pieces - 1) * gap) * inner + 64,
        4 * grid.rows * group * tile.width + 64,
    )

    zeros, residual = lowering.zeros(max(inner, outer, tile.width), y.dtype), epilogue.residual
    args = WinogradLines(
        x=x, weights=weights, y=y, zeros=zeros, input=_image(x), output=_image(y),
        residual_step=0 if residual is None else pixel_step(residual), padding=geometry.padding[0][0],
        dilation=gap, pieces=pieces, patches=patches, grid=grid, strips=tile.kernel, width=tile.width,
        group=group, inputs_step=x_step, products_step=y_step, is_checked=lowering.shortcuts.during_run,
        **epilogue.fields(default_bias=zeros),
    )  # fmt: skip
    lowering.step(
        _line_kernel(taps),
        args,
        [y],
        tiles=y.shape[0] * tasks.downs * tasks.acrosses,
        cost=tasks.cost,
        explain=functools.partial(fail, _KEY),
        scratch=192 + 8 * pieces * grid.rows + positions * (x_step + y_step) + 4 * group * tile.width,
        in_place=[(y, residual)] if residual is not None and residual.buffer is not x.buffer else [],
    )
