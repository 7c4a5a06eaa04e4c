"""A program's steps as the flat tables that the replay kernels read."""

import ctypes
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from treadle.kernels import CORES, Kernel, control
from treadle.lowering import ALIGNMENT, Buffer, Source, Step, View

_CHEAP = 3_000  # nanoseconds: handing less than this to another core costs more than it saves
_PER_WORKER = 40_000  # nanoseconds of work that pay for waking a worker


class Stage(NamedTuple):
    """Steps that run together: kernels in one replay, or Python functions side by side."""

    steps: range
    units: range
    threads: int  # how many the work can keep busy


class Tables:
    """Everything about a replay that all frames share. Addresses of a frame's own memory are offsets here.

    `Program` describes the arguments. A unit is what threads claim: one step's tiles, or a run of cheap
    steps.

    Attributes:
        words: The arguments of all the kernel steps, one after another.
        in_arena: The indices of the words that are offsets into the arena.
        patches: For each word that points into a run's array: its byte, the array's slot, and the offset.
        calls: For each step: its kernel, the byte of its first word, its tiles, and a tile's cost.
        units: For each unit: its steps, its tiles, its counters, and its span of `needs`.
        needs: The units that must be done before each unit starts.
        threads: The most that any stage can keep busy.
    """

    def __init__(
        self,
        steps: Sequence[Step],
        stages: Sequence[range],
        needs: Sequence[set[int]],
        slots: Sequence[Buffer],
        offsets: Mapping[Buffer, int],
    ) -> None:
        self.steps, self.offsets = steps, offsets
        self.slot_of = {buffer: slot for slot, buffer in enumerate(slots)}
        self._lay_out_arguments(steps, offsets)
        self.scratch = -(-max([step.scratch for step in steps], default=0) // ALIGNMENT) * ALIGNMENT
        self._units: list[list[int]] = []
        self._needs: list[int] = []
        self.counter_bytes = 0
        self.stages = [self._stage(stage, steps, needs) for stage in stages]
        self.units = np.array(self._units, np.int64).reshape(-1, 8)
        self.needs = np.array(self._needs, np.int64)
        self.threads = max([stage.threads for stage in self.stages], default=1)
        self.all_native = len(self.stages) == 1 and bool(self._units)

    def _lay_out_arguments(self, steps: Sequence[Step], offsets: Mapping[Buffer, int]) -> None:
        words: list[int] = []
        calls, in_arena, patches = [], [], []
        for step in steps:
            entry = (step.kernel.address, 8 * len(words), step.tiles) if step.kernel else (0, 0, 0)
            calls.append((*entry, int(step.cost / max(step.tiles, 1)) + 1))
            for arg in step.args:
                if type(arg) is int:  # as most are
                    word = arg
                elif isinstance(arg, View):
                    buffer, word = arg.buffer, arg.offset * arg.dtype.itemsize
                    if buffer in self.slot_of:
                        patches.append((8 * len(words), self.slot_of[buffer], word))
                    elif buffer.source is Source.CONSTANT:
                        word += buffer.origin.ctypes.data
                    else:
                        in_arena.append(len(words))
                        word += offsets[buffer]
                elif isinstance(arg, Kernel):
                    word = arg.address
                else:
                    word = int(np.float64(arg).view(np.int64)) if isinstance(arg, float) else arg
                words.append(word)
        self.words = np.array(words, np.int64)
        self.in_arena = np.array(in_arena, np.intp)
        self.calls = np.array(calls, np.int64).reshape(-1, 4)
        self.patches = np.array(patches, np.int64).reshape(-1, 3)

    def _stage(self, stage: range, steps: Sequence[Step], needs: Sequence[set[int]]) -> Stage:
        """Group a stage's kernels into units, and weigh its work against its longest chain."""
        first = len(self._units)
        if steps[stage.start].kernel is None:
            return Stage(stage, range(0), 1)
        groups: list[list[int]] = []
        filled = np.inf
        for index in stage:
            cost = steps[index].cost
            if cost >= _CHEAP or filled >= _CHEAP:
                groups.append([])
                filled = 0
            groups[-1].append(index)
            filled += cost
        unit_of = {index: first + number for number, group in enumerate(groups) for index in group}
        finish: dict[int, float] = {}
        for unit, group in enumerate(groups, first):
            cost = sum(steps[index].cost for index in group)
            tiles = max(1, steps[group[0]].tiles) if cost >= _CHEAP and len(group) == 1 else 1
            needed = {unit_of[n] for index in group for n in needs[index] if n in unit_of} - {unit}
            ranges, listed = min(tiles, CORES), len(self._needs)
            self._needs += needed
            self._units.append(
                [group[0], group[-1] + 1, tiles, self.counter_bytes, ranges, listed, len(self._needs), 0]
            )
            self.counter_bytes += control.LINE * (1 + ranges)
            finish[unit] = max([finish[earlier] for earlier in needed], default=0) + cost / tiles
        work = sum(steps[index].cost for index in stage)
        threads = min(CORES, int(work / _PER_WORKER), int(work / max(*finish.values(), 1) + 0.8))
        return Stage(stage, range(first, len(self._units)), max(threads, 1))


@functools.cache
def replay_kernel(name: str) -> Callable[[int, int, int], int]:
    """Return "alone" or "shared" as a Python callable that releases the GIL."""
    word = ctypes.c_int64
    return ctypes.CFUNCTYPE(word, word, word, word)(Kernel("replay", name).address)
