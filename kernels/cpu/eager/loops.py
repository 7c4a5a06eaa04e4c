"""Running a formula on NumPy's arrays. It is planned here, at each call, so a new shape costs nothing."""

from collections.abc import Callable

from ...arguments import eager as at
from ...arguments.eager import DONE, MISFIT, MOST_AXES, MOST_LEAVES, WANTS_HELP, WANTS_KERNEL, Loop
from ...arguments.elementwise import CROSSWISE, SHORT, TILE, Strided, Walk
from ...dsl.trace import helper, invoke, items_setter, pointer_to, words
from ...jit.target import Target
from . import objects as py
from .board import INVITE, SHARE, UNEVEN, choose_way, scratch_room, share
from .objects import address, room

_PIECE = 1_500  # nanoseconds of the smallest tile
_SHARES = 4  # tiles for each core
_OPERANDS = MOST_LEAVES + 2
_walk_at, _loop_at = pointer_to(Walk), pointer_to(Loop)
_set_operands, _set_steps, _set_sizes = map(items_setter, ["operands", "outer_steps", "outer_sizes"])
_WALK_BYTES, _STRIDED_BYTES = Walk.nbytes(), Strided.nbytes()
_walk_room = room(1 + (_WALK_BYTES + _OPERANDS * _STRIDED_BYTES) // 8)
_ROWS_BYTES = 2**16
_rows_room, _quads, _bytes = room(_ROWS_BYTES // 8), pointer_to("uint32"), pointer_to("uint8")
_axes_room, _steps_room = room(MOST_AXES), room(2 * _OPERANDS * MOST_AXES)


@helper
def _fits(leaf: int, goal: int, item: int) -> bool:
    """Return whether an array has aligned elements of this size, and broadcasts to `goal`."""
    missing = py.rank(goal) - py.rank(leaf)
    if missing < 0 or py.item_size(py.dtype_of(leaf)) != item or not py.flags(leaf) & py.ALIGNED:
        return False
    for axis in range(py.rank(leaf)):
        size = py.sizes(leaf)[axis]
        if size != 1 and (size != py.sizes(goal)[missing + axis] or py.strides(leaf)[axis] % item):
            return False
    return True


@helper
def _order_axes(goal: int, axes: list[int]) -> int:
    """List the axes that are longer than 1, from the nearest in memory outwards. Return how many."""
    count, strides = 0, py.strides(goal)
    for axis in range(py.rank(goal)):
        if py.sizes(goal)[axis] > 1:
            place = count
            while place and abs(strides[axes[place - 1]]) >= abs(strides[axis]):
                axes[place] = axes[place - 1]
                place -= 1
            axes[place] = axis
            count += 1
    return count


@helper
def _swap_axes(sizes: list[int], steps: list[int], rows: int, a: int, b: int) -> None:
    sizes[a], sizes[b] = sizes[b], sizes[a]
    for row in range(0, rows * MOST_AXES, MOST_AXES):
        steps[row + a], steps[row + b] = steps[row + b], steps[row + a]


@helper
def _merge_axes(sizes: list[int], steps: list[int], operands: int, rows: int, count: int) -> int:
    """Join neighbouring axes that every operand walks as one. Return how many are left, at least two.

    The rows of `steps` after the operands' own, if there are any, have their shifts.
    """
    last = 0
    for axis in range(1, count):
        joins = True
        for row in range(0, operands * MOST_AXES, MOST_AXES):
            joins &= steps[row + axis] == steps[row + last] * sizes[last]
        for row in range(operands * MOST_AXES, rows * MOST_AXES, MOST_AXES):
            joins &= not steps[row + last]
        if joins:
            for row in range(operands * MOST_AXES, rows * MOST_AXES, MOST_AXES):
                steps[row + last] = steps[row + axis] * sizes[last]
            sizes[last] *= sizes[axis]
        else:
            last += 1
            _swap_axes(sizes, steps, rows, last, axis)
    for axis in range(min(count, last + 1), 2):
        sizes[axis] = 1
        for row in range(0, rows * MOST_AXES, MOST_AXES):
            steps[row + axis] = 0
    return max(last + 1, 2)


@helper
def _gather_row(operand: Strided, length: int, place: int) -> int:
    """Close the gaps in a row that is read again and again, by a copy at an address. Return its end."""
    item, step = operand.item, operand.step * operand.item
    for i in range(length):
        for byte in range(0, item, 4 if item >= 4 else 1):
            source, goal = operand.address + i * step + byte, place + i * item + byte
            if item >= 4:
                _quads(goal)[0] = _quads(source)[0]
            else:
                _bytes(goal)[0] = _bytes(source)[0]
    operand.address, operand.step = place, 1
    return place + (length * item + 15) // 16 * 16


def evaluate(unit: Target) -> Callable[..., int]:
    """Return the kernel that fills an array with a formula of some leaves, none of which it may overlap.

    A leaf may be the array itself.
    """

    def kernel(args: Loop, leaves: int, goal: int) -> int:
        if not args.rows or args.work > args.most_work:
            return WANTS_KERNEL
        if py.length(leaves) != args.leaf_count or args.leaf_count > MOST_LEAVES:
            return MISFIT
        if not _fits(goal, goal, args.item) or not py.flags(goal) & py.WRITABLE:
            return MISFIT
        axes, sizes, steps, block = _axes_room(), _axes_room(), _steps_room(), address(_walk_room())
        count, first = _order_axes(goal, axes), 1 if args.table else 0
        operands = first + args.leaf_count + 1
        walk, rows = _walk_at(block), operands
        _set_operands(walk, block + _WALK_BYTES + 8, operands)
        words(block + _WALK_BYTES)[0] = address(steps) + 8 * operands * MOST_AXES
        for i in range(args.leaf_count):
            rows = 2 * operands if py.type_of(py.items(leaves)[i]) == args.rolled else rows
        for axis in range(count):
            sizes[axis] = py.sizes(goal)[axes[axis]]
        for i in range(operands):
            operand, leaf, is_array, shifts = walk.operands[i], goal, i >= first, 0
            operand.address, operand.item = args.table, args.item
            if first <= i < operands - 1:
                leaf, operand.item = py.items(leaves)[i - first], abs(args.items[i - first])
                if py.type_of(leaf) == args.rolled:
                    leaf, shifts = py.items(leaf)[0], py.data(py.items(leaf)[1])
                is_array, operand.address = py.type_of(leaf) == py.type_of(goal), leaf + py.HEADER
                if not is_array and args.items[i - first] > 0:
                    return MISFIT
            if is_array:
                if not _fits(leaf, goal, operand.item):
                    return MISFIT
                operand.address = py.data(leaf)
            for axis in range(count):
                own = axes[axis] - py.rank(goal) + py.rank(leaf) if is_array else -1
                is_moving = own >= 0 and py.sizes(leaf)[own] > 1
                steps[i * MOST_AXES + axis] = py.strides(leaf)[own] if is_moving else 0
                if rows > operands:
                    shift = words(shifts)[own] if shifts and is_moving else 0
                    if not 0 <= shift < sizes[axis]:
                        return MISFIT
                    steps[(operands + i) * MOST_AXES + axis] = shift
        size = py.size_of(goal)
        if not size:
            return DONE

        count = _merge_axes(sizes, steps, operands, rows, count)
        if sizes[0] < SHORT < sizes[1]:
            _swap_axes(sizes, steps, rows, 0, 1)
        spare = address(_rows_room())
        end = spare + _ROWS_BYTES
        cost, tile_length = size * args.picoseconds // 1000, sizes[0]
        for i in range(operands):
            operand, row = walk.operands[i], i * MOST_AXES
            operand.step = steps[row] // operand.item
            is_repeated = abs(operand.step) > 1 and count == 2 and sizes[1] > 2 and not steps[row + 1]
            if is_repeated and i + 1 < operands and sizes[0] * operand.item <= end - spare:
                spare = _gather_row(operand, sizes[0], spare)
            if abs(operand.step) > 1:
                cost += size * min(abs(steps[row]), 256) // 128
                # It is read across its rows. Walk next along those, while their cache lines are at hand.
                for axis in range(1, count):
                    if abs(steps[row + axis]) == operand.item and tile_length == sizes[0]:
                        _swap_axes(sizes, steps, rows, 1, axis)
                        tile_length = min(sizes[0], CROSSWISE)
            _set_steps(operand, address(steps) + 8 * (row + 1), count - 1)
        way = choose_way(args.board, cost)
        if way == INVITE:
            return WANTS_HELP

        is_shared = way == SHARE
        shares = _SHARES * (1 + words(args.board)[at.MOST_HELPERS])
        tile = min(TILE, max(size // shares, size * _PIECE // cost) // 64 * 64 + 64) if is_shared else TILE
        tile_length = min(tile_length, tile)
        walk.loop, walk.length, walk.count = args.rows, sizes[0], size // sizes[0]
        walk.tile_length, walk.tile_rows = tile_length, (tile + tile_length - 1) // tile_length
        _set_sizes(walk, address(sizes) + 8, count - 1)
        tiles = ((walk.length - 1) // tile_length + 1) * ((walk.count - 1) // walk.tile_rows + 1)
        scratch, walker = address(scratch_room()), args.rolled_walk if rows > operands else args.walk
        if is_shared and tiles > 1:
            share(args.board, walker, block, tiles, scratch, cost > UNEVEN)
        else:
            for number in range(tiles):
                invoke(walker, block, number, scratch)
        _loop_at(py.address_of_block(args)).work = args.work + size
        return DONE

    return kernel
