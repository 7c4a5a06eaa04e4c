"""Planning for the matmul kernel: the register tile, the packing of weights, and the arguments."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from treadle.graph import apply
from treadle.kernels import Kernel, target
from treadle.kernels.arguments.products import Bounds, Dots, Multiply, Window

from ..layout import ceil_div
from ..lowering import Lowering
from ..view import View
from .tiling import CACHED_BYTES, STREAMED_BYTES, Costs, cut, weight_time

_CHUNK_BYTES = 2**15  # weights that stay in the first-level cache while the strips of a task pass


class Epilogue(NamedTuple):
    """What follows a product: `activation(clip(product + bias + residual, low, high))`."""

    bias: View | None = None
    residual: View | None = None
    low: float = -math.inf
    high: float = math.inf
    activation: Kernel | None = None  # a `rows` kernel of one operand

    def arranged(self, bias: Callable[[View], View], residual: Callable[[View], View]) -> "Epilogue":
        """Return the epilogue with each of its two operands, if it is there, passed through a function."""
        return self._replace(
            bias=None if self.bias is None else bias(self.bias),
            residual=None if self.residual is None else residual(self.residual),
        )

    def fields(self, default_bias: View | None = None) -> dict[str, Any]:
        """Return the epilogue's share of a kernel's `Fused` arguments."""
        bias, bounds = default_bias if self.bias is None else self.bias, Bounds(low=self.low, high=self.high)
        return {"bias": bias, "residual": self.residual, "bounds": bounds, "activation": self.activation}


def plain_rows(lowering: Lowering, count: int, step: int) -> Window:
    """Return the window of a matrix whose rows are `step` bytes apart."""
    return Window(
        lines=lowering.constant([0], np.int64),
        line_taps=1,
        across=count,
        column_taps=1,
        stride=1,
        dilation=1,
        padding=0,
        size=count,
        pixel_step=step,
    )


class Tile(NamedTuple):
    """A register tile: its kernel, and its rows and columns."""

    kernel: Kernel
    height: int
    width: int


class Panels(NamedTuple):
    """A right operand as strips of columns, each as wide as the register tile. Steps are in bytes."""

    view: View
    tile: Tile
    row_step: int
    panel_step: int


def _tiles(dtype: np.dtype, stable: bool) -> dict[Tile, float]:
    """Return the tiles that fit the registers, each with its rough share of the peak.

    A `stable` operand is a weight, whose shape never changes, so it may have any tile. Other operands get
    one of two, both loaded at bind, so that a new shape compiles nothing.
    """
    unit = target()
    shapes = (
        [(4, 6, 1.0), (2, 8, 0.9), (3, 8, 0.97), (5, 5, 0.95), (1, 8, 0.6)]
        if unit.registers >= 32
        else [(2, 6, 1.0), (1, 8, 0.7), (3, 4, 0.97), (5, 2, 0.9)]
    )
    tiles = {}
    for vectors, height, share in shapes if stable else shapes[:2]:
        kernel = Kernel("register_tile", "strips", dtype.name, height, vectors)
        tiles[Tile(kernel, height, vectors * unit.lanes(dtype))] = share
    return tiles


def choose_tile(dtype: np.dtype, columns: int, stable: bool) -> Tile:
    """Return the tile that covers `columns` in the least time."""
    tiles = _tiles(dtype, stable)
    return min(tiles, key=lambda tile: ceil_div(columns, tile.width) * tile.width / tiles[tile])


def kernels_for(matrices: View) -> list[Kernel]:
    """Return every kernel that a product with this right operand may need, whatever the left one's shape."""
    dtype = matrices.dtype
    tiles = [choose_tile(dtype, matrices.shape[-1], True)] if matrices.derivation else _tiles(dtype, False)
    strips = [tile.kernel for tile in tiles]
    return [Kernel("matmul", "multiply"), Kernel("matrix_vector", "dots", dtype.name), *strips]


def padded_columns(view: View, width: int) -> View:
    """Return `view` with zeros added to its last axis, up to a multiple of `width`."""
    widths = [(0, 0)] * (view.ndim - 1) + [(0, -view.shape[-1] % width)]
    return apply("pad", view, pad_width=widths, mode="constant", constant_values=0) if widths[-1][1] else view


def batch_offsets(view: View, axes: int) -> np.ndarray:
    """Return the byte offset of each element of the axes `view.shape[:axes]`."""
    offsets = np.zeros((), np.int64)
    for size, stride in zip(view.shape[:axes], view.strides, strict=False):
        offsets = np.add.outer(offsets, np.arange(size) * stride * view.dtype.itemsize)
    return offsets


def _pack(lowering: Lowering, matrices: View, rows: int) -> Panels:
    """Arrange `matrices[..., k, n]` for the kernel, which will multiply `rows` rows by each."""
    *batch, depth, columns = matrices.shape
    item, stable = matrices.dtype.itemsize, matrices.derivation is not None
    tile = choose_tile(matrices.dtype, columns, stable)
    if not stable:
        small = rows <= 4 * tile.height or depth * matrices.strides[-2] * item <= _CHUNK_BYTES
        if small and columns % tile.width == 0 and matrices.strides[-1] == 1:
            return Panels(matrices, tile, matrices.strides[-2] * item, tile.width * item)
    whole, rest = divmod(columns, tile.width)
    if stable or not rest:
        panels = padded_columns(matrices, tile.width).reshape(*batch, depth, -1, tile.width)
        view = lowering.prepared(panels.swapaxes(-3, -2))
    else:  # the same, with no padded copy on the way
        view = lowering.empty((*batch, whole + 1, depth, tile.width), matrices.dtype)
        panels = matrices[..., : columns - rest].reshape(*batch, depth, whole, tile.width)
        lowering.copy(panels.swapaxes(-3, -2), view[..., :whole, :, :])
        lowering.copy(matrices[..., columns - rest :], view[..., whole, :, :rest])
        lowering.copy(lowering.constant(0, view.dtype), view[..., whole, :, rest:])
    return Panels(view, tile, tile.width * item, depth * tile.width * item)


