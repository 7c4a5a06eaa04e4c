"""Walking operands whose elements are shifted round their axes, as `np.roll` does it, with no copy."""

from collections.abc import Callable

from ...arguments.eager import MOST_AXES
from ...arguments.elementwise import SHORT, Rows, Walk
from ...dsl.trace import helper, invoke, pointer_to, words
from ...jit.target import Target
from .objects import address_of_block

_rows_at = pointer_to(Rows)
_WALK_BYTES = Walk.nbytes()


@helper
def _shift(args: Walk, operand: int, axis: int) -> int:
    """Axes count from a row's own. The word after the Walk has the address of the shifts."""
    return words(words(address_of_block(args) + _WALK_BYTES)[0])[operand * MOST_AXES + axis]


@helper
def _until_wrap(args: Walk, axis: int, index: int, most: int) -> int:
    """Return how far every operand goes on along an axis without wrapping round."""
    for i in range(len(args.operands)):
        if _shift(args, i, axis) > index:
            most = min(most, _shift(args, i, axis) - index)
    return most


@helper
def _source(index: int, shift: int, size: int) -> int:
    return index - shift + (size if index < shift else 0)


def walk(unit: Target) -> Callable[..., int]:
    """Return a kernel like `elementwise.walk`, which cuts its tile into blocks in which nothing wraps."""

    def kernel(args: Walk, tile: int, scratch: int) -> int:
        across = (args.length + args.tile_length - 1) // args.tile_length
        first, row = tile % across * args.tile_length, tile // across * args.tile_rows
        last, end = min(first + args.tile_length, args.length), min(row + args.tile_rows, args.count)
        block = _rows_at(scratch)
        while row < end:
            top, start = row % args.outer_sizes[0], first
            count = _until_wrap(args, 1, top, min(args.outer_sizes[0] - top, end - row))
            while start < last:
                length = _until_wrap(args, 0, start, last - start)
                is_turned = length < SHORT <= count  # as at the edges of a stencil
                block.length, block.count = (count, length) if is_turned else (length, count)
                for i in range(len(args.operands)):
                    whole, part = args.operands[i], block.operands[i]
                    along, down = whole.item * whole.step, whole.outer_steps[0]
                    part.address = whole.address + _source(start, _shift(args, i, 0), args.length) * along
                    part.step, part.row_step = (
                        (down // whole.item, along) if is_turned else (whole.step, down)
                    )
                rest = row
                for axis in range(len(args.outer_sizes)):
                    rest, index = divmod(rest, args.outer_sizes[axis])
                    for i in range(len(args.operands)):
                        position = _source(index, _shift(args, i, 1 + axis), args.outer_sizes[axis])
                        block.operands[i].address += position * args.operands[i].outer_steps[axis]
                invoke(args.loop, block, 0, 0)
                start += length
            row += count
        return 0

    return kernel
