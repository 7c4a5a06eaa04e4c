"""Giving each lifetime an offset in the arena. Lifetimes come in the order of their first steps."""

import bisect
import heapq
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np

_SEARCHED = 3000  # placing by size is quadratic, so longer plans keep the sweep's offsets
_EFFORT = 12_000  # placements that the search may try in all
_GOOD_ENOUGH, _LOOSEST = 1.01, 1.05  # of the lower bound; the latter if the excess is only
_NEGLIGIBLE = 2**18  # bytes
_PROLONGED, _SPARE = 4, 0.85  # steps, as long as no more than this share of the lower bound is then live


class Span(Protocol):
    """The time in which a piece of memory is live, both ends included."""

    @property
    def start(self) -> int: ...
    @property
    def end(self) -> int: ...


class _Longer(NamedTuple):
    start: int
    end: int


def _live_bytes(lifetimes: Sequence[Span], sizes: Sequence[int]) -> list[int]:
    change = [0] * (max((life.end for life in lifetimes), default=0) + 2)
    for life, size in zip(lifetimes, sizes, strict=True):
        change[life.start] += size
        change[life.end + 1] -= size
    return list(itertools.accumulate(change))


def lower_bound(lifetimes: Sequence[Span], sizes: Sequence[int]) -> int:
    """Return the largest sum of live bytes at any step."""
    return max(_live_bytes(lifetimes, sizes))


def prolonged(lifetimes: Sequence[Span], sizes: Sequence[int]) -> list[Span]:
    """Return the lifetimes made a few steps longer, at times when memory is to spare.

    A step that reuses memory must wait for its last users, so it could not start while they are finishing.
    """
    live, result = _live_bytes(lifetimes, sizes), list[Span]()
    limit = _SPARE * max(live)
    for life, size in zip(lifetimes, sizes, strict=True):
        end, last = life.end, min(life.end + _PROLONGED, len(live) - 1)
        while end < last and live[end + 1] + size <= limit:
            end += 1
            live[end] += size
        result.append(_Longer(life.start, end))
    return result


def extent(offsets: Sequence[int], sizes: Sequence[int]) -> int:
    """Return the size of the arena."""
    return max((offset + size for offset, size in zip(offsets, sizes, strict=True)), default=0)


def place(lifetimes: Sequence[Span], sizes: Sequence[int]) -> list[int]:
    """Return offsets such that lifetimes which meet in time do not meet in memory."""
    best, bound = sweep(lifetimes, sizes), lower_bound(lifetimes, sizes)
    goal = min(max(bound * _GOOD_ENOUGH, bound + _NEGLIGIBLE), bound * _LOOSEST)
    if len(sizes) <= _SEARCHED and extent(best, sizes) > goal:
        for offsets in itertools.islice(_search(lifetimes, sizes, goal), min(60, _EFFORT // len(sizes))):
            best = min(best, offsets, key=lambda candidate: extent(candidate, sizes))
            if extent(best, sizes) <= goal:
                break
    return best


def sweep(lifetimes: Sequence[Span], sizes: Sequence[int]) -> list[int]:
    """Allocate in the order of time, each in the smallest gap that fits."""
    gaps: list[tuple[int, int]] = []  # (size, offset), sorted
    size_at: dict[int, int] = {}
    start_before: dict[int, int] = {}
    live: list[tuple[int, int, int]] = []
    offsets, top = [], 0

    def add_gap(offset: int, size: int) -> None:
        bisect.insort(gaps, (size, offset))
        size_at[offset], start_before[offset + size] = size, offset

    def remove_gap(offset: int) -> int:
        size = size_at.pop(offset)
        del start_before[offset + size], gaps[bisect.bisect_left(gaps, (size, offset))]
        return size

    for life, size in zip(lifetimes, sizes, strict=True):
        while live and live[0][0] < life.start:
            _, low, high = heapq.heappop(live)
            if high in size_at:
                high += remove_gap(high)
            if low in start_before:
                low -= remove_gap(start_before[low])
            if high == top:
                top = low
            else:
                add_gap(low, high - low)
        fitting = bisect.bisect_left(gaps, (size, 0))
        offset = gaps[fitting][1] if fitting < len(gaps) else top
        if offset == top:
            top += size
        elif spare := remove_gap(offset) - size:
            add_gap(offset + size, spare)
        offsets.append(offset)
        heapq.heappush(live, (life.end, offset, offset + size))
    return offsets


def _search(lifetimes: Sequence[Span], sizes: Sequence[int], goal: float) -> Iterator[list[int]]:
    """Place the largest first; then again and again, moving forward those that ended up too high."""
    starts, ends = np.array([(life.start, life.end) for life in lifetimes]).T
    size = np.array(sizes)
    meets = [
        np.flatnonzero((starts <= end) & (ends >= start)) for start, end in zip(starts, ends, strict=True)
    ]
    urgency, shake = size.astype(float), None
    for attempt in itertools.count():
        offsets = np.full(len(size), -1)
        for piece in np.argsort(-urgency, kind="stable"):
            others = meets[piece][offsets[meets[piece]] >= 0]
            others = others[np.argsort(offsets[others])]
            floors = np.concatenate(([0], np.maximum.accumulate(offsets[others] + size[others])))
            room = offsets[others] - floors[:-1]
            fitting = np.flatnonzero(room >= size[piece])
            tightest = fitting.size and attempt % 2 == 0  # otherwise the lowest gap
            gap = fitting[room[fitting].argmin() if tightest else 0] if fitting.size else -1
            offsets[piece] = floors[gap]
        yield offsets.tolist()
        too_high = offsets + size > goal
        shake = shake or np.random.default_rng(0)  # only now, since importing it is slow
        urgency *= shake.uniform(0.8, 1.25, len(size)) * np.where(too_high, 2, 1)
