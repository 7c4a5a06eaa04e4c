"""The walk of a recurrent layer through time. Other kernels do its products and its gates."""

from collections.abc import Callable

from ..arguments.elementwise import Rows
from ..arguments.recurrent import Recur
from ..dsl.trace import invoke, pointer_to, words
from ..jit.target import Target


def recur(unit: Target) -> Callable[..., int]:
    """Return the kernel for one direction of a layer. It returns 1 for a length that is out of range."""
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
                invoke(phase.one_row if phase.one_row else phase.many_rows, phase.product, tile, scratch)
                block = rows_at(scratch)
                block.length, block.count = args.hidden, 1
                for row in range(first, end):
                    if args.lengths and time >= words(args.lengths)[row]:
                        continue
                    for i in range(len(phase.operands)):
                        whole, part = phase.operands[i], block.operands[i]
                        part.address = whole.address + time * whole.time_step + row * whole.row_step
                        part.step, part.row_step = whole.step, 0
                    invoke(phase.loop, block, 0, 0)
        return 0

    return kernel
