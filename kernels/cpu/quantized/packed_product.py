"""Products with packed weights, which are widened to float32 or meet rounded activations as bytes.

Each result adds its terms in order along the depth, so no shape of tile changes a bit.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ...arguments.packed import PackedProduct
from ...dsl.blocks import loop, when
from ...dsl.byte_dots import ByteDots
from ...dsl.memory import Memory
from ...dsl.record import Record
from ...dsl.simd import Vec, constant, fma, smaller
from ...dsl.trace import traced
from ...jit.target import Target
from ...weight_formats import FORMATS, GROUP, GROUP_BYTES, LARGEST_CODE, PANEL, WeightFormat
from ..epilogue import activate, clipper

_FLOAT = np.dtype("float32")
_AHEAD = 1024  # bytes between a load and its prefetch, when one row streams through the weights
_PASSES = 4  # strips of rows that share the prefetching of the next panels


class _Kind(NamedTuple):
    """What a kernel is made for. `dtypes` are those of the scales and the zeros, as far as there are any."""

    unit: Target
    format: WeightFormat
    dtypes: Sequence[str]
    is_rounded: bool

    @property
    def lanes(self) -> int:
        return self.unit.lanes(_FLOAT)

    @property
    def stride(self) -> int:
        """The places along the depth that one step of the inner loop takes."""
        return GROUP if self.is_rounded else len(self.format.places)

    @property
    def step_bytes(self) -> int:
        """The bytes of a panel's codes that such a step reads."""
        return PANEL * self.stride * self.format.bits // 8


class _Columns:
    """One register's share of a panel, while a kernel is traced."""

    def __init__(self, kind: _Kind, args: Record, panel: Vec, lane: int) -> None:
        self.kind, self.first, layout = kind, panel * PANEL + lane, args.layout
        self.codes = Memory(args.weights, kind.format.lane).skip(panel * layout.lines * PANEL + lane)
        addresses = zip((layout.scales, layout.zeros), kind.dtypes, strict=False)
        self._factors = [Memory(*pair).skip(panel * layout.blocks * PANEL + lane) for pair in addresses]
        self._shift = layout.block_shift

    def line(self, number: Vec) -> Vec:
        return self.codes.load(number * PANEL, self.kind.lanes)

    def scale_and_zero(self, k: Vec) -> tuple[Vec | None, Vec | int | None]:
        """Return those of the block that holds place `k` along the depth."""
        loaded = [memory.load((k >> self._shift) * PANEL, self.kind.lanes) for memory in self._factors]
        zero = loaded[1].astype("int32") if len(loaded) > 1 else self.kind.format.zero
        return loaded[0].astype(_FLOAT) if loaded else None, zero

    def prefetch(self, step: Vec) -> None:
        """Ask for what the whole panel will read in this step."""
        for line in range(0, self.kind.step_bytes, 64):
            Memory(self.codes.address, "uint8").prefetch(step * self.kind.step_bytes + line)
        for memory in self._factors:
            memory.prefetch((step * self.kind.stride >> self._shift) * PANEL)

    def widened(self, line: Vec) -> list[Callable[[], Vec]]:
        """Return what gives the weights at each place of a line. Made one by one, they need few registers."""
        format, lanes = self.kind.format, self.line(line)
        factors = self.scale_and_zero(line * len(format.places))
        return [functools.partial(format.weights, lanes, place, *factors) for place in format.places]


def _columns(kind: _Kind, args: Record, panel: Vec, apart: Vec, last: Vec, width: int) -> list[_Columns]:
    """Return the shares of `width` panels that are `apart` from each other. One past `last` repeats that."""
    panels = [smaller(panel + number * apart, last) for number in range(width)]
    return [_Columns(kind, args, each, lane) for each in panels for lane in range(0, PANEL, kind.lanes)]


