"""The walk of a recurrent layer through time. Other kernels do its products and its gates."""

from collections.abc import Callable

from ..arguments.elementwise import Rows
from ..arguments.recurrent import Recur
from ..dsl.trace import invoke, pointer_to, words
from ..jit.target import Target


def recur(unit: Target) -> Callable[..., int]:
    """Return the kernel for one walk through time. It returns 1 for a length that is out of range."""
    rows_at = pointer_to(Rows)

    def kernel(args: Recur, tile: int, scratch: int) -> int:
        first, end = tile * args.tile_rows, min((tile + 1) * args.tile_rows, args.batch)
        longest = 0
        for row in range(first, end):
            length = words(args.lengths)[row] if args.lengths else args.steps
            if length < 0 or length > args.steps:
                return 1
            longest = max(longest, length)
        for turn in range(longest):
            time = longest - 1 - turn if args.reverse else turn
            for number in range(len(args.phases)):
                phase = args.phases[number]
                for i in range(len(phase.products)):
                    product = phase.products[i]
                    multiply = product.one_row if product.one_row else product.many_rows
                    invoke(multiply, product.arguments, tile, scratch)
                block, row = rows_at(scratch), first
                while row < end:  # a stretch of rows that have not ended, then the one that has
                    stop = row if args.lengths else end
                    while stop < end and time < words(args.lengths)[stop]:
                        stop += 1
                    if stop > row:
                        block.length, block.count = phase.units, stop - row
                        for i in range(len(phase.operands)):
                            whole, part = phase.operands[i], block.operands[i]
                            part.address = whole.address + time * whole.time_step + row * whole.row_step
                            part.step, part.row_step = whole.step, whole.row_step
                        invoke(phase.loop, block, 0, 0)
                    row = stop + 1
        return 0

    return kernel