def multiply(lowering: Lowering, x: View, window: Window, right: View, y: View, epilogue: Epilogue) -> None:
    """Emit the step of the products `y[..., rows, columns]`, one for each group along the leading axes.

    A row of the left operand has a run of elements at each tap of `window`. `x[..., :, run]` gives the start
    of each group, and the length and step of a run. The residual is like `y`, and the bias `[..., columns]`.
    """
    (*_, rows, columns), run, run_step, item = y.shape, x.shape[-1], x.strides[-1], y.dtype.itemsize
    bias, residual, y_step = epilogue.bias, epilogue.residual, y.strides[-2] * item
    panels = _pack(lowering, right, rows)
    _, height, width = panels.tile
    grouped = (x, -2), (panels.view, right.ndim - 2), (bias, -1), (residual, -2), (y, -2)
    offsets = [0 if view is None else batch_offsets(view, axes) for view, axes in grouped]
    table = np.stack(np.broadcast_arrays(*offsets), axis=-1).reshape(-1, 5)
    groups, taps = len(table), window.line_taps * window.column_taps
    depth, panel_count = taps * run, ceil_div(columns, width)

    chunk = _CHUNK_BYTES // (width * item)
    chunk_run = ceil_div(run, ceil_div(run, chunk))
    chunk_taps = ceil_div(taps, ceil_div(taps, max(1, chunk // run)))

    strips, panel_bytes = ceil_div(rows, height), depth * width * item
    weight_bytes = panel_count * panel_bytes
    costs = Costs(
        block=height * panel_bytes / (6 * target().width) + 20,
        strip=height * (1.5 * taps + run * item / 100),
        panel=weight_time(panel_bytes, weight_bytes),
    )
    most = max(4, min(42, CACHED_BYTES // 2 // ((run + width) * item * height), 2**14 // taps))
    tasks = cut(groups, strips, panel_count, most, costs)
    # Neighbouring tasks go to one thread. They should share the larger operand, and where groups lie side
    # by side in the rows, the cache lines too.
    if weight_bytes > max(CACHED_BYTES, rows * run * item):
        steps = tasks.downs * tasks.acrosses, 1, tasks.downs
    elif y_step > columns * item:
        steps = tasks.acrosses, groups * tasks.acrosses, 1
    else:
        steps = tasks.downs * tasks.acrosses, tasks.acrosses, 1

    factors = [view.buffer for view in (x, panels.view, bias) if view is not None]
    # Where the rows come from main memory and the weights do not, fetch the next task's rows instead.
    streams = taps == groups == run_step == window.stride == 1 and weight_bytes <= CACHED_BYTES
    streams &= rows * run * item > STREAMED_BYTES
    args = Multiply(
        x=x,
        weights=panels.view,
        y=y,
        zeros=lowering.constant(np.zeros(max(run, width), y.dtype)),
        offsets=lowering.constant(table, np.int64),
        window=window,
        rows=rows,
        columns=columns,
        run=run,
        run_step=run_step,
        y_step=y_step,
        residual_step=0 if residual is None else residual.strides[-2] * item,
        weight_step=panels.row_step,
        panel_step=panels.panel_step,
        grid=tasks.grid(height, *steps[1:]),
        groups=groups,
        group_step=steps[0],
        chunk_taps=chunk_taps,
        chunk_run=chunk_run,
        strips=panels.tile.kernel,
        height=height,
        width=width,
        item=item,
        ahead_step=ceil_div(height * item, tasks.panels) if streams else 0,
        **epilogue.fields(),
    )
    lowering.step(
        Kernel("matmul", "multiply"),
        args,
        [y],
        tiles=groups * tasks.downs * tasks.acrosses,
        cost=tasks.cost,
        scratch=8 * taps * tasks.strips * height,
        in_place=[(y, residual)] if residual is not None and residual.buffer not in factors else [],
    )


def multiply_vector(lowering: Lowering, matrix: View, vector: View, epilogue: Epilogue) -> View:
    """Emit the product of a matrix whose rows are contiguous with a vector of any shape."""
    (count, depth), y = matrix.shape, lowering.empty(matrix.shape[:1], matrix.dtype)
    epilogue = epilogue.arranged(lowering.prepared, lowering.dense)
    tile_rows = 16 * ceil_div(2**12, depth)
    args = Dots(
        x=lowering.dense(vector),
        weights=matrix,
        y=y,
        weight_step=matrix.strides[0] * y.dtype.itemsize,
        rows=count,
        depth=depth,
        tile_rows=tile_rows,
        **epilogue.fields(),
    )
    kernel = Kernel("matrix_vector", "dots", y.dtype.name)
    lowering.step(kernel, args, [y], tiles=ceil_div(count, tile_rows), cost=count * (2 + depth / 12))
    return y
