"""Exact products of bytes, for matmul and convolution. `arguments/byte_products.py` describes the weights.

Rows are found through a table of pointers, as in `matmul.py`. The sums go to a block of scratch memory with
room for whole tiles, so the tile has no edges, and an elementwise loop makes the results from that block.
"""

from collections.abc import Callable, Sequence

from ...arguments.byte_products import FIRST_EXTRAS, HEAD_ROWS, PAIRED_STEPS, PLACE_WORDS, MultiplyBytes
from ...arguments.elementwise import Rows
from ...dsl.byte_dots import ByteDots
from ...dsl.memory import Memory
from ...dsl.simd import Vec
from ...dsl.trace import helper, invoke, pointer_to, traced
from ...jit.target import Target
from ..window import point_rows

Sums = Sequence[Sequence[Vec]]  # the tile's accumulators, by row and by vector
_INT16_MAX = 2**15 - 1

_int32, _rows_at = pointer_to("int32"), pointer_to(Rows)


def _tile(unit: Target, height: int, vectors: int) -> Callable[..., None]:
    """Return the loop that multiplies `height` rows by one panel."""
    lanes, step_bytes = unit.width // 4, vectors * unit.width
    starts, extra_bytes = range(0, vectors * lanes, lanes), unit.width + 4 * PLACE_WORDS
    pairs = unit.byte_dots == "pmaddubsw"

    @traced
    def from_zero_point(column_sums: Vec, zero: Vec) -> Sums:
        factor = -Memory(zero, "uint8")[0].astype("int32")
        return [[Memory(column_sums, "int32").load(start, lanes) * factor for start in starts]] * height

    @traced
    def sources(table: Vec) -> list[Memory]:
        return [Memory(Memory(table, "int64")[row], "int32") for row in range(height)]

    def adding(count: int) -> Callable[..., Sums]:
        """Return the function that adds `count` steps. Packing made sure that their sum fits 16 bits."""

        def add(sums: Sums, left: Sequence[Memory], k: Vec, right: Vec) -> Sums:
            weights = Memory(right, "int32")
            columns = starts[: len(sums[0])]
            steps = [[weights.load(i * vectors * lanes + s, lanes) for s in columns] for i in range(count)]
            result = []
            for row, totals in zip(left, sums, strict=True):
                dots = [ByteDots(unit, total, _INT16_MAX // count) for total in totals]
                for i, step in enumerate(steps):
                    x = row[k + i].splat(lanes)
                    for each, w in zip(dots, step, strict=True):
                        each.add(x, w)
                result.append([each.total() for each in dots])
            return result

        return traced(add)

    add_one, add_two = adding(1), adding(2)

    @traced
    def fetch(address: Vec) -> None:
        Memory(address, "uint8").prefetch(0, locality=2)

    @traced
    def load_vector(address: Vec, step: Vec) -> Sums:
        return [[Memory(address + row * step, "int32").load(0, lanes)] for row in range(height)]

    @traced
    def store(sums: Sums, address: Vec, step: Vec) -> None:
        for row, totals in enumerate(sums):
            for start, total in zip(starts, totals, strict=False):
                Memory(address + row * step, "int32").store(start, total)

    @helper
    def tile(
        args: MultiplyBytes, panel: int, table: int, pitch: int, out: int, ahead: int, ahead_step: int
    ) -> None:
        header, weights = _int32(panel), panel + HEAD_ROWS * step_bytes
        sums, paired = from_zero_point(panel + step_bytes, args.zero), header[PAIRED_STEPS] * pairs
        for tap in range(args.window.line_taps * args.window.column_taps):
            pointers, k = sources(table + 8 * tap * pitch), 0
            while k < paired:
                fetch(ahead)
                sums = add_two(sums, pointers, k, weights)
                k, weights, ahead = k + 2, weights + 2 * step_bytes, ahead + 2 * ahead_step
            while k < args.steps:
                fetch(ahead)
                sums = add_one(sums, pointers, k, weights)
                k, weights, ahead = k + 1, weights + step_bytes, ahead + ahead_step
        store(sums, out, args.band * step_bytes)

        for vector in range(vectors if header[FIRST_EXTRAS] < header[FIRST_EXTRAS + vectors] else 0):
            extra = args.weights + args.extras_start + header[FIRST_EXTRAS + vector] * extra_bytes
            column = load_vector(out + 4 * lanes * vector, args.band * step_bytes)
            for _ in range(header[FIRST_EXTRAS + vector], header[FIRST_EXTRAS + vector + 1]):
                place = _int32(extra + 4 * lanes)
                column = add_one(column, sources(table + 8 * place[0] * pitch), place[1], extra)
                extra += extra_bytes
            store(column, out + 4 * lanes * vector, args.band * step_bytes)

    return tile


@helper
def _finish(args: MultiplyBytes, scratch: int, width: int, top: int, count: int, left: int, end: int) -> None:
    """Run the epilogue on the block of sums, which is `count` rows of the columns from `left` to `end`."""
    block = _rows_at(scratch + args.rows_start)
    block.length, block.count = end - left, count
    sums = block.operands[args.sums_place]
    sums.address, sums.step, sums.row_step = scratch + args.sums_start, 1, 4 * args.band * width
    for i in range(len(args.operands)):
        whole, part = args.operands[i], block.operands[i + (i >= args.sums_place)]
        part.address = whole.address + top * whole.row_step + left * whole.step * whole.item
        part.step, part.row_step = whole.step, whole.row_step
    invoke(args.epilogue, block, 0, 0)


def multiply(unit: Target, height: int, vectors: int) -> Callable[..., int]:
    """Return the kernel that runs one task: some rows by some panels, with the epilogue."""
    tall, single = _tile(unit, height, vectors), _tile(unit, 1, vectors)
    step_bytes = vectors * unit.width
    width = step_bytes // 4

    def kernel(args: MultiplyBytes, tile: int, scratch: int) -> int:
        window, grid, columns, band = args.window, args.grid, args.columns, args.band
        group, task = divmod(tile, grid.downs * grid.acrosses)
        top = task // grid.down_step % grid.downs * grid.rows
        count = min(grid.rows, args.rows - top)
        point_rows(scratch, count, args.x + group * args.group_bytes, args.zero, top, count, window)

        panels, table = (columns + width - 1) // width, scratch + window.list_bytes
        steps = window.line_taps * window.column_taps * args.steps
        panel_bytes = (HEAD_ROWS + steps) * step_bytes
        share = min(64, step_bytes * height // count + 1)  # each strip prefetches part of the next panel
        first = task // grid.across_step % grid.acrosses * grid.panels
        last = min(first + grid.panels, panels)
        for start in range(first, last, band):
            end = min(start + band, last)
            for number in range(start, end):
                panel = args.weights + (group * panels + number) * panel_bytes
                out = scratch + args.sums_start + (number - start) * step_bytes
                row, ahead = 0, panel + panel_bytes
                while row < count:
                    place = out + row * band * step_bytes
                    if row + height <= count:
                        tall(args, panel, table + 8 * row, count, place, ahead, share)
                        row, ahead = row + height, ahead + steps * share
                    else:
                        single(args, panel, table + 8 * row, count, place, ahead, 0)
                        row += 1
            left = group * columns
            _finish(args, scratch, width, top, count, left + start * width, left + min(end * width, columns))
        return 0

    return kernel