def _add_terms(sums: Sequence[Vec], rows: Sequence[Vec], k: Vec, weights: Sequence[Vec]) -> list[Vec]:
    factors = [x for row in rows for x in [Memory(row, _FLOAT)[k]] * len(weights)]
    return list(map(fma, [*weights] * len(rows), factors, sums))


def _add_group(
    kind: _Kind, sums: Memory, rows: Sequence[Vec], columns: Sequence[_Columns], group: Vec
) -> None:
    """Add the terms of one group of rounded activations. Its exact dot products fill the registers."""
    format, lanes, quads = kind.format, kind.lanes, GROUP // 4
    records = [Memory(row + group * GROUP_BYTES, "int32") for row in rows]
    largest_pair, zero = format.highest * (LARGEST_CODE + 1), constant(0, "int32", lanes)
    dots = [ByteDots(kind.unit, zero, largest_pair) for _ in range(len(rows) * len(columns))]
    lines = GROUP // len(format.places)
    for line in range(lines):
        by_column = [format.quads(each.line(group * lines + line)) for each in columns]
        for quad, weights in enumerate(zip(*by_column, strict=True), line * quads // lines):
            for r, record in enumerate(records):
                x = record[quad].splat(lanes)
                for c, weight in enumerate(weights, r * len(columns)):
                    dots[c].add(weight, x)
                    dots[c].settle()
    factors = [each.scale_and_zero(group * GROUP) for each in columns]
    for r, record in enumerate(records):
        own_scale, minus_sum = Memory(record.address, _FLOAT)[quads], record[quads + 1].splat(lanes)
        for c, (scale, zero_code) in enumerate(factors, r * len(columns)):
            total = (dots[c].total() + minus_sum * zero_code).astype(_FLOAT)
            sums.store(c * lanes, fma(total, scale * own_scale, sums.load(c * lanes, lanes)))


def _finish(args: Record, sums: Sequence[Vec], places: Sequence[tuple[Vec, Vec]]) -> None:
    """Add the bias and the residual to the sums of these rows and columns, clip them, and store them."""
    lanes = sums[0].lanes

    def add(address: Vec, row_step: Vec | int, *before: Vec) -> list[Vec]:
        return [
            total + Memory(address, _FLOAT).load(row * row_step + column, lanes, args.columns - column)
            for total, (row, column) in zip(before, places, strict=True)
        ]

    sums = when(args.bias != 0, functools.partial(add, args.bias, 0), sums)
    sums = when(args.residual != 0, functools.partial(add, args.residual, args.columns), sums)
    clip = clipper(args.bounds, _FLOAT, lanes)
    for total, (row, column) in zip(sums, places, strict=True):
        Memory(args.y, _FLOAT).store(row * args.columns + column, clip(total), args.columns - column)


def _widener(kind: _Kind, width: int) -> Callable[..., None]:
    """Return the code that writes `width` panels to scratch as float32 `[k, column]`."""

    def widen(args: Record, panel: Vec, last: Vec, scratch: Vec) -> None:
        columns = _columns(kind, args, panel, constant(1, "int64"), last, width)

        def step(line: Vec) -> None:
            for c, each in enumerate(columns):
                for k, weights in enumerate(each.widened(line)):
                    at = (line * kind.stride + k) * width * PANEL + c * kind.lanes
                    Memory(scratch, _FLOAT).store(at, weights())

        loop(args.depth // kind.stride, 1, step)

    return traced(widen)


def _tile(kind: _Kind, height: int, width: int, is_widened: bool) -> Callable[..., None]:
    """Return the code for `height` rows and `width` panels, which may have been widened into scratch.

    A single row prefetches its own panels. Several prefetch their share of the next ones, from `ahead` on.
    """
    lanes, step_bytes = kind.lanes, kind.step_bytes
    starts = range(0, height * width * PANEL, lanes)

    def tile(args: Record, row: Vec, panel: Vec, apart: Vec, last: Vec, ahead: Vec, scratch: Vec) -> None:
        columns, spare = _columns(kind, args, panel, apart, last, width), Memory(scratch, _FLOAT)
        rows, zero = [args.x + (row + r) * args.x_step for r in range(height)], constant(0, _FLOAT, lanes)

        def prefetch(step: Vec) -> None:
            if height > 1:
                for line in range(0, width * step_bytes // _PASSES, 64):
                    Memory(ahead, "uint8").prefetch(step * (width * step_bytes // _PASSES) + line, locality=2)
                return
            for each in columns[:: PANEL // lanes]:
                each.prefetch(step + _AHEAD // step_bytes)

        def add_group(group: Vec) -> None:
            prefetch(group)
            _add_group(kind, spare, rows, columns, group)

        def add_line(line: Vec, *before: Vec) -> list[Vec]:
            prefetch(line)
            sums, by_column = list(before), [] if is_widened else [each.widened(line) for each in columns]
            for offset in range(kind.stride):
                k = line * kind.stride + offset
                if is_widened:
                    weights = [spare.load(k * width * PANEL + at, lanes) for at in starts[: len(columns)]]
                else:
                    weights = [each[offset]() for each in by_column]
                sums = _add_terms(sums, rows, k, weights)
            return sums

        if kind.is_rounded:
            for start in starts:
                spare.store(start, zero)
            loop(args.depth // GROUP, 1, add_group)
            sums = [spare.load(start, lanes) for start in starts]
        else:
            sums = loop(args.depth // kind.stride, 1, add_line, [zero] * len(starts))
        _finish(args, sums, [(row + r, each.first) for r in range(height) for each in columns])

    return traced(tile)


def product(
    unit: Target, format_name: str, dtypes: Sequence[str], is_rounded: bool, sides: tuple[int, int, int]
) -> Callable[..., int]:
    """Return the kernel for `y = x @ weights.T + bias + residual`, then the epilogue.

    With `height, width, streams = sides`, rows go `height` at a time through `width` panels. A last strip
    overlaps the one before, unless its rows are so few that they go singly, through `streams` panels.
    """
    kind, (height, width, streams) = _Kind(unit, FORMATS[format_name], dtypes, is_rounded), sides
    is_widened = bool(dtypes) and not is_rounded  # integers take too long to widen for each strip
    widen = _widener(kind, width) if is_widened else traced(lambda args, panel, last, scratch: None)
    tall, single = _tile(kind, height, width, is_widened), _tile(kind, 1, streams, False)
    line_bytes, most_singles = PANEL * kind.format.lane.itemsize, 1 if is_widened else height // 2

    def kernel(args: PackedProduct, tile: int, scratch: int) -> int:
        across, down = divmod(tile, args.downs)
        top, bottom = args.rows * down // args.downs, args.rows * (down + 1) // args.downs
        first = across * args.tile_panels
        end = min(first + args.tile_panels, (args.columns + PANEL - 1) // PANEL)
        left = (bottom - top) % height
        singles = bottom - left if left <= most_singles or bottom - top < height else bottom
        panel_bytes = args.layout.lines * line_bytes
        for panel in range(first, end if singles > top else first, width):
            widen(args, panel, end - 1, scratch)
            for strip in range((singles - top + height - 1) // height):
                row, turn = top + strip * height, min(strip, _PASSES - 1)
                ahead = (panel + width) * panel_bytes + turn * width * panel_bytes // _PASSES
                tall(args, min(row, singles - height), panel, 1, end - 1, args.weights + ahead, scratch)
        apart = (end - first + streams - 1) // streams
        for panel in range(first, first + apart):
            for row in range(singles, bottom):
                single(args, row, panel, apart, end - 1, 0, scratch)
        if args.activation:
            count = min(end * PANEL, args.columns) - first * PANEL
            corner = args.y + 4 * (top * args.columns + first * PANEL)
            activate(args.activation, corner, 4 * args.columns, bottom - top, count)
        return 0

    return kernel
