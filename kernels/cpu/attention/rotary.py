"""Rotary position embedding. A result may take its operand's place."""

from collections.abc import Callable

import numpy as np

from ...arguments.rotary import Rotary
from ...dsl.blocks import loop
from ...dsl.memory import Memory
from ...dsl.record import Record
from ...dsl.simd import Vec, branch, constant, shuffle, where
from ...dsl.trace import traced
from ...jit.target import Target


def rotate(unit: Target, dtype_name: str, interleaved: bool) -> Callable[..., int]:
    """Return the kernel of `rotary`. It rounds each product, so it has the bits of the written-out form."""
    dtype = np.dtype(dtype_name)
    lanes = unit.lanes(dtype)

    def turn_halves(args: Record, x: Memory, cos: Memory, sin: Memory, y: Memory) -> None:
        pairs = args.pairs
        later = args.is_by_feature * pairs

        def some(start: Vec) -> None:
            left = pairs - start
            a, b = (x.load(start + skip, lanes, left) for skip in (0, pairs))
            cos_a, cos_b, sin_a, sin_b = (
                table.load(start + skip, lanes, left) for table in (cos, sin) for skip in (0, later)
            )
            y.store(start, a * cos_a - b * sin_a, left)
            y.store(start + pairs, b * cos_b + a * sin_b, left)

        loop(pairs, lanes, some)

    def turn_neighbours(args: Record, x: Memory, cos: Memory, sin: Memory, y: Memory) -> None:
        def some(start: Vec) -> None:
            def entries(table: Memory) -> Vec:
                def doubled() -> Vec:
                    once = table.load(start >> 1, lanes, left >> 1)
                    return shuffle(once, once, [lane // 2 for lane in range(lanes)])

                return branch(args.is_by_feature == 0, doubled, lambda: table.load(start, lanes, left))

            left = 2 * args.pairs - start
            own = x.load(start, lanes, left)
            other = shuffle(own, own, [lane ^ 1 for lane in range(lanes)])
            is_first = constant([lane % 2 for lane in range(lanes)], "int32") == 0
            y.store(start, own * entries(cos) + where(is_first, -other, other) * entries(sin), left)

        loop(2 * args.pairs, lanes, some)

    @traced
    def one_row(args: Record, at_x: Vec, at_cos: Vec, at_sin: Vec, at_y: Vec) -> None:
        places = zip((args.x, args.cos, args.sin, args.y), (at_x, at_cos, at_sin, at_y), strict=True)
        x, cos, sin, y = (Memory(address, dtype).skip(at) for address, at in places)
        (turn_neighbours if interleaved else turn_halves)(args, x, cos, sin, y)
        turned = 2 * args.pairs
        rest = args.length - turned
        loop(rest, lanes, lambda i: y.store(turned + i, x.load(turned + i, lanes, rest - i), rest - i))

    def kernel(args: Rotary, tile: int, scratch: int) -> int:
        row, end = tile * args.tile_rows, min((tile + 1) * args.tile_rows, args.rows)
        inner = args.axes[0]
        while row < end:
            x = cos = sin = y = 0
            outer = row
            for number in range(len(args.axes)):
                axis = args.axes[number]
                outer, at = divmod(outer, axis.size)
                x, cos, sin, y = x + at * axis.x, cos + at * axis.cos, sin + at * axis.sin, y + at * axis.y
            run = min(end - row, inner.size - row % inner.size)
            for i in range(run):
                one_row(args, x + i * inner.x, cos + i * inner.cos, sin + i * inner.sin, y + i * inner.y)
            row += run
        return 0

    return kernel
