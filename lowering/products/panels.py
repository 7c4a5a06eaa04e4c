"""Arranging a product's weights in panels ahead of the run.

Most of a first run's time would go into the new pages of temporaries, so nothing here makes a large one.
"""

import functools
import math

import numpy as np

from treadle.graph.sizes import peek
from treadle.graph.sizes.values import savable
from treadle.kernels import Kernel
from treadle.kernels.arguments.declaration import At
from treadle.kernels.arguments.products import WeightColumns

from ..buffers import Derivation, Unwritten, copy_rows
from ..layout import ceil_div
from ..lowering import Lowering
from ..shortcuts import Scaled, then_unscaled
from ..view import View

_LEAST = 2**14  # weights that repay the kernel
_LEAST_DEPTH = 16  # the most lanes of any vector


def in_panels(lowering: Lowering, matrices: View, width: int, filters: View | None) -> Derivation:
    """Return the derivation of `matrices[..., k, n]` as `[..., panel, k, width]`.

    `filters` is the convolution's weight `[n, channel, ...]` that they were made of, if there is one.
    """
    assert matrices.derivation is not None
    *batch, depth, columns = peek(matrices.shape)
    is_large = depth >= _LEAST_DEPTH and columns >= width and depth * columns >= _LEAST
    is_by_columns = filters is not None or peek(matrices.strides[-2]) == 1
    if not (is_large and is_by_columns and math.prod(batch) == 1 and matrices.dtype == np.float32):
        return matrices.derivation.then(_as_panels, width)
    lowering.spare_kernels.append(kernel := Kernel("products.weights", "in_panels"))
    if filters is not None and filters.derivation:
        return then_unscaled(filters.derivation, _columns_as_panels, width, kernel, tuple(batch))
    return matrices.derivation.then(_matrix_as_panels, width, kernel)


def _copy_panels(matrices: np.ndarray, panels: np.ndarray, first: int) -> None:
    """Fill `panels[..., panel, k, width]` from `matrices[..., k, n]`, with zeros past the last column."""
    count, width = panels.shape[-3], panels.shape[-1]
    columns = matrices[..., first * width : (first + count) * width]
    whole, rest = divmod(columns.shape[-1], width)
    filled = columns[..., : whole * width].reshape(*columns.shape[:-1], whole, width)
    copy_rows(panels[..., :whole, :, :], filled.swapaxes(-3, -2))
    if rest:
        panels[..., whole, :, :rest], panels[..., whole, :, rest:] = columns[..., -rest:], 0


@savable
def _as_panels(matrices: np.ndarray, width: int) -> Unwritten:
    *batch, depth, columns = matrices.shape
    shape = (*batch, ceil_div(columns, width), depth, width)
    return Unwritten(shape, matrices.dtype, functools.partial(_copy_panels, matrices))


@savable
def _matrix_as_panels(matrices: np.ndarray, width: int, kernel: Kernel) -> Unwritten:
    matrix = matrices.reshape(matrices.shape[-2:])
    return _columns_as_panels(Scaled(matrix.T), width, kernel, matrices.shape[:-2])


@savable
def _columns_as_panels(scaled: Scaled, width: int, kernel: Kernel, batch: tuple[int, ...]) -> Unwritten:
    """Return the panels of `[n, channel, ...]`, whose rows go through the channels at each tap in turn."""
    weight = scaled.weight
    count, channels, depth = len(weight), weight.shape[1], weight[0].size
    suits = weight.dtype == np.float32 and weight.flags.aligned and weight[0].flags.c_contiguous
    factors = scaled.factors()

    def write(panels: np.ndarray, first: int) -> None:
        start, end = first * width, min((first + panels.shape[-3]) * width, count)
        if whole := (end - start) // width * suits:
            args = WeightColumns(
                x=At(weight[start:].ctypes.data), y=At(panels.ctypes.data),
                factors=At(factors[start:].ctypes.data), columns=whole * width,
                column_step=weight.strides[0], depth=depth, channels=channels, width=width,
            )  # fmt: skip
            if kernel.run(args):
                scaled.rows(start, start + whole * width)  # which raises if the factors may not be folded
        if (start := start + whole * width) < end:
            rest = np.moveaxis(scaled.rows(start, end), 1, -1).reshape(-1, depth)
            _copy_panels(rest.T.reshape(*batch, depth, -1), panels[..., whole:, :, :], 0)

    return Unwritten((*batch, ceil_div(count, width), depth, width), scaled.dtype, write)
