"""Planning exact products of bytes by weights that are packed ahead of the run."""

import math
from collections.abc import Sequence
from typing import NamedTuple, cast

import numpy as np

from treadle.graph import Shape, apply
from treadle.graph.sizes import if_less, larger, smaller
from treadle.kernels import Kernel, Target, target
from treadle.kernels.arguments.byte_products import HEAD_ROWS, Matrix, MultiplyBytes
from treadle.kernels.arguments.elementwise import Rows
from treadle.kernels.arguments.products import Window

from ..buffers import Derivation
from ..formula import Formula
from ..layout import ceil_div, channels_last, dense_strides
from ..lowering import Lowering
from ..view import View
from .byte_panels import as_byte_panels
from .geometry import Geometry, in_pixels, pixel_step
from .matmul import plain_rows
from .tiling import CACHED_BYTES, Costs, cut, weight_time

_BAND = 128  # columns of sums that go to the epilogue together
_MOST_ROWS = 96  # in a task
_FEW_CHANNELS = 16  # with fewer, the taps along a line are read as one run
_SLACK = 3  # bytes past a run that its last step may read. Their weights are 0


def _register_tile(unit: Target) -> tuple[int, int]:
    """Return the tile's rows and vectors. Only `vpdpbusd` needs no registers for partial sums."""
    return 6 if unit.byte_dots == "vpdpbusd" else 4, 4 if unit.registers >= 32 else 2


