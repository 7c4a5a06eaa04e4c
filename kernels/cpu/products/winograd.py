"""3x3 and one-dimensional convolution by Winograd's minimal filtering.

A task transforms a block of input patches into scratch, multiplies each position of the patch by its own
matrix of weights, and transforms the products back into squares of output. Nothing else touches memory.

The filters' gradient is the transpose of that: it transforms patches of the input and squares of the output's
gradient, sums their products at each position over the patches, and transforms the sums back into filters.
"""

from collections.abc import Callable, Sequence

import numpy as np

from ...arguments.products import (
    Block,
    Bounds,
    Chunk,
    Strips,
    Term,
    Winograd,
    WinogradFilters,
    WinogradGradient,
    WinogradLines,
)
from ...dsl.memory import Memory
from ...dsl.record import Record, build
from ...dsl.simd import Vec, branch, constant
from ...dsl.trace import call_kernel, claim, fetch, fetch_far, helper, short_range, traced, words
from ...jit.target import Target
from ..epilogue import activate, clipper
from .copying import publisher
from .weights import is_out_of_range
from .winograd_transforms import (
    Matrix,
    combine,
    pixel_at,
    position_finder,
    sandwich,
    square_loader,
    square_pointer,
    transformer,
)

_FILTERS_AHEAD = 4  # between those that are transformed and those that are prefetched


@traced
def _multiply(strips: Vec, chunk: Record, start: Record, out: Record, ahead: Vec, ahead_step: Vec) -> None:
    """Call the register tile, with no residual and no bounds."""
    plain = {"residual": build(Term, address=0, step=0), "bounds": build(Bounds, low=-np.inf, high=np.inf)}
    call = build(Strips, chunk=chunk, start=start, out=out, ahead=ahead, ahead_step=ahead_step, **plain)
    call_kernel(strips, call, constant(0, "int64"), constant(0, "int64"))


