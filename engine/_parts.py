"""Variables for parts of a block of memory, so that tasks on disjoint parts do not wait for each other.

A part has its own tasks and its own error. A task on it also follows the tasks on the whole and on the parts
that it meets, and takes their errors. All else, such as the version, is the whole's.

Only parts with a pending task or an error are listed, so the cost does not grow with the views ever made.
"""

import itertools
import weakref
from bisect import bisect_left, insort
from collections.abc import Hashable, Iterator
from operator import attrgetter
from typing import Any, Protocol, Self

from treadle.host.handlers import covering_loops

from ._records import LOCK, BaseTask, Failure, Var

# A task on a part that meets more listed ones than this is ordered as if it were on the whole.
# Otherwise n nested views, as of an elimination, would make n * n dependencies.
_CROWD = 64
_LOW = attrgetter("extent.low")


class Extent(Protocol):
    """Which bytes a part stands for. They lie from `low` to below `high`."""

    low: int
    high: int
    key: Hashable  # equal for equal extents

    def meets(self, other: Self) -> bool:
        """Return whether the two may have a byte in common."""

    def covers(self, other: Self) -> bool:
        """Return whether this surely has every byte of the other."""


def _of_whole(name: str) -> Any:
    return property(attrgetter(f"whole.{name}"), lambda part, value: setattr(part.whole, name, value))


class Part(Var):
    """A variable for some of what `whole` stands for."""

    __slots__ = ("extent", "neighbours", "whole")
    name, shared, _deleted, _ended_by = map(_of_whole, ["name", "shared", "_deleted", "_ended_by"])
    _idle, _notices, _stand_in, _version = map(_of_whole, ["_idle", "_notices", "_stand_in", "_version"])

    def __init__(self, whole: Var, extent: Extent) -> None:
        self.whole, self.extent, self._parts = whole, extent, whole._parts
        self._writer, self._readers, self._failure = None, {}, None
        self.neighbours: dict[Part, None] | None = None  # the listed parts that it meets, if it is listed


class Parts:
    """The parts of one whole. Everything here runs under LOCK, and is safe to repeat.

    Attributes:
        listed: Those with pending tasks, by their lowest address.
        failed: Those with an error.
        last_write: The number of the last task that was pushed to write any.
    """

    def __init__(self) -> None:
        self.known: weakref.WeakValueDictionary[Hashable, Part] = weakref.WeakValueDictionary()
        self.listed: list[Part] = []
        self.failed: list[Part] = []
        self.last_write = -1
        self._longest = 0

    def meeting(self, part: Part, among: list[Part]) -> Iterator[Part]:
        """Yield those of the listed or the failed parts that meet this one."""
        own = part.extent
        start = bisect_left(among, own.low - self._longest, key=_LOW)
        for other in among[start : bisect_left(among, own.high, key=_LOW)]:
            if other is part or own.meets(other.extent):
                yield other

    def add(self, part: Part, to: list[Part]) -> None:
        self._longest = max(self._longest, part.extent.high - part.extent.low)
        if _position(part, to) is None:
            insort(to, part, key=_LOW)

    def enter(self, part: Part) -> bool:
        """List a part, unless it meets too many. Return whether it is listed."""
        if part.neighbours is None:
            met = list(itertools.islice(self.meeting(part, self.listed), _CROWD + 1))
            if len(met) > _CROWD:
                return False
            self.add(part, self.listed)
            for other in met:
                if other.neighbours is not None:
                    other.neighbours[part] = None
            part.neighbours = dict.fromkeys(met)
        return True

    def leave(self, part: Part) -> None:
        """Stop listing a part that has no tasks."""
        for other in list(part.neighbours or ()):
            if other.neighbours:
                other.neighbours.pop(part, None)
        _remove(part, self.listed)
        part.neighbours = None


def _position(part: Part, among: list[Part]) -> int | None:
    for index in range(bisect_left(among, part.extent.low, key=_LOW), len(among)):
        if among[index] is part or among[index].extent.low > part.extent.low:
            return index if among[index] is part else None
    return None


def _remove(part: Part, among: list[Part]) -> None:
    if (index := _position(part, among)) is not None:
        del among[index]


def part_of(whole: Var, extent: Extent) -> Part:
    """Return the variable for an extent of the memory that a variable stands for."""
    with LOCK:
        if whole._parts is None:
            whole._is_plain, whole._parts = False, Parts()
        if (part := whole._parts.known.get(extent.key)) is None:
            part = whole._parts.known[extent.key] = Part(whole, extent)
        return part


def whole_of(var: Var) -> Var:
    """Return the variable that `var` is a part of, or else itself."""
    return var.whole if type(var) is Part else var


def overlap(first: Var, second: Var) -> bool:
    """Return whether two variables stand for any of the same memory."""
    if type(first) is Part and type(second) is Part:
        return first.whole is second.whole and first.extent.meets(second.extent)
    return whole_of(first) is whole_of(second)


def overlapping(var: Var) -> list[Var]:
    """Under LOCK, return a variable and those that overlap it and may have tasks."""
    if (parts := var._parts) is None:
        return [var]
    if type(var) is not Part:
        return [var, *parts.listed]
    return [var, var.whole, *(parts.meeting(var, parts.listed) if var.neighbours is None else var.neighbours)]


def follow_overlaps(task: BaseTask, var: Var, writes: bool, blockers: dict[BaseTask, None]) -> Var:
    """Add the tasks on overlapping variables that a new one follows. Return the variable to queue it on."""
    if writes:
        var._parts.last_write = max(var._parts.last_write, task._number)
    if type(var) is Part and not var._parts.enter(var):
        var = var.whole
    for other in overlapping(var)[1:]:
        if other._writer is not None:
            blockers[other._writer] = None
        if writes:
            blockers.update(other._readers)
    blockers.pop(task, None)
    return var


def leave_parts(task: BaseTask, var: Var, writes: bool) -> None:
    """Finish what `end` does for a variable that has parts or is one."""
    parts, whole = var._parts, whole_of(var)
    if writes and task._failure is None:  # it ran, so it has replaced or reset all that had failed there
        for other in _failed(var):
            other._failure = None
            if type(other) is Part:
                _remove(other, parts.failed)
    if type(var) is Part:
        whole._readers.pop(task, None)  # as it may have been queued there
        if whole._writer is task:
            whole._writer = None
        if var._failure is not None:
            parts.add(var, parts.failed)
        else:
            _remove(var, parts.failed)
        if var._writer is None and not var._readers:
            parts.leave(var)


def _failed(var: Var) -> list[Var]:
    parts = var._parts
    others = [var.whole, *parts.meeting(var, parts.failed)] if type(var) is Part else [var, *parts.failed]
    return [other for other in others if other._failure is not None]


@covering_loops
def failure_of(var: Var, is_overwritten: bool = False) -> Failure | None:
    """Return an error of any memory of a variable. Overwriting spares it those that lie wholly within."""
    if var._parts is None:
        return None if is_overwritten else var._failure
    with LOCK:
        for other in _failed(var):
            is_within = type(var) is not Part or (type(other) is Part and var.extent.covers(other.extent))
            if not (is_overwritten and is_within):
                return other._failure
    return None
