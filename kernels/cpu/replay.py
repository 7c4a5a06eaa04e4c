"""Replaying a table of kernel calls without the GIL. `arguments.replay` describes the tables.

Thread 0 is the caller, which runs the task. The other threads are idle workers that it has invited.
"""

from collections.abc import Callable

from ..arguments import replay as at
from ..arguments.replay import AGAIN, CALL, LINE, PATCH, UNIT, Jump
from ..arguments.user_loop import CallLoop
from ..dsl.threads import SPINS, atomic_add, atomic_read, atomic_write, back_off, now
from ..dsl.trace import helper, invoke, pointer_to, traced, words
from ..jit.target import Target

_WINDOW = 32  # units past the first unfinished one that a thread looks at

_CALL_BYTES, _PATCH_BYTES, _UNIT_BYTES = (8 * len(row) for row in (CALL, PATCH, UNIT))

# Where CPython keeps a tuple's items, and NumPy an array's address. Both are fixed by their ABIs.
_TUPLE_ITEMS, _ARRAY_DATA = tuple.__basicsize__, object.__basicsize__


@helper
def _run_tile(control: list[int], index: int, tile: int, thread: int) -> int:
    entry = words(control[at.CALLS] + _CALL_BYTES * index)
    scratch = control[at.SCRATCH] + thread * control[at.SCRATCH_STEP]
    if not control[at.TRACE]:
        return invoke(entry[CALL.kernel], entry[CALL.args], tile, scratch)
    span = words(control[at.TRACE] + 16 * (index * control[at.THREADS] + thread))
    if not span[0]:
        span[0] = now(control[at.CLOCK])
    status = invoke(entry[CALL.kernel], entry[CALL.args], tile, scratch)
    span[1] = now(control[at.CLOCK])
    return status


def alone(unit: Target) -> Callable[..., int]:
    """Return the kernel that patches in a run's addresses, then makes calls on this thread.

    It goes on from NEXT_CALL until that is below FIRST_CALL or has reached `end`. `arrays` is the address of
    a tuple of NumPy arrays, or 0 if they are patched in already. It returns 0, AGAIN once its budget is
    spent, or 1 + a failed call.
    """

    def kernel(control: list[int], end: int, arrays: int) -> int:
        if arrays:
            patches = control[at.PATCHES]
            for index in range(control[at.PATCH_COUNT]):
                patch = words(patches + _PATCH_BYTES * index)
                array = words(arrays + _TUPLE_ITEMS)[patch[PATCH.slot]]
                words(patch[PATCH.word])[0] = words(array + _ARRAY_DATA)[0] + patch[PATCH.offset]
            control[at.FIRST_CALL] = control[at.NEXT_CALL] = control[at.NEXT_TILE] = 0
        calls, spent, index, first = control[at.CALLS], 0, control[at.NEXT_CALL], control[at.NEXT_TILE]
        while control[at.FIRST_CALL] <= index < end:
            entry, following = words(calls + _CALL_BYTES * index), index + 1
            for tile in range(first, entry[CALL.tiles]):
                if spent > control[at.BUDGET]:
                    control[at.NEXT_CALL], control[at.NEXT_TILE] = index, tile
                    return AGAIN
                if _run_tile(control, index, tile, 0):
                    following = entry[CALL.target]
                    if following < 0:
                        return 1 + index
                spent += entry[CALL.tile_cost]
            index, first = following, 0
        control[at.NEXT_CALL], control[at.NEXT_TILE] = index, 0
        return 0

    return kernel


def jump(unit: Target) -> Callable[..., int]:
    """Return the kernel that tests whether to jump."""
    flags = pointer_to("uint8")

    def kernel(args: Jump, tile: int, scratch: int) -> int:
        holds = flags(args.flag)[0] != 0
        if args.counter:
            counter = words(args.counter)
            counter[0] += args.repeats
            holds &= counter[0] < min(words(args.rounds)[0], args.most)
        return 1 if holds == (args.repeats != 0) else 0

    return kernel


def user_loop(unit: Target) -> Callable[..., int]:
    """Return the kernel that calls a user's loop."""

    def kernel(args: CallLoop, tile: int, scratch: int) -> int:
        return invoke(args.code, args.starts, args.shapes, 0)

    return kernel