def convolve(unit: Target, to_patch: Matrix, to_output: Matrix, places: Sequence[int]) -> Callable[..., int]:
    """Return the float32 kernel. Both numbers of channels are multiples of the lanes.

    `places` says where each position of a patch lies among the weights.
    """
    lanes, patch, square = unit.width // 4, len(to_patch), len(to_output)
    positions, transform_input, position_at = (
        patch * patch,
        transformer(to_patch, lanes),
        position_finder(places),
    )
    area, point_patch, point_square = square * square, square_pointer(patch), square_pointer(square)

    @traced
    def transform_output(source: Vec, goals: Vec, addends: Vec, channel: Vec, args: Record) -> Vec:
        """Return nonzero if a product is not finite. Each of them is a term of the first or the last row."""
        clip, probe = clipper(args.bounds, np.dtype("float32"), lanes), Memory.on_stack(np.float32, lanes)
        shift = Memory(args.bias, np.float32).load(channel, lanes)

        def turn(is_plain: bool) -> None:
            def store(i: int, j: Vec, value: Vec) -> None:
                if i in (0, square - 1):
                    probe.store(0, probe.load(0, lanes) + (value - value))
                total, at = value + shift, i * square + j
                total = total + 0 if is_plain else clip(total + pixel_at(addends, at).load(channel, lanes))
                pixel_at(goals, at).store(channel, total)

            sandwich(to_output, lanes, square_loader(source, args.products_step, patch, lanes), store)

        probe.store(0, constant(0, np.float32, lanes))
        is_plain = (args.residual == 0) & (args.bounds.low == -np.inf) & (args.bounds.high == np.inf)
        branch(is_plain, lambda: turn(True), lambda: turn(False))
        return (probe.load(0, lanes) != 0).bits()

    def kernel(args: Winograd, tile: int, scratch: int) -> int:
        x, y, grid, width = args.input, args.output, args.grid, args.width
        zeros, residual, not_finite, inner = args.zeros, args.residual, 0, x.channels
        down, across = (y.height + square - 1) // square, (y.width + square - 1) // square
        first = tile // grid.down_step % grid.downs * grid.rows
        count = min(grid.rows, args.patches - first)
        pixels, goals = scratch, scratch + 512
        addends, rows = goals + 8 * area * grid.rows, goals + 16 * area * grid.rows
        inputs = (rows + 8 * grid.rows + 63) & -64
        products = inputs + positions * args.inputs_step
        spill = products + positions * args.products_step  # takes what falls outside the image

        for row in short_range(grid.rows):
            words(rows)[row] = inputs + 4 * inner * min(row, count - 1)
        for row in range(count):
            image, place = divmod(first + row, down * across)
            top, left, at = place // across * square, place % across * square, 8 * area * row
            start, shape = (
                args.x + image * x.height * x.width * x.pixel_step,
                (x.height, x.width, x.pixel_step),
            )
            point_patch(pixels, start, top - args.pad_top, left - args.pad_left, shape, zeros)
            before = image * y.height * y.width
            point_square(
                goals + at,
                args.y + before * y.pixel_step,
                top,
                left,
                (y.height, y.width, y.pixel_step),
                spill,
            )
            if residual or row == 0:
                shape = (y.height if residual else 0, y.width, args.residual_step)
                point_square(addends + at, residual + before * args.residual_step, top, left, shape, zeros)
            for channel in range(0, inner, lanes):
                transform_input(pixels, channel, words(rows)[row], args.inputs_step, 0)

        first_panel = tile // grid.across_step % grid.acrosses * grid.panels
        share = (area * count + positions - 1) // positions
        for panel in range(first_panel, min(first_panel + grid.panels, (y.channels + width - 1) // width)):
            low, high = panel * width, min((panel + 1) * width, y.channels)
            for place in range(positions):
                # The pixels of the results arrive a few at each position, behind the products.
                for pixel in range(place * share, min((place + 1) * share, area * count)):
                    for line in short_range(4 * low, 4 * high, 64):
                        claim(words(goals)[pixel] + line)
                        if residual:
                            fetch_far(words(addends)[pixel] + line)
                position = position_at(place)
                k, goal = position * args.inputs_step // 4, products + position * args.products_step
                chunk = Chunk(
                    table=rows,
                    pitch=grid.rows,
                    taps=1,
                    first=k,
                    last=k + inner,
                    run_step=1,
                    weights=args.weights + panel * args.panel_step + 4 * place * inner * width,
                    weight_step=4 * width,
                )
                out = Block(address=goal, step=4 * width, rows=count, columns=width)
                _multiply(args.strips, chunk, Term(address=zeros, step=0), out, 0, 0)
            for row in range(count):
                at = 8 * area * row
                for channel in range(low, high, lanes):
                    source = products + 4 * (row * width + channel - low)
                    not_finite |= transform_output(
                        source, goals + at, addends + (at if residual else 0), channel, args
                    )
                if args.activation:
                    place = (first + row) % (down * across)
                    top, left = place // across * square, place % across * square
                    for i in short_range(min(square, y.height - top)):
                        line = words(goals + at)[i * square] + 4 * low
                        activate(args.activation, line, y.pixel_step, min(square, y.width - left), high - low)
        # The transforms spread an infinity or a NaN over a whole square, and turn infinities into NaN.
        return args.is_checked if not_finite else 0

    return kernel


def transform_filters(
    unit: Target, to_filter: Matrix, places: Sequence[int], is_scaled: bool
) -> Callable[..., int]:
    """Return the float32 kernel. `outer` is a multiple of the lanes.

    If it scales the filters, it gives 1 where a product is out of range, but writes all.
    """
    lanes, patch, position_at, publish = (
        unit.width // 4,
        len(to_filter),
        position_finder(places),
        publisher(unit.width),
    )

    @traced
    def transform(args: Record, source: Vec, factors: Vec, goal: Vec, step: Vec) -> Vec:
        """Return the lanes that were out of range."""
        (odd := Memory.on_stack(np.dtype("int64"), 1)).store(0, constant(0, "int64"))

        def load(i: Vec, j: int) -> Vec:
            start = Memory(source, np.float32).skip(i * args.down_step + j * args.across_step)
            weights = start.gather(constant(0, "int64"), args.outer_step, lanes, constant(lanes, "int64"))
            if not is_scaled:
                return weights
            product = weights * Memory(factors, np.float32).load(0, lanes)
            odd.store(0, odd[0] | is_out_of_range(weights, product).bits())
            return product

        def store(i: int, j: Vec, value: Vec) -> None:
            Memory(goal + (i * patch + j) * step, np.float32).store(0, value)

        sandwich(to_filter, lanes, load, store)
        return odd[0]

    @helper
    def transform_block(args: WinogradFilters, block: int, scratch: int) -> int:
        inner, width, step, is_odd = args.inner, args.width, args.position_step, 0
        panel, low = divmod(block, (inner + args.tile_inner - 1) // args.tile_inner)
        low *= args.tile_inner
        count = min(args.tile_inner, inner - low)
        for column in range(0, width, lanes):
            first = min(panel * width + column, args.outer - lanes)  # no result of the excess is used
            for row in range(count):
                source = args.x + 4 * (first * args.outer_step + (low + row) * args.inner_step)
                for lane in range(lanes):
                    fetch(source + 4 * (lane * args.outer_step + _FILTERS_AHEAD * args.inner_step))
                goal = scratch + 4 * (row * width + column)
                is_odd |= transform(args, source, args.factors + 4 * first, goal, step)
        # By way of scratch, since writing so many streams at once to memory that is not cached is slow.
        for place in range(patch * patch):
            goal = args.y + 4 * ((panel * patch * patch + place) * inner + low) * width
            publish(scratch + position_at(place) * step, goal, 4 * count * width, args.streams)
        return is_odd

    def kernel(args: WinogradFilters, tile: int, scratch: int) -> int:
        is_odd = 0
        for block in range(tile * args.tile_blocks, (tile + 1) * args.tile_blocks):
            is_odd |= transform_block(args, block, scratch)
        return 1 if is_odd else 0

    return kernel


def filter_gradient(
    unit: Target, to_patch: Matrix, from_output: Matrix, from_filter: Matrix
) -> Callable[..., int]:
    """Return the float32 kernel. Both numbers of channels are multiples of the lanes.

    Each position has in scratch a row of the input's channels for each patch, then the same of the output's,
    then its sums as `[panel, channel, width]`.
    """
    lanes, patch, square = unit.width // 4, len(to_patch), len(from_output[0])
    transform_input, transform_output = (transformer(m, lanes, fresh=square) for m in (to_patch, from_output))
    point_patch, point_square = square_pointer(patch), square_pointer(square)

    @traced
    def to_taps(sums: Vec, step: Vec, goal: Vec, outer: Vec) -> None:
        def store(i: int, j: Vec, value: Vec) -> None:
            Memory(goal, np.float32).store((3 * i + j) * outer, value)

        sandwich(from_filter, lanes, square_loader(sums, step, patch, lanes), store)

    def kernel(args: WinogradGradient, tile: int, scratch: int) -> int:
        x, g, width, step, zeros = args.input, args.output, args.width, args.position_step, args.zeros
        rest, low_column = divmod(tile, (g.channels + args.outer_block - 1) // args.outer_block)
        part, low_row = divmod(rest, (x.channels + args.inner_block - 1) // args.inner_block)
        low_row, low_column = low_row * args.inner_block, low_column * args.outer_block
        rows, columns = (
            min(args.inner_block, x.channels - low_row),
            min(args.outer_block, g.channels - low_column),
        )
        pixels, table, inputs = scratch, scratch + 512, scratch + 2048
        outputs = inputs + 4 * args.chunk * args.inner_block
        sums = outputs + 4 * args.chunk * args.outer_block
        pitch, panels = (rows + args.height - 1) // args.height * args.height, (columns + width - 1) // width
        for row in range(pitch):
            words(table)[row] = inputs + 4 * min(row, rows - 1)

        down, across = (g.height + square - 1) // square, (g.width + square - 1) // square
        first = args.patches * part // args.parts
        total = args.patches * (part + 1) // args.parts - first
        chunks = max(1, (total + args.chunk - 1) // args.chunk)
        for number in range(chunks):
            count = total * (number + 1) // chunks - total * number // chunks
            for n in range(count):
                image, place = divmod(first + n, down * across)
                top, left = place // across * square, place % across * square
                start = args.x + image * x.height * x.width * x.pixel_step + 4 * low_row
                shape = (x.height, x.width, x.pixel_step)
                point_patch(pixels, start, top - args.pad_top, left - args.pad_left, shape, zeros)
                for channel in range(0, rows, lanes):
                    transform_input(
                        pixels, channel, inputs + 4 * n * args.inner_block, step, square * x.pixel_step
                    )
                start = args.g + image * g.height * g.width * g.pixel_step + 4 * low_column
                point_square(pixels, start, top, left, (g.height, g.width, g.pixel_step), zeros)
                for channel in range(0, columns, lanes):
                    transform_output(
                        pixels, channel, outputs + 4 * n * args.outer_block, step, square * g.pixel_step
                    )
            first += count
            # The products at one position prefetch all of the next.
            ahead_step = min(64, step // max(1, panels * count * pitch // args.height) + 1)
            for position in range(patch * patch):
                k = position * step // (4 * args.inner_block)
                for panel in range(panels):
                    weights = outputs + position * step + 4 * panel * width
                    goal = sums + position * step + 4 * panel * args.inner_block * width
                    chunk = Chunk(
                        table=table, pitch=pitch, taps=1, first=k, last=k + count, run_step=args.inner_block,
                        weights=weights, weight_step=4 * args.outer_block,
                    )  # fmt: skip
                    begin = Term(address=goal if number else zeros, step=4 * width if number else 0)
                    out = Block(address=goal, step=4 * width, rows=rows, columns=width)
                    ahead = inputs + (position + 1) * step + panel * step // panels
                    _multiply(args.strips, chunk, begin, out, ahead, ahead_step)
        for row in range(rows):
            goal = args.y + 4 * ((part * x.channels + low_row + row) * 9 * g.channels + low_column)
            for column in range(0, columns, lanes):
                at = (column // width * args.inner_block + row) * width + column % width
                to_taps(sums + 4 * at, step, goal + 4 * column, g.channels)
        return 0

    return kernel


@helper
def _point_along(
    table: list[int], count: int, line: int, first: int, shape: Sequence[int], outside: int
) -> None:
    """Fill `table` with the address of each pixel of a patch of a line, or with `outside`."""
    length, gap, step = shape
    for i in range(count):
        place = first + i * gap
        table[i] = line + place * step if (place >= 0) & (place < length) else outside


def convolve_lines(unit: Target, to_patch: Matrix, to_output: Matrix) -> Callable[..., int]:
    """Return the float32 kernel for one axis. Both numbers of channels are multiples of the lanes."""
    lanes, positions, outputs = unit.width // 4, len(to_patch), len(to_output)

    def pixels_at(table: Vec, count: int) -> list[Memory]:
        return [Memory(Memory(table, "int64")[number], np.float32) for number in range(count)]

    @traced
    def transform_input(table: Vec, channel: Vec, goal: Vec, step: Vec) -> None:
        patch = [pixel.load(channel, lanes) for pixel in pixels_at(table, positions)]
        for position, factors in enumerate(to_patch):
            Memory(goal + position * step, np.float32).store(channel, combine(factors, patch))

    @traced
    def transform_output(source: Vec, goals: Vec, addends: Vec, channel: Vec, bias: Vec, args: Record) -> Vec:
        """Return nonzero if a product is not finite. Each of them is a term of one end at least."""
        clip, shift = (
            clipper(args.bounds, np.dtype("float32"), lanes),
            Memory(bias, np.float32).load(channel, lanes),
        )
        products = [
            Memory(source + n * args.products_step, np.float32).load(0, lanes) for n in range(positions)
        ]
        sums = [combine(factors, products) for factors in to_output]
        totals = [
            x + shift + pixel.load(channel, lanes)
            for x, pixel in zip(sums, pixels_at(addends, outputs), strict=True)
        ]
        for total, pixel in zip(totals, pixels_at(goals, outputs), strict=True):
            pixel.store(channel, clip(total))
        probe = sums[0] + sums[-1]
        return (probe - probe != 0).bits()

    def kernel(args: WinogradLines, tile: int, scratch: int) -> int:
        x, y, grid, width, gap = args.input, args.output, args.grid, args.width, args.dilation
        zeros, not_finite, inner, line = args.zeros, 0, x.channels, tile // (grid.downs * grid.acrosses)
        first = tile // grid.down_step % grid.downs * grid.rows
        count = min(grid.rows, args.patches - first)
        pixels, addends, rows = scratch, scratch + 64, scratch + 128
        inputs = rows + (8 * args.pieces * grid.rows + 63) // 64 * 64
        products = inputs + positions * args.inputs_step
        spill = products + positions * args.products_step  # takes what falls outside the line

        for piece in range(args.pieces):
            for row in short_range(grid.rows):
                words(rows)[piece * grid.rows + row] = inputs + 4 * inner * (
                    min(row, count - 1) + piece * gap
                )
        origin, origin_phase = first // gap * gap * outputs, first % gap
        start, phase, source = origin - args.padding, origin_phase, args.x + line * x.width * x.pixel_step
        for row in range(count + (args.pieces - 1) * gap):
            _point_along(words(pixels), positions, source, start + phase, (x.width, gap, x.pixel_step), zeros)
            for channel in range(0, inner, lanes):
                transform_input(pixels, channel, inputs + 4 * inner * row, args.inputs_step)
            start, phase = (start, phase + 1) if phase + 1 < gap else (start + outputs * gap, 0)

        # The products of several panels are transformed together, so that each pixel is visited once.
        first_panel = tile // grid.across_step % grid.acrosses * grid.panels
        last_panel = min(first_panel + grid.panels, (y.channels + width - 1) // width)
        for low in range(first_panel, last_panel, args.group):
            high, row_bytes = min(low + args.group, last_panel), 4 * args.group * width
            for panel in range(low, high):
                for position in range(positions):
                    k = position * args.inputs_step // 4
                    weights = args.weights + 4 * (panel * positions + position) * args.pieces * inner * width
                    chunk = Chunk(
                        table=rows, pitch=grid.rows, taps=args.pieces, first=k, last=k + inner, run_step=1,
                        weights=weights, weight_step=4 * width,
                    )  # fmt: skip
                    goal = products + position * args.products_step + 4 * (panel - low) * width
                    out = Block(address=goal, step=row_bytes, rows=count, columns=width)
                    _multiply(args.strips, chunk, Term(address=zeros, step=0), out, 0, 0)
            offset, columns = 4 * low * width, min(high * width, y.channels) - low * width
            result = args.y + line * y.width * y.pixel_step + offset
            residual = args.residual + line * y.width * args.residual_step + offset
            start, phase, added = (
                origin,
                origin_phase,
                (y.width if args.residual else 0, gap, args.residual_step),
            )
            for row in range(count):
                _point_along(
                    words(pixels), outputs, result, start + phase, (y.width, gap, y.pixel_step), spill
                )
                _point_along(words(addends), outputs, residual, start + phase, added, zeros)
                for channel in range(0, columns, lanes):
                    source = products + row * row_bytes + 4 * channel
                    not_finite |= transform_output(source, pixels, addends, channel, args.bias + offset, args)
                if args.activation and start + phase < y.width:
                    inside = min(outputs, (y.width - start - phase + gap - 1) // gap)
                    activate(args.activation, words(pixels)[0], gap * y.pixel_step, inside, columns)
                start, phase = (start, phase + 1) if phase + 1 < gap else (start + outputs * gap, 0)
        return args.is_checked if not_finite else 0

    return kernel
