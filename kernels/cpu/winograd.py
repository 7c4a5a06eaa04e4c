"""3x3 convolution by Winograd's minimal filtering. `lowering/products/winograd.py` plans it.

A task transforms a block of input patches into scratch, multiplies each position of the patch by its own
matrix of weights, and transforms the products back into squares of output. Nothing else touches memory.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..arguments.products import Block, Bounds, Chunk, Start, Strips
from ..dsl.math import at_least, at_most
from ..dsl.memory import Memory
from ..dsl.simd import Vec, fma
from ..dsl.trace import as_float, helper, invoke, traced, unpacker, words
from ..jit.target import Target
from .epilogue import activate

Matrix = Sequence[Sequence[float]]


def _combine(factors: Sequence[float], values: Sequence[Vec]) -> Vec:
    (factor, total), *rest = sorted(
        ((f, value) for f, value in zip(factors, values, strict=True) if f), key=lambda term: term[0] != 1
    )
    total = total if factor == 1 else total * factor
    for factor, value in rest:
        total = total + value if factor == 1 else fma(value, factor, total)
    return total


def _sandwich(matrix: Matrix, load: Any, store: Any) -> None:
    """Emit `matrix @ square @ matrix.T`, with the square's entries and the result's numbered row by row."""
    size = len(matrix[0])
    halves = []
    for i in range(size):
        line = [load(i * size + j) for j in range(size)]
        halves.append([_combine(factors, line) for factors in matrix])
    for j, column in enumerate(zip(*halves, strict=True)):
        for i, factors in enumerate(matrix):
            store(i * len(matrix) + j, _combine(factors, column))


@helper
def _point(table: Any, size: int, image: int, top: int, left: int, shape: Any, outside: int) -> None:
    """Fill `table` with the address of each pixel of a square, or with `outside`."""
    height, width, step = shape
    for i in range(size):
        for j in range(size):
            inside = (top + i >= 0) & (top + i < height) & (left + j >= 0) & (left + j < width)
            table[i * size + j] = image + ((top + i) * width + left + j) * step if inside else outside


def convolve(unit: Target, to_patch: Matrix, to_output: Matrix) -> Any:
    """Return the float32 kernel. Both numbers of channels are multiples of the lanes."""
    lanes, patch, square = unit.width // 4, len(to_patch), len(to_output)
    unpack, positions = unpacker(32), patch * patch

    def pixel(table: Vec, number: int) -> Memory:
        return Memory(Memory(table, "int64")[number], np.float32)

    @traced
    def transform_input(table: Vec, channel: Vec, goal: Vec, step: Vec) -> None:
        def store(position: int, value: Vec) -> None:
            Memory(goal + position * step, np.float32).store(channel, value)

        _sandwich(to_patch, lambda number: pixel(table, number).load(channel, lanes), store)

    @traced
    def transform_output(source: Vec, step: Vec, tables: Any, channel: Vec, bias: Vec, bounds: Any) -> Vec:
        """Return nonzero if a product is not finite. Each of them is a term of one corner at least."""
        corners = []
        low, high = (bound.astype("float32").splat(lanes) for bound in bounds)
        shift = Memory(bias, np.float32).load(channel, lanes)

        def store(number: int, value: Vec) -> None:
            if number in (0, square - 1, square * (square - 1), square * square - 1):
                corners.append(value)
            total = value + shift + pixel(tables[1], number).load(channel, lanes)
            pixel(tables[0], number).store(channel, at_most(at_least(total, low), high))

        _sandwich(
            to_output, lambda position: Memory(source + position * step, np.float32).load(0, lanes), store
        )
        probe = (corners[0] + corners[1]) + (corners[2] + corners[3])
        return (probe - probe != 0).bits()

    def kernel(args: Any, tile: int, scratch: int) -> int:
        values = unpack(args)
        x, weights, bias, residual, y, zeros, low, high, activation, strips, width = values[:11]
        x_height, x_width, inner, y_height, y_width, outer, pad_top, pad_left = values[11:19]
        patches, task_patches, task_panels, downs, acrosses, down_step, across_step = values[19:26]
        x_step, y_step, x_pixel, y_pixel, residual_pixel, is_checked = values[26:]
        not_finite = 0
        down, across = (y_height + square - 1) // square, (y_width + square - 1) // square
        first = tile // down_step % downs * task_patches
        count = min(task_patches, patches - first)
        pixels, addends, rows = scratch, scratch + 512, scratch + 1024
        inputs = rows + (8 * task_patches + 63) // 64 * 64
        products = inputs + positions * x_step
        spill = products + positions * y_step  # takes what falls outside the image

        for row in range(task_patches):
            words(rows)[row] = inputs + 4 * inner * min(row, count - 1)
        for row in range(count):
            image, place = divmod(first + row, down * across)
            top, left = place // across * square - pad_top, place % across * square - pad_left
            start = x + image * x_height * x_width * x_pixel
            _point(words(pixels), patch, start, top, left, (x_height, x_width, x_pixel), zeros)
            for channel in range(0, inner, lanes):
                transform_input(pixels, channel, words(rows)[row], x_step)

        first_panel = tile // across_step % acrosses * task_panels
        for panel in range(first_panel, min(first_panel + task_panels, (outer + width - 1) // width)):
            for position in range(positions):
                k, matrix = (
                    position * x_step // 4,
                    weights + 4 * (panel * positions + position) * inner * width,
                )
                call = Strips(
                    chunk=Chunk(
                        table=rows,
                        pitch=task_patches,
                        taps=1,
                        first=k,
                        last=k + inner,
                        run_step=1,
                        weights=matrix,
                        weight_step=4 * width,
                    ),
                    start=Start(bias=zeros, addend=0, addend_step=0),
                    out=Block(
                        address=products + position * y_step, step=4 * width, rows=count, columns=width
                    ),
                    bounds=Bounds(low=-np.inf, high=np.inf),
                    ahead=0,
                    ahead_step=0,
                )
                invoke(strips, call, 0, 0)
            offset, columns = 4 * panel * width, min(width, outer - panel * width)
            for row in range(count):
                image, place = divmod(first + row, down * across)
                top, left = place // across * square, place % across * square
                before = image * y_height * y_width
                start, shape = y + before * y_pixel + offset, (y_height, y_width, y_pixel)
                _point(words(pixels), square, start, top, left, shape, spill)
                if residual or row == 0:
                    start, height = residual + before * residual_pixel + offset, y_height if residual else 0
                    _point(words(addends), square, start, top, left, (height, y_width, residual_pixel), zeros)
                for channel in range(0, columns, lanes):
                    source, bounds = products + 4 * (row * width + channel), (as_float(low), as_float(high))
                    not_finite |= transform_output(
                        source, y_step, (pixels, addends), channel, bias + offset, bounds
                    )
                for i in range(min(square, y_height - top) if activation else 0):
                    activate(
                        activation, words(pixels)[i * square], y_pixel, min(square, y_width - left), columns
                    )
        # The transforms spread an infinity or a NaN over a whole square, and turn infinities into NaN.
        return is_checked if not_finite else 0

    return kernel