class ByteProduct(NamedTuple):
    """A product that is ready to be emitted with any epilogue.

    Attributes:
        x: Unsigned bytes, in which `window` finds each row's runs.
        zero: Their zero point.
        weights: int16 `[group, tap, k, column]`, with a derivation.
        shape: Of the result.
        order: Of the result's axes in memory. The last has the columns of all groups.
    """

    x: View
    zero: View
    window: Window
    weights: View
    shape: Shape
    order: Shape

    def emit(self, lowering: Lowering, formula: Formula, sums: View, outputs: Sequence[int]) -> list[View]:
        """Return these values of a formula, whose input `sums` stands for the product."""
        (groups, taps, run, columns), unit = self.weights.shape, target()
        (height, vectors), steps = _register_tile(unit), ceil_div(run, 4)
        width, rows = vectors * unit.width // 4, math.prod(self.shape[axis] for axis in self.order[:-1])
        panels, panel_bytes = ceil_div(columns, width), 4 * width * (HEAD_ROWS + taps * steps)
        weight_bytes = groups * panels * panel_bytes
        derivation = cast(Derivation, self.weights.derivation)
        packing = derivation.then(as_byte_panels, vectors, width // vectors, unit.byte_dots == "pmaddubsw")
        # The view shows only the panels. The extra steps after them are as many as the weights need.
        weights = lowering.derived(packing, (weight_bytes // 4,), np.dtype(np.int32))

        costs = Costs(
            block=height * (panel_bytes / (4 * unit.width) + width * formula.cost) + 10,
            strip=height * (1.5 * taps + run / 100),
            panel=weight_time(panel_bytes, weight_bytes),
        )
        most_strips = larger(2, smaller(_MOST_ROWS, 2**14 // taps) // height)
        tasks = cut(groups, ceil_div(rows, height), panels, most_strips, costs)
        # Neighbouring tasks go to one thread, and should share the larger operand.
        kept = larger(CACHED_BYTES, rows * run)
        grid_steps = [if_less(kept, weight_bytes, *ways) for ways in [(1, tasks.acrosses), (tasks.downs, 1)]]

        results = [lowering.empty(self.shape, formula.dtypes[number], self.order) for number in outputs]
        others = [_prepared(lowering, view) for view in formula.inputs if view is not sums]
        operands = [self._as_matrix(view, (rows, groups * columns)) for view in (*others, *results)]
        band, task_rows = ceil_div(_BAND, width), tasks.strips * height
        rows_start = self.window.list_bytes + 64 * ceil_div(taps * task_rows, 8)
        sums_start = rows_start + 64 * ceil_div(Rows.nbytes(len(operands) + 1), 64)
        args = MultiplyBytes(
            x=self.x,
            zero=_prepared(lowering, self.zero),
            weights=weights,
            extras_start=weight_bytes,
            window=self.window,
            rows=rows,
            columns=columns,
            steps=steps,
            groups=groups,
            group_bytes=run,
            grid=tasks.grid(height, *grid_steps),
            band=band,
            rows_start=rows_start,
            sums_start=sums_start,
            epilogue=formula.kernel((number, formula.dtypes[number]) for number in outputs),
            operands=operands,
            sums_place=[view is sums for view in formula.inputs].index(True),
        )
        lowering.step(
            Kernel("quantized.byte_product", "multiply", height, vectors),
            args,
            results,
            tiles=groups * tasks.downs * tasks.acrosses,
            cost=tasks.cost,
            scratch=sums_start + 4 * task_rows * band * width,
        )
        return results

    def _as_matrix(self, view: View, shape: Shape) -> Matrix:
        spread, item = view.spread(self.shape), view.dtype.itemsize
        sizes, strides = ([items[axis] for axis in self.order] for items in (self.shape, spread.strides))
        matrix = spread.restride(sizes, strides).reshaped(shape)
        return Matrix(address=matrix, item=item, step=matrix.strides[1], row_step=matrix.strides[0] * item)


def _prepared(lowering: Lowering, view: View) -> View:
    """Have a vector that follows from parameters, such as a bias, made only when they change."""
    is_fixed = view.derivation is not None and not view.derivation.sizes and 0 not in view.strides
    return lowering.prepared(view) if is_fixed else view


def _unsigned(x: View) -> View:
    """Return bytes to be read as unsigned. Signed ones gain 128, as their zero point does."""
    return x if x.dtype == np.uint8 else x ^ -128


def _with_slack(lowering: Lowering, shape: Shape, dtype: np.dtype, order: Shape | None = None) -> View:
    memory = lowering.empty((math.prod(shape) + _SLACK,), dtype)
    return memory.restride(shape, dense_strides(shape, order))


def matrix_product(lowering: Lowering, a: View, zero: View, weights: View) -> ByteProduct:
    """Plan `(a - zero) @ weights`, for bytes `a`, a scalar zero point, and a derived matrix of int16."""
    depth, columns = weights.shape
    shape, x = (*a.shape[:-1], columns), _unsigned(a)
    if depth % 4:
        x = lowering.copy(x, _with_slack(lowering, x.shape, x.dtype))
    x = x.reshaped((math.prod(shape[:-1]), depth))
    x = x if x.strides[1] == 1 else lowering.dense(x)
    packable = weights[None, None]
    window, order = plain_rows(x.shape[0], x.strides[0]), tuple(range(len(shape)))
    return ByteProduct(x, _unsigned(zero), window, packable, shape, order)


def convolution(
    lowering: Lowering, x: View, zero: View, weight: View, geometry: Geometry, groups: int
) -> ByteProduct:
    """Plan the convolution of `x - zero`, for bytes `x`, a scalar zero point and a derived int16 weight."""
    x, zero, order, run = _unsigned(x), _unsigned(zero), channels_last(x.ndim), weight.shape[1]
    shape = (x.shape[0], weight.shape[0], *geometry.output(x.shape[2:]))
    if groups == 1 and run < _FEW_CHANNELS and geometry.dilation[-1] == 1 and geometry.kernel[-1] > 1:
        (*others, (before, after)), last = geometry.padding, x.ndim - 1
        padded = _with_slack(lowering, (*x.shape[:-1], before + x.shape[-1] + after), x.dtype, order)
        lowering.copy(zero, padded)
        lowering.copy(x, padded.narrow(last, before, x.shape[-1]))
        window = geometry._replace(padding=(*others, (0, 0))).window(padded).replace(column_taps=1)
        x, run = padded, run * geometry.kernel[-1]
    else:
        if run % 4:
            x = lowering.copy(x, _with_slack(lowering, x.shape, x.dtype, order))
        x = in_pixels(lowering, x)
        is_pointwise = set(geometry.kernel + geometry.stride) == {1} and not any(map(any, geometry.padding))
        window = plain_rows(x.size // x.shape[1], pixel_step(x)) if is_pointwise else geometry.window(x)
    if any(type(width) is not int or width for pair in geometry.padding for width in pair):
        zero = lowering.prepared(apply("broadcast_to", zero, shape=(run + _SLACK,)))
    packable = (
        weight.transpose(order).reshape(groups, weight.shape[0] // groups, -1, run).transpose(0, 2, 3, 1)
    )
    return ByteProduct(x, zero, window, packable, shape, order)
