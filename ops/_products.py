"""Planning for the matmul kernel: the register tile, the packing of weights, and the cut into tasks."""

import math
from typing import Any, NamedTuple

import numpy as np

from ._checks import parts
from ._registry import apply
from .kernels import Kernel, target

_CHUNK_BYTES = 2**15  # weights that stay in the first-level cache while the strips of a task pass
_CACHED_BYTES = 2**19  # what one core's second-level cache can be trusted to keep
_TASK_FLOPS = 2**21  # a task of about 20 microseconds
_SHARES = 8  # tasks that a product should offer, if it is large enough


class Epilogue(NamedTuple):
    """What follows a product: `activation(clip(product + residual, low, high))`."""

    residual: Any = None
    low: float = -math.inf
    high: float = math.inf
    activation: Kernel | None = None  # a `rows` kernel of one operand


class Window(NamedTuple):
    """Where the taps of each output pixel lie. Pixels come in lines of `across`; see `_geometry.py`."""

    lines: Any  # int64[line, line_taps]: the byte offset of each tap's line of input, or -1 in the padding
    line_taps: int
    across: int
    column_taps: int
    stride: int
    dilation: int
    padding: int
    size: int
    pixel_step: int


def plain_rows(lowering: Any, count: int, step: int) -> Window:
    """Return the window of a matrix whose rows are `step` bytes apart."""
    return Window(lowering.constant([0], np.int64), 1, count, 1, 1, 1, 0, count, step)


class Panels(NamedTuple):
    """A right operand as strips of columns, each as wide as the register tile. Steps are in bytes."""

    view: Any
    kernel: Kernel
    height: int
    width: int
    row_step: int
    panel_step: int
    offsets: Any  # of each matrix of a batch


def _register_tiles(stable: bool) -> dict[int, tuple[int, float]]:
    """Return, by width in registers, each tile's height and its rough share of the peak."""
    if target().registers < 32:
        return {2: (6, 1.0), 1: (8, 0.7)} if stable else {2: (6, 1.0)}
    return {4: (6, 1.0), 3: (8, 0.97), 2: (8, 0.9), 1: (8, 0.6)} if stable else {4: (6, 1.0), 2: (8, 0.9)}


def batch_offsets(view: Any, axes: int) -> np.ndarray:
    """Return the byte offset of each matrix, over the first `axes` axes of `view`."""
    offsets = np.zeros((), np.int64)
    for size, stride in zip(view.shape[:axes], view.strides, strict=False):
        offsets = np.add.outer(offsets, np.arange(size) * stride * view.dtype.itemsize)
    return offsets


def pack(lowering: Any, matrices: Any, rows: int) -> Panels:
    """Arrange `matrices[..., k, n]` for the kernel, which will multiply `rows` rows by each."""
    *batch, depth, columns = matrices.shape
    dtype, stable = matrices.dtype, matrices.recipe is not None
    lanes, tiles = target().lanes(dtype), _register_tiles(stable)
    kernels = {v: Kernel("_matmul", "multiply", dtype.name, height, v) for v, (height, _) in tiles.items()}
    vectors = min(tiles, key=lambda v: parts(columns, v * lanes) * v / tiles[v][1])
    height, width, item = tiles[vectors][0], vectors * lanes, dtype.itemsize
    if not stable:
        lowering.spare_kernels += kernels.values()
        small = rows <= 4 * height or depth * matrices.strides[-2] * item <= _CHUNK_BYTES
        if small and columns % width == 0 and matrices.strides[-1] == 1:
            steps = matrices.strides[-2] * item, width * item
            return Panels(
                matrices, kernels[vectors], height, width, *steps, batch_offsets(matrices, len(batch))
            )
    if spare := -columns % width:
        widths = [(0, 0)] * (len(batch) + 1) + [(0, spare)]
        matrices = apply("pad", matrices, pad_width=widths, mode="constant", constant_values=0)
    view = lowering.prepared(matrices.reshape(*batch, depth, -1, width).swapaxes(-3, -2))
    steps = width * item, depth * width * item
    return Panels(view, kernels[vectors], height, width, *steps, batch_offsets(view, len(batch)))


class Product(NamedTuple):
    """`groups` products of `rows` by `columns`, with `run` adjacent elements at each tap of the window."""

    x: Any
    window: Window
    panels: Panels
    bias: Any
    y: Any
    rows: int
    columns: int
    run: int
    y_step: int  # bytes between rows
    residual_step: int
    offsets: tuple[Any, Any, Any, Any]  # each group's bytes into x, the bias, the residual and y


def multiply(lowering: Any, product: Product, epilogue: Epilogue) -> None:
    """Emit the step of a product. Tasks are cut by shape alone, so sums are the same on any threads."""
    x, window, panels, bias, y, rows, columns, run, y_step, residual_step, offsets = product
    table = np.stack(np.broadcast_arrays(offsets[0], panels.offsets, *offsets[1:]), axis=-1).reshape(-1, 5)
    groups, item, taps = len(table), y.dtype.itemsize, window.line_taps * window.column_taps
    depth, panel_count = taps * run, parts(columns, panels.width)

    chunk = _CHUNK_BYTES // (panels.width * item)
    chunk_run = parts(run, parts(run, chunk))
    chunk_taps = parts(taps, parts(taps, max(1, chunk // run)))

    # Weights too large to stay cached are streamed once for each task, so such tasks take many rows.
    weight_bytes = depth * columns * item
    streamed = weight_bytes > _CACHED_BYTES
    strips = parts(rows, panels.height)
    most = max(4, min(42 if streamed else 16, _CACHED_BYTES // (run * item * panels.height), 2**15 // taps))
    downs = parts(strips, most)
    strip_flops = 2 * panels.height * depth * panels.width
    if groups * downs * panel_count < _SHARES:
        worthwhile = max(1, 4 * strips * strip_flops // _TASK_FLOPS)
        downs = max(downs, min(parts(_SHARES, groups * panel_count), worthwhile, parts(strips, 2)))
    task_strips = parts(strips, downs)
    task_rows, downs = task_strips * panels.height, parts(strips, task_strips)
    acrosses = parts(panel_count, parts(_TASK_FLOPS, task_strips * strip_flops))
    task_panels = parts(panel_count, acrosses)
    acrosses = parts(panel_count, task_panels)
    # Neighbouring tasks go to one thread, so they should share the larger operand.
    by_panels = streamed and weight_bytes > rows * run * item
    steps = (1, downs) if by_panels else (acrosses, 1)

    residual, factors = (
        epilogue.residual,
        [view.buffer for view in (x, panels.view, bias) if view is not None],
    )
    zeros = lowering.constant(np.zeros(max(run, panels.width), y.dtype))
    args = [x, panels.view, 0 if bias is None else bias, 0 if residual is None else residual, y, zeros]
    args += [lowering.constant(table, np.int64), *window]
    args += [rows, columns, run, y_step, residual_step, panels.row_step, panels.panel_step]
    args += [task_rows, task_panels, downs, acrosses, *steps, chunk_taps, chunk_run]
    args += [float(epilogue.low), float(epilogue.high), epilogue.activation or 0]
    lowering.step(
        panels.kernel,
        args,
        [y],
        tiles=groups * downs * acrosses,
        cost=groups * (strips * panel_count * strip_flops * item / (6 * target().width) + weight_bytes / 40),
        scratch=64 + 8 * taps * task_rows,
        in_place=[(y, residual)] if residual is not None and residual.buffer not in factors else [],
    )
