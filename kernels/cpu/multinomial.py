"""Turning uniform numbers into categories. Each kernel overwrites a float64 in [0, 1) with its int64 pick.

A leaf is 16 adjacent weights, summed in float64. A draw finds its leaf, through a tree of sums or a guide
table, and then its weight within the leaf. Vectors have 16 lanes on every processor, so sums round alike.

A negative weight is read as NaN, so every bad row has a total that is zero or not finite. The kernels then
return 1, and `check_weights` works out the error.
"""

import math
import operator
from collections.abc import Callable

import numpy as np

from ..arguments.random import Descend, LookUp, SumLeaves, Tabulate
from ..arguments.tree_layout import FAN, LOOK_UP_BATCH, TABLE_HEAD, TABLE_TAIL, TableHead
from ..dsl.memory import Memory, repeat
from ..dsl.record import Record
from ..dsl.simd import Vec, constant, intrinsic, leading_zeros, shuffle, smaller, trailing_zeros, where
from ..dsl.trace import helper, pointer_to, traced, words
from ..jit.target import Target

# float64 weights are multiplied by 1 / _RESCALE, 1 or _RESCALE, whichever puts their total in this range.
# Then no sum overflows, and no fraction of the total is subnormal. Narrower floats are always in range.
SMALLEST, LARGEST, _RESCALE = 2.0**-900, 2.0**900, 2.0**200

_floats, _masks = pointer_to("float64"), pointer_to("uint16")


def _shifted(x: Vec, lanes: int) -> Vec:
    """Move the lanes up, with zeros coming in."""
    return shuffle(constant(0, x.dtype, FAN), x, range(FAN - lanes, 2 * FAN - lanes))


@traced
def _choose(weights: Vec, target: Vec) -> tuple[Vec, Vec]:
    """Return the lane whose share of the running sum holds `target`, and how far into the share that is.

    Whatever rounding did to `target` or the sums, the lane's weight is positive if any is.
    """
    running = weights
    for distance in (1, 2, 4, 8):
        running = running + _shifted(running, distance)
    positive = (weights > 0).bits()
    first_past = trailing_zeros((running > target).bits() & positive)
    lane = smaller(first_past, 63 - leading_zeros(positive | 1))
    return lane, target - _shifted(running, 1)[lane]


@traced
def _total(weights: Vec) -> Vec:
    return weights.fold(operator.add)


@traced
def _without(weights: Vec, taken: Vec) -> Vec:
    """Zero the lanes whose bits are set in `taken`."""
    return where((constant([1 << lane for lane in range(FAN)], "uint16") & taken) == 0, weights, 0.0)


@traced
def _children(level: Vec, count: Vec, parent: Vec) -> Vec:
    return Memory(level, "float64").load(parent * FAN, FAN, count - parent * FAN)


@traced
def _replace_child(level: Vec, count: Vec, child: Vec, value: Vec) -> Vec:
    """Store one sum, and return its parent's. That is summed afresh, as subtraction leaves residues."""
    first = child & -FAN
    siblings = Memory(level, "float64").load(first, FAN, count - first)
    Memory(level, "float64")[child] = value
    return where(constant(range(FAN), "int64") == child - first, value, siblings).fold(operator.add)


def next_scale(total: Vec, scale: Vec) -> Vec:
    """Return the scale to try after one that gave a total out of range, or 0 if the row is bad."""
    larger = where((total < SMALLEST) & (scale < _RESCALE), scale * _RESCALE, 0.0)
    return where((total > LARGEST) & (scale == 1), scale / _RESCALE, larger)


_next_scale = traced(next_scale)


def widened(weights: Vec, scale: Vec) -> Vec:
    """Return weights as float64, with NaN for negative ones. Only those that were float64 are scaled."""
    if weights.dtype == np.float64:
        return where(weights < 0, math.nan, weights) * scale
    weights = weights.astype("float32")
    return where(weights < 0, math.nan, weights).astype("float64")


def _leaf_reader(dtype: str) -> Callable[..., Vec]:
    @traced
    def read(row: Vec, size: Vec, leaf: Vec, scale: Vec) -> Vec:
        return widened(Memory(row, dtype).load(leaf * FAN, FAN, size - leaf * FAN), scale)

    return read


