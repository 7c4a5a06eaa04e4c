"""Replaying a table of kernel calls without the GIL. `executor/program/frame.py` builds the tables.

A call is (kernel, args, tiles, cost of a tile). A unit is what threads share out: the tiles of one call, or
several cheap calls as a single tile.
"""

import platform
from typing import Any

from llvmlite import ir

from ..dsl.memory import Memory
from ..dsl.simd import Vec, builders, call, constant
from ..dsl.trace import helper, invoke, traced, words
from ..jit.target import Target
from . import replay_state as at
from .replay_state import AGAIN, LINE

_WINDOW = 32  # units past the first unfinished one that a thread looks at
_SPINS = 400  # idle rounds before a thread yields its core
_YIELDS = 4000  # and before it sleeps

# Where CPython keeps a tuple's items, and NumPy an array's address. Both are fixed by their ABIs.
_TUPLE_ITEMS, _ARRAY_DATA = tuple.__basicsize__, object.__basicsize__


@traced
def _add(address: Vec, amount: Vec) -> Vec:
    slot = Memory(address, "int64").at(0)
    return Vec(builders[-1].atomic_rmw("add", slot, amount.astype("int64").value, "seq_cst"), "int64")


@traced
def _read(address: Vec) -> Vec:
    return Vec(builders[-1].load_atomic(Memory(address, "int64").at(0), "seq_cst", 8), "int64")


@traced
def _write(address: Vec, value: Vec) -> None:
    builders[-1].store_atomic(value.astype("int64").value, Memory(address, "int64").at(0), "seq_cst", 8)


@traced
def _pause() -> None:
    if platform.machine() == "x86_64":
        call("llvm.x86.sse2.pause", ir.VoidType())


@traced
def _rest(sleep: Vec) -> None:
    with builders[-1].if_else(sleep.value) as (long, short):
        with long:
            call("usleep", ir.IntType(32), ir.IntType(32)(50))
        with short:
            call("sched_yield", ir.IntType(32))


@traced
def _now(clock: Vec) -> Vec:
    time = Memory.on_stack("int64", 2)
    call("clock_gettime", ir.IntType(32), clock.astype("int32").value, time.at(0))
    return time[0] * constant(10**9, "int64") + time[1]


@helper
def _back_off(idle: int) -> None:
    if idle < _SPINS:
        _pause()
    else:
        _rest(idle > _SPINS + _YIELDS)


@helper
def _run_tile(control: Any, index: int, tile: int, seat: int) -> int:
    entry = words(control[at.CALLS] + 32 * index)
    scratch = control[at.SCRATCH] + seat * control[at.SCRATCH_STEP]
    if not control[at.TRACE]:
        return invoke(entry[0], entry[1], tile, scratch)
    span = words(control[at.TRACE] + 16 * (index * control[at.SEATS] + seat))
    if not span[0]:
        span[0] = _now(control[at.CLOCK])
    status = invoke(entry[0], entry[1], tile, scratch)
    span[1] = _now(control[at.CLOCK])
    return status


def alone(unit: Target) -> Any:
    """Return the kernel that patches in a run's addresses, then makes calls on this thread.

    It goes on from the cursor to call number `end`. `arrays` is the address of a tuple of NumPy arrays, or 0
    if they are patched in already. It returns 0, AGAIN once its budget is spent, or 1 + a failed call.
    """

    def kernel(control: Any, end: int, arrays: int) -> int:
        if arrays:
            patches = words(control[at.PATCHES])
            for i in range(0, 3 * control[at.PATCH_COUNT], 3):
                array = words(arrays + _TUPLE_ITEMS)[patches[i + 1]]
                words(patches[i])[0] = words(array + _ARRAY_DATA)[0] + patches[i + 2]
            control[at.CALL] = control[at.TILE] = 0
        calls, spent, first = words(control[at.CALLS]), 0, control[at.TILE]
        for index in range(control[at.CALL], end):
            for tile in range(first, calls[4 * index + 2]):
                if spent > control[at.BUDGET]:
                    control[at.CALL], control[at.TILE] = index, tile
                    return AGAIN
                if _run_tile(control, index, tile, 0):
                    return 1 + index
                spent += calls[4 * index + 3]
            first = 0
        control[at.CALL], control[at.TILE] = end, 0
        return 0

    return kernel


