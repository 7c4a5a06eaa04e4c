"""Cutting an elementwise loop over strided views into tiles, and laying out its kernel's arguments."""

import math
from collections.abc import Sequence
from typing import Any

from treadle.graph.sizes import if_less, is_surely, larger, smaller
from treadle.kernels import CORES, Kernel
from treadle.kernels.arguments.elementwise import CROSSWISE, SHORT, TILE, Operand, Rows, Strided, Walk

from .layout import ceil_div, merge_axes
from .steps import overwrites
from .view import View

_LINE = 16  # elements in a cache line, about
_MANY_ROWS = 1024


def tile_size(total: int, most: int) -> int:
    """Return how much of some work a tile should take, where the cut changes no result.

    That is `most`, unless it would leave many cores with no tile. Smaller tiles cost more to claim and to
    set up, so there is a floor, which falls as the cores rise.
    """
    least = most // min(max(CORES // 4, 1), 8)
    return most if least == most else larger(least, smaller(most, total // (2 * CORES)))


def copy_kernel(source: View, goal: View) -> Kernel:
    """Return the `rows` kernel that copies, and converts if the dtypes differ."""
    if source.dtype == goal.dtype:
        return Kernel("elementwise", "move", f"uint{8 * goal.dtype.itemsize}")  # every dtype of a size
    return Kernel("elementwise", "rows", ((source.dtype.name, False),), (), ((0, goal.dtype.name),))


def _row_of_block(along: Sequence[int], crosswise: Sequence[int]) -> int:
    """Return the length of a row that touches `CROSSWISE` cache lines: short steps share them."""
    steps = [along[i] for i in crosswise]
    return CROSSWISE * (max(1, _LINE // max(map(abs, steps))) if all(type(n) is int for n in steps) else 1)


def _is_better_turned(length: int, count: int) -> bool:
    """Whether rows are so short that a loop should run across them. Few rows are not worth a guard."""
    if type(length) is int:
        return length < SHORT and (type(count) is not int or count > SHORT)
    return if_less(length, SHORT, count, 0) > _MANY_ROWS


def plan_loop(loop: Kernel, inputs: Sequence[View], outputs: Sequence[View], cost: float) -> dict[str, Any]:
    """Return the fields of the step that `Lowering.loop` describes."""
    shape, order = outputs[0].shape, outputs[0].order
    views = [*(view.spread(shape) for view in inputs), *outputs]
    sizes, strides = merge_axes(
        [shape[i] for i in order], [[view.strides[i] for i in order] for view in views], for_speed=True
    )
    axes = [(size, [steps[axis] for steps in strides]) for axis, size in enumerate(sizes)][::-1]
    axes += [(1, [0] * len(views))] * (2 - len(axes))
    if _is_better_turned(axes[0][0], axes[1][0]):
        axes[:2] = axes[1], axes[0]
    (length, along), outer = axes[0], axes[1:]
    crosswise = [i for i, step in enumerate(along) if abs(step) > 1]
    if crosswise:  # walk next along the axis in which that operand is adjacent, while its lines are cached
        outer.sort(key=lambda axis: abs(axis[1][crosswise[0]]) != 1)
    count = math.prod(size for size, _ in outer)
    blocked = crosswise and count > 1 and abs(outer[0][1][crosswise[0]]) == 1
    tile = tile_size(count * length, TILE)
    tile_length = smaller(length, _row_of_block(along, crosswise) if blocked else tile)
    tile_rows = tile // larger(tile_length, 32)
    tiles = ceil_div(length, tile_length) * ceil_div(count, tile_rows)

    args: Rows | Walk
    if is_surely(tiles, 1) and len(outer) == 1:
        blocks = [
            Operand(address=view, step=step, row_step=row_step * view.dtype.itemsize)
            for view, step, row_step in zip(views, along, outer[0][1], strict=True)
        ]
        kernel, args = loop, Rows(length=length, count=count, operands=blocks)
    else:
        operands = []
        for i, view in enumerate(views):
            item = view.dtype.itemsize
            outer_steps = [steps[i] * item for _, steps in outer]
            operands.append(Strided(address=view, item=item, step=along[i], outer_steps=outer_steps))
        kernel = Kernel("elementwise", "walk")
        args = Walk(
            loop=loop,
            length=length,
            count=count,
            tile_length=tile_length,
            tile_rows=tile_rows,
            outer_sizes=[size for size, _ in outer],
            operands=operands,
        )
    cost = count * (5 + length * (cost + 0.5 * len(crosswise)))
    in_place = overwrites([(result, x) for result in outputs for x in views[: len(inputs)]], views)
    call = {"kernel": kernel, "args": args, "scratch": Rows.nbytes(len(views))}
    return call | {"tiles": tiles, "cost": cost, "overwrites": in_place}
