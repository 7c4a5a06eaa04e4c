"""Single rows in low precision: widening those of a packed matrix, and rounding activations."""

import functools
from collections.abc import Callable

from ...arguments.packed import PackedRows, RoundRows
from ...dsl.memory import Memory
from ...dsl.record import Record
from ...dsl.simd import Vec, branch, constant, intrinsic, where
from ...dsl.trace import traced, words
from ...jit.target import Target
from ...weight_formats import FORMATS, GROUP, GROUP_BYTES, LARGEST_CODE, PANEL, SMALLEST

_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in a float's low bits


def take(unit: Target, format_name: str, scale_dtype: str | None) -> Callable[..., int]:
    """Return the kernel for `y[i] = weights[indices[i]]`. It returns 1 for an index out of range."""
    format = FORMATS[format_name]
    count = len(format.places)

    @traced
    def widen(args: Record, row: Vec, line: Vec, goal: Vec) -> None:
        layout, panel, lane, k = args.layout, row // PANEL, row % PANEL, line * count
        lanes = Memory(args.codes, format.lane)[(panel * layout.lines + line) * PANEL + lane].splat(count)
        scale = zero = None
        if scale_dtype:
            at = (panel * layout.blocks + (k >> layout.block_shift)) * PANEL + lane
            scale = Memory(layout.scales, scale_dtype)[at].astype("float32")
            zero = branch(
                layout.zeros == 0,
                lambda: constant(format.zero or 0, "int32"),
                lambda: Memory(layout.zeros, "uint8")[at].astype("int32"),
            )
        weights = format.weights(lanes, constant(format.places, format.lane), scale, zero)
        Memory(args.y, "float32").store(goal * args.depth + k, weights, args.depth - k)

    def kernel(args: PackedRows, tile: int, scratch: int) -> int:
        for goal in range(tile * args.tile_rows, min((tile + 1) * args.tile_rows, args.rows)):
            row = words(args.indices)[goal] if args.indices else goal
            if row < -args.size or row >= args.size:
                return 1
            for line in range((args.depth + count - 1) // count):
                widen(args, row + args.size if row < 0 else row, line, goal)
        return 0

    return kernel


def round_rows(unit: Target) -> Callable[..., int]:
    """Return the kernel that gives each group its codes, scale and sum, as the op `round_to_int8` defines."""
    larger = functools.partial(intrinsic, "smax")  # on the bits of magnitudes, so that NaN wins

    @traced
    def round_group(source: Vec, count: Vec, goal: Vec) -> None:
        x = Memory(source, "float32").load(0, GROUP, count)
        pairs = x + x[[lane ^ 1 for lane in range(GROUP)]]
        largest = larger(abs(x).view("int32"), abs(pairs).view("int32")).fold(larger).view("float32")
        inverse = where(largest >= SMALLEST, LARGEST_CODE / largest, 0)
        codes = (x * inverse + _ROUNDER).view("int32") - constant(_ROUNDER, "float32").view("int32")
        Memory(goal, "int8").store(0, intrinsic("smin", larger(codes, -128), 127))  # which is one instruction
        Memory(goal + GROUP, "float32")[0] = largest / LARGEST_CODE + largest * 0  # NaN for an infinity
        Memory(goal + GROUP, "int32")[1] = -codes.fold(Vec.__add__)

    def kernel(args: RoundRows, tile: int, scratch: int) -> int:
        depth, groups = args.depth, (args.depth + GROUP - 1) // GROUP
        for row in range(tile * args.tile_rows, min((tile + 1) * args.tile_rows, args.rows)):
            for group in range(groups):
                k, goal = group * GROUP, args.y + (row * groups + group) * GROUP_BYTES
                round_group(args.x + 4 * (row * depth + k), depth - k, goal)
        return 0

    return kernel