@helper
def _must_leave(control: Any, base: int, seat: int, spent: int) -> bool:
    """The owner leaves to let Python handle signals, a helper when there are more threads than cores."""
    if _read(base + 8 * at.STOP):
        return True
    return _read(control[at.CROWD]) > control[at.CORES] if seat else spent > control[at.BUDGET]


@helper
def _sweep(control: Any, base: int, unit: Any, seat: int, spent: int) -> int:
    """Run unclaimed tiles of a ready unit: this seat's own range first, then the others'.

    A seat has the same range of every unit, so it mostly reads what it wrote itself. The unit's counters
    are (tiles done, all claimed) on one cache line, then a line for each range.
    """
    first, last, tiles, counters, ranges = unit[0], unit[1], unit[2], unit[3], unit[4]
    calls, finished = words(control[at.CALLS]), 0
    for turn in range(ranges):
        part = (seat + turn) % ranges
        start, end = tiles * part // ranges, tiles * (part + 1) // ranges
        while True:
            if _must_leave(control, base, seat, spent):
                _add(counters, finished)
                return spent
            tile = start + _add(counters + LINE * (1 + part), 1)
            if tile >= end:
                break
            for index in range(first, last):
                for piece in range(tile, tile + 1 if tiles > 1 else calls[4 * index + 2]):
                    if _run_tile(control, index, piece, seat):
                        _write(base + 8 * at.STOP, 1 + index)
                        return spent
                    spent += calls[4 * index + 3]
            finished += 1
    _write(counters + 8, 1)
    _add(counters, finished)
    return spent


@helper
def _work(control: Any, base: int, seat: int) -> int:
    """Run ready units until all are done. A unit is (calls, tiles, counters, ranges, needs)."""
    units, needs = control[at.UNITS], words(control[at.NEEDS])
    cursor, end, spent, idle = control[at.FIRST_UNIT], control[at.END_UNIT], 0, 0
    while cursor < end:
        if _read(words(units + 64 * cursor)[3]) == words(units + 64 * cursor)[2]:
            cursor += 1
            continue
        if _must_leave(control, base, seat, spent):
            return AGAIN
        idle += 1
        for candidate in range(cursor, min(cursor + _WINDOW, end)):
            unit = words(units + 64 * candidate)
            ready = not _read(unit[3] + 8)
            for need in range(unit[5], unit[6]):
                earlier = words(units + 64 * needs[need])
                ready = ready and _read(earlier[3]) == earlier[2]
            if ready:
                spent, idle = _sweep(control, base, unit, seat, spent), 0
                break
        _back_off(idle)
        spent += 10_000 * (idle > _SPINS)
    return 0


def shared(unit: Target) -> Any:
    """Return the kernel by which a thread takes a seat at a replay: 0 is the owner's, -1 closes the replay.

    A helper may arrive at any time, even after the replay that invited it. It counts itself inside before
    it compares epochs, and closing moves the epoch before it waits for those inside, so one sees the other.
    """

    @traced
    def address_of(control: Memory) -> Vec:
        return Vec(builders[-1].ptrtoint(control.value, ir.IntType(64)), "int64")

    def kernel(control: Any, seat: int, epoch: int) -> int:
        base = address_of(control)
        if seat < 0:
            _add(base + 8 * at.EPOCH, 1)
            status = _read(base + 8 * at.STOP)
            _write(base + 8 * at.STOP, status if status else AGAIN)
            idle = 0
            while _read(base + 8 * at.INSIDE):
                idle += 1
                _back_off(idle)
            return status
        status = 0
        _add(base + 8 * at.INSIDE, 1)
        if _read(base + 8 * at.EPOCH) == epoch:
            _add(control[at.CROWD], 1)
            status = _work(control, base, seat)
            _add(control[at.CROWD], -1)
            status = 0 if _read(base + 8 * at.STOP) else status
        _add(base + 8 * at.INSIDE, -1)
        return status

    return kernel