@helper
def _must_leave(control: list[int], base: int, thread: int, spent: int) -> bool:
    """The caller leaves to let Python handle signals, a worker when there are more threads than cores."""
    if atomic_read(base + 8 * at.STOP):
        return True
    return atomic_read(control[at.BUSY_THREADS]) > control[at.CORES] if thread else spent > control[at.BUDGET]


@helper
def _run_unit(control: list[int], base: int, unit: list[int], thread: int, spent: int) -> int:
    """Run unclaimed tiles of a ready unit: this thread's own range first, then the others'.

    A thread has the same range of every unit, so it mostly reads what it wrote itself.
    """
    first, last = unit[UNIT.first_call], unit[UNIT.end_call]
    tiles, counters, ranges = unit[UNIT.tiles], unit[UNIT.counters], unit[UNIT.ranges]
    calls, finished = control[at.CALLS], 0
    for turn in range(ranges):
        part = (thread + turn) % ranges
        start, end = tiles * part // ranges, tiles * (part + 1) // ranges
        while True:
            if _must_leave(control, base, thread, spent):
                atomic_add(counters, finished)
                return spent
            tile = start + atomic_add(counters + LINE * (1 + part), 1)
            if tile >= end:
                break
            for index in range(first, last):
                entry = words(calls + _CALL_BYTES * index)
                for piece in range(tile, tile + 1 if tiles > 1 else entry[CALL.tiles]):
                    if _run_tile(control, index, piece, thread):
                        atomic_write(base + 8 * at.STOP, 1 + index)
                        return spent
                    spent += entry[CALL.tile_cost]
            finished += 1
    atomic_write(counters + 8, 1)
    atomic_add(counters, finished)
    return spent


@helper
def _is_done(units: int, index: int) -> bool:
    unit = words(units + _UNIT_BYTES * index)
    return atomic_read(unit[UNIT.counters]) == unit[UNIT.tiles]


@helper
def _work(control: list[int], base: int, thread: int) -> int:
    """Run ready units until all are done."""
    units, needs = control[at.UNITS], words(control[at.NEEDS])
    cursor, end, spent, idle = control[at.FIRST_UNIT], control[at.END_UNIT], 0, 0
    while cursor < end:
        if _is_done(units, cursor):
            cursor += 1
            continue
        if _must_leave(control, base, thread, spent):
            return AGAIN
        idle += 1
        for candidate in range(cursor, min(cursor + _WINDOW, end)):
            unit = words(units + _UNIT_BYTES * candidate)
            ready = not atomic_read(unit[UNIT.counters] + 8)
            for need in range(unit[UNIT.first_need], unit[UNIT.end_need]):
                ready = ready and _is_done(units, needs[need])
            if ready:
                spent, idle = _run_unit(control, base, unit, thread, spent), 0
                break
        back_off(idle)
        spent += 10_000 * (idle > SPINS)
    return 0


def shared(unit: Target) -> Callable[..., int]:
    """Return the kernel by which a thread joins a replay under its number. The number -1 closes the replay.

    A worker may arrive at any time, even after the replay that invited it. It counts itself inside before
    it compares epochs, and closing moves the epoch before it waits for those inside, so one sees the other.
    """
    address_of = traced(lambda control: control.address)

    def kernel(control: list[int], thread: int, epoch: int) -> int:
        base = address_of(control)
        if thread < 0:
            atomic_add(base + 8 * at.EPOCH, 1)
            status = atomic_read(base + 8 * at.STOP)
            atomic_write(base + 8 * at.STOP, status if status else AGAIN)
            idle = 0
            while atomic_read(base + 8 * at.INSIDE):
                idle += 1
                back_off(idle)
            return status
        status = 0
        atomic_add(base + 8 * at.INSIDE, 1)
        if atomic_read(base + 8 * at.EPOCH) == epoch:
            atomic_add(control[at.BUSY_THREADS], 1)
            status = _work(control, base, thread)
            atomic_add(control[at.BUSY_THREADS], -1)
            status = 0 if atomic_read(base + 8 * at.STOP) else status
        atomic_add(base + 8 * at.INSIDE, -1)
        return status

    return kernel
