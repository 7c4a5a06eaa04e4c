"""What follows from who reads and writes which buffer: order, aliases and lifetimes.

No size enters here, so one analysis serves every shape that lowers to the same pattern of accesses.
"""

import bisect
import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from treadle.lowering import Place


class Access(NamedTuple):
    """One step, with its buffers by number."""

    reads: tuple[int, ...]
    writes: tuple[int, ...]
    overwrites: tuple[tuple[int, ...], ...]  # (result, operand) pairs
    place: Place
    block: int = 0
    is_serial: bool = False
    repeats_from: int | None = None  # the block that it may jump back to


class Lifetime(NamedTuple):
    """A piece of the arena, which in-place steps hand from one buffer to the next."""

    buffers: tuple[int, ...]
    first: int  # the step that first writes it
    users: tuple[int, ...]  # once these steps are done, so is every use of it
    start: int  # the span of time in which it is live, both ends included
    end: int


class Schedule(NamedTuple):
    """Steps in the order of a serial run. Every other field counts steps in that order."""

    order: tuple[int, ...]
    stages: tuple[range, ...]  # each is a run of kernels or of device steps, or Python steps side by side
    needs: tuple[frozenset[int], ...]
    lifetimes: tuple[Lifetime, ...]


def _dependencies(accesses: Sequence[Access]) -> list[set[int]]:
    """Return for each step the earlier ones that it must follow, by the engine's own rule."""
    writer: dict[int, int] = {}
    readers: dict[int, list[int]] = {}
    needs = []
    for step, access in enumerate(accesses):
        needed = {writer[buffer] for buffer in access.reads + access.writes if buffer in writer}
        for buffer in access.reads:
            readers.setdefault(buffer, []).append(step)
        for buffer in access.writes:
            needed.update(readers.pop(buffer, ()))
            writer[buffer] = step
        needs.append(needed - {step})
    return needs


def _stages(accesses: Sequence[Access]) -> list[tuple[int, int]]:
    """Give each step the earliest stage that it can have, and the earliest wave within that.

    Stage `n` runs steps of place `n % len(Place)`. An odd wave has serial steps, none of which needs another.
    """
    stages: list[int] = []
    waves: list[int] = []
    span = 2 * len(Place) * len(accesses)  # more stages than a block can have
    effects: set[int] = set()  # steps that write nothing, such as a monitor's, go one at a time and in order
    for access, needed in zip(accesses, _dependencies(accesses), strict=True):
        if not access.writes:
            needed, effects = needed | effects, {len(stages)}
        earliest = max([span * access.block, *(stages[n] + (access.place is Place.PYTHON) for n in needed)])
        stages.append(earliest + (access.place - earliest) % len(Place))
        wave = max([0, *(waves[n] + accesses[n].is_serial for n in needed if stages[n] == stages[-1])])
        waves.append(wave + access.is_serial)
    return list(zip(stages, waves, strict=True))


def _kept_through_loops(accesses: Sequence[Access]) -> list[Access]:
    """Have each jump back read what its loop uses from before, which the next round needs again."""
    result = list(accesses)
    for end, jump in enumerate(accesses):
        if jump.repeats_from is not None:
            start = bisect.bisect_left(accesses, jump.repeats_from, key=lambda access: access.block)
            before = {buffer for access in accesses[:start] for buffer in access.writes}
            inside = {buffer for access in accesses[start:end] for buffer in access.reads + access.writes}
            result[end] = jump._replace(reads=tuple(sorted(before & inside | set(jump.reads))))
    return result


@functools.lru_cache(maxsize=32)
def schedule(steps: tuple[Access, ...], managed: frozenset[int]) -> Schedule:
    """Order the steps, and find the lifetimes of the `managed` buffers."""
    stage_of = _stages(accesses := _kept_through_loops(steps))
    order = sorted(range(len(accesses)), key=stage_of.__getitem__)
    ordered = [accesses[step] for step in order]
    stages: list[range] = []
    for _, members in itertools.groupby(order, lambda step: stage_of[step][0]):
        start = stages[-1].stop if stages else 0
        stages.append(range(start, start + len(list(members))))
    # A stage of Python steps, or a wave of serial ones, is one moment, so that reuse never orders them.
    starts: dict[tuple[int, int], int] = {}
    moment = [
        starts.setdefault(stage_of[order[step]], step) if a.place is Place.PYTHON or a.is_serial else step
        for step, a in enumerate(ordered)
    ]

    last_use = {b: step for step, access in enumerate(ordered) for b in access.reads + access.writes}
    piece_of: dict[int, int] = {}
    members_of: dict[int, list[int]] = {}
    first: dict[int, int] = {}
    users: dict[int, list[int]] = {}
    for step, access in enumerate(ordered):
        taken: set[int] = set()
        for result, operand in access.overwrites:
            free = operand in piece_of and last_use[operand] == step and operand not in taken
            if free and result in managed and result not in piece_of and operand not in access.writes:
                piece_of[result] = piece_of[operand]
                members_of[piece_of[result]].append(result)
                taken.add(operand)
        for buffer in access.reads:
            if buffer in piece_of:
                users[piece_of[buffer]].append(step)
        for buffer in managed.intersection(access.writes):
            if buffer not in piece_of:
                piece_of[buffer], members_of[buffer], first[buffer] = buffer, [buffer], step
            users[piece_of[buffer]] = [step]

    def aliased(buffers: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(piece_of.get(buffer, buffer) for buffer in buffers)

    needs = _dependencies([Access(aliased(a.reads), aliased(a.writes), (), a.place) for a in ordered])
    lifetimes = [
        Lifetime(
            tuple(members), first[piece], tuple(users[piece]), moment[first[piece]], moment[users[piece][-1]]
        )
        for piece, members in members_of.items()
    ]
    return Schedule(tuple(order), tuple(stages), tuple(map(frozenset, needs)), tuple(lifetimes))