def _totals(vectors: list[Vec]) -> Vec:
    """Return `_total` of each of 8 vectors, with the same rounding. They share the shuffles."""
    vectors = [x[:8] + x[8:] for x in vectors]
    for half in (4, 2, 1):
        low = [lane for lane in range(16) if not lane & half]
        high = [lane + half for lane in low]
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [shuffle(a, b, low) + shuffle(a, b, high) for a, b in pairs]
    return vectors[0]


def _leaf_summer(dtype: str) -> Callable[..., None]:
    """Return a function that stores the sums of a row's leaves from `first` up to `end`."""

    @traced
    def add_up(row: Vec, size: Vec, first: Vec, end: Vec, scale: Vec, sums: Memory) -> None:
        weights = Memory(row, dtype)
        eights = intrinsic("smax", (smaller(end, size // FAN) - first) // 8, 0)

        def eight(number: Vec) -> None:
            leaf = first + 8 * number
            sums.store(leaf, _totals([widened(weights.load((leaf + i) * FAN, FAN), scale) for i in range(8)]))

        def one(number: Vec) -> None:
            leaf = first + 8 * eights + number
            sums[leaf] = widened(weights.load(leaf * FAN, FAN, size - leaf * FAN), scale).fold(operator.add)

        repeat(eights, eight)
        repeat(end - first - 8 * eights, one)

    return add_up


def sum_leaves(unit: Target, dtype: str) -> Callable[..., int]:
    """Return the kernel that sums leaves on many threads. Its tiles run on from one row to the next."""
    add_up = _leaf_summer(dtype)

    def kernel(args: SumLeaves, tile: int, scratch: int) -> int:
        row, first = divmod(tile * args.tile_leaves, args.leaves)
        left = args.tile_leaves
        while left and row < args.rows:
            end, sums = min(first + left, args.leaves), _floats(args.sums + row * args.sums_step)
            add_up(args.weights + row * args.row_step, args.size, first, end, 1.0, sums)
            row, first, left = row + 1, 0, left - (end - first)
        return 0

    return kernel


def descend(unit: Target, dtype: str, replacement: bool) -> Callable[..., int]:
    """Return the kernel that builds a tree of sums for each row and draws by walking down it."""
    read, add_up = _leaf_reader(dtype), _leaf_summer(dtype)
    depletes, rescales = not replacement, dtype == "float64"
    masks = depletes and rescales  # only a change of scale sums the leaves again after a draw

    def kernel(args: Descend, tile: int, scratch: int) -> int:
        size, leaves, levels, top = args.size, args.leaves, args.levels, len(args.levels) - 1
        for index in range(tile * args.tile_rows, min((tile + 1) * args.tile_rows, args.rows)):
            row = args.weights + index * args.row_step
            tree = args.trees + index * args.tree_bytes if args.trees else scratch
            taken = _masks(tree + args.taken_offset)
            if depletes:
                for leaf in range(leaves):
                    taken[leaf] = 0
            scale, total, summed = 1.0, 0.0, args.trees != 0
            built = False
            for draw in range(index * args.draws, (index + 1) * args.draws):
                while not SMALLEST <= total <= LARGEST:
                    if built:
                        scale = _next_scale(total, scale)
                        if scale == 0 or not rescales:
                            return 1
                    if not summed:
                        add_up(row, size, 0, leaves, scale, _floats(tree))
                    if masks and built:
                        for leaf in range(leaves):
                            _floats(tree)[leaf] = _total(_without(read(row, size, leaf, scale), taken[leaf]))
                    for level in range(top):
                        below, count = tree + levels[level].offset, levels[level].count
                        above = _floats(tree + levels[level + 1].offset)
                        for parent in range(levels[level + 1].count):
                            above[parent] = _total(_children(below, count, parent))
                    total, built, summed = _floats(tree + levels[top].offset)[0], True, False

                node, target = 0, _floats(args.out)[draw] * total
                for level in range(top - 1, -1, -1):
                    sums = _children(tree + levels[level].offset, levels[level].count, node)
                    lane, target = _choose(sums, target)
                    node = node * FAN + lane
                part = read(row, size, node, scale)
                lane, target = _choose(_without(part, taken[node]) if depletes else part, target)
                words(args.out)[draw] = node * FAN + lane

                if depletes:
                    taken[node] |= 1 << lane
                    total = _total(_without(part, taken[node]))
                    for level in range(top):
                        total = _replace_child(tree + levels[level].offset, levels[level].count, node, total)
                        node //= FAN
        return 0

    return kernel


@traced
def _table(args: Record, index: Vec) -> tuple[Record, Memory, Memory]:
    """Return the head, the running sums and the guide of one row."""
    table = args.tables + 8 * index * (TABLE_HEAD + args.leaves + TABLE_TAIL)
    guide = args.guides + 8 * index * (args.leaves + 2)
    return Record(TableHead, table), Memory(table + 8 * TABLE_HEAD, "float64"), Memory(guide, "int64")


@traced
def _slot(position: Vec, density: Vec) -> Vec:
    """Return a position's slot of the guide. It never falls as the position rises."""
    return (position * density).astype("int64")


def tabulate(unit: Target, dtype: str) -> Callable[..., int]:
    """Return the kernel that turns each row's leaf sums into running sums, and writes its guide.

    `guide[s]` counts the leaves that end before slot `s`, so a search in that slot may skip them.
    """
    add_up, rescales = _leaf_summer(dtype), dtype == "float64"

    @helper
    def accumulate(sums: list[float], leaves: int) -> float:
        total = 0.0
        for leaf in range(leaves):
            total += sums[leaf]
            sums[leaf] = total
        return total

    def kernel(args: Tabulate, tile: int, scratch: int) -> int:
        leaves = args.leaves
        for index in range(tile * args.tile_rows, min((tile + 1) * args.tile_rows, args.rows)):
            head, sums, guide = _table(args, index)
            scale, total = 1.0, accumulate(sums, leaves)
            while not SMALLEST <= total <= LARGEST:
                scale = _next_scale(total, scale)
                if scale == 0 or not rescales:
                    return 1
                add_up(args.weights + index * args.row_step, args.size, 0, leaves, scale, sums)
                total = accumulate(sums, leaves)
            density = leaves / total
            head.scale, head.density, head.zero = scale, density, 0.0
            for i in range(TABLE_TAIL):
                sums[leaves + i] = math.inf
            for slot in range(leaves + 2):
                guide[slot] = 0
            for leaf in range(leaves):
                guide[_slot(sums[leaf], density) + 1] = leaf + 1
            passed = 0
            for slot in range(leaves + 2):
                passed = max(passed, guide[slot])
                guide[slot] = passed
        return 0

    return kernel


def look_up(unit: Target, dtype: str) -> Callable[..., int]:
    """Return the kernel that draws with replacement from `tabulate`'s tables. Tiles may span rows."""
    read = _leaf_reader(dtype)

    @traced
    def passed(sums: Memory, leaf: Vec, target: Vec) -> Vec:
        return trailing_zeros(~(sums.load(leaf, TABLE_TAIL) <= target).bits())

    @traced
    def fetch(row: Vec, leaf: Vec) -> None:
        Memory(row, dtype).prefetch(leaf * FAN)
        Memory(row, dtype).prefetch(leaf * FAN + FAN - 1)

    def kernel(args: LookUp, tile: int, scratch: int) -> int:
        draws, found = args.draws, words(scratch)
        start, end = tile * args.tile_draws, min((tile + 1) * args.tile_draws, args.rows * draws)
        while start < end:
            index = start // draws
            count = min(LOOK_UP_BATCH, min(end, (index + 1) * draws) - start)
            head, sums, guide = _table(args, index)
            scale, density, total = head.scale, head.density, sums[args.leaves - 1]
            row, targets = args.weights + index * args.row_step, _floats(args.out + 8 * start)
            for i in range(count):
                targets[i] *= total  # below the total, since the factor is below 1
                found[i] = guide[_slot(targets[i], density)]
            for i in range(count):
                leaf, step = found[i], TABLE_TAIL
                while step == TABLE_TAIL:
                    step = passed(sums, leaf, targets[i])
                    leaf += step
                fetch(row, leaf)
                found[i] = leaf
                targets[i] -= sums[leaf - 1]
            for i in range(count):
                lane, _ = _choose(read(row, args.size, found[i], scale), targets[i])
                words(args.out)[start + i] = found[i] * FAN + lane
            start += count
        return 0

    return kernel
