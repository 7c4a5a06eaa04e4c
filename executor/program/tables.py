"""A program's steps as the flat tables that the replay kernels read."""

import ctypes
import functools
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from treadle.kernels import CORES, Kernel, control
from treadle.lowering import Source, View

if TYPE_CHECKING:
    from .program import Program

_CHEAP = 3_000  # nanoseconds: handing less than this to another core costs more than it saves
_PER_HELPER = 40_000  # nanoseconds of work that pay for waking a helper


class Stage(NamedTuple):
    """Steps that run together: kernels in one replay, or Python functions side by side."""

    steps: range
    units: range
    threads: int  # how many the work can keep busy


class Tables:
    """Everything about a replay that all frames share. Addresses of a frame's own memory are offsets here."""

    def __init__(self, program: "Program") -> None:
        self._lay_out_arguments(program)
        self.scratch = -(-max([step.scratch for step in program.steps], default=0) // 64) * 64
        self._units: list[list[int]] = []
        self._needs: list[int] = []
        self.counter_bytes = 0
        self.stages = [self._stage(program, steps) for steps in program.stages]
        self.units = np.array(self._units, np.int64).reshape(-1, 8)
        self.needs = np.array(self._needs, np.int64)
        self.seats = max([stage.threads for stage in self.stages], default=1)
        self.all_native = len(self.stages) == 1 and bool(self._units)

    def _lay_out_arguments(self, program: "Program") -> None:
        self.slot_of = {buffer: slot for slot, buffer in enumerate(program.slots)}
        words: list[int] = []
        calls, in_arena, patches = [], [], []
        for step in program.steps:
            entry = (step.kernel.address, 8 * len(words), step.tiles) if step.kernel else (0, 0, 0)
            calls.append((*entry, int(step.cost / max(step.tiles, 1)) + 1))
            for arg in step.args:
                if isinstance(arg, View):
                    buffer, word = arg.buffer, arg.offset * arg.dtype.itemsize
                    if buffer in self.slot_of:
                        patches.append((8 * len(words), self.slot_of[buffer], word))
                    elif buffer.source is Source.CONSTANT:
                        word += buffer.origin.ctypes.data
                    else:
                        in_arena.append(len(words))
                        word += program.offsets[buffer]
                elif isinstance(arg, Kernel):
                    word = arg.address
                else:
                    word = int(np.float64(arg).view(np.int64)) if isinstance(arg, float) else arg
                words.append(word)
        self.words = np.array(words, np.int64)
        self.in_arena = np.array(in_arena, np.intp)
        self.calls = np.array(calls, np.int64).reshape(-1, 4)
        self.patches = np.array(patches, np.int64).reshape(-1, 3)

    def _stage(self, program: "Program", steps: range) -> Stage:
        """Group a stage's kernels into units, and weigh its work against its longest chain."""
        first = len(self._units)
        if program.steps[steps.start].kernel is None:
            return Stage(steps, range(0), 1)
        groups: list[list[int]] = []
        filled = np.inf
        for index in steps:
            cost = program.steps[index].cost
            if cost >= _CHEAP or filled >= _CHEAP:
                groups.append([])
                filled = 0
            groups[-1].append(index)
            filled += cost
        unit_of = {index: first + number for number, group in enumerate(groups) for index in group}
        finish: dict[int, float] = {}
        for unit, group in enumerate(groups, first):
            cost = sum(program.steps[index].cost for index in group)
            tiles = max(1, program.steps[group[0]].tiles) if cost >= _CHEAP and len(group) == 1 else 1
            needed = {unit_of[n] for index in group for n in program.needs[index] if n in unit_of} - {unit}
            ranges, listed = min(tiles, CORES), len(self._needs)
            self._needs += needed
            self._units.append(
                [group[0], group[-1] + 1, tiles, self.counter_bytes, ranges, listed, len(self._needs), 0]
            )
            self.counter_bytes += control.LINE * (1 + ranges)
            finish[unit] = max([finish[earlier] for earlier in needed], default=0) + cost / tiles
        work = sum(program.steps[index].cost for index in steps)
        threads = min(CORES, int(work / _PER_HELPER), int(work / max(*finish.values(), 1) + 0.8))
        return Stage(steps, range(first, len(self._units)), max(threads, 1))


@functools.cache
def replay_kernel(name: str) -> Any:
    """Return "alone" or "shared" as a Python callable that releases the GIL."""
    word = ctypes.c_int64
    return ctypes.CFUNCTYPE(word, word, word, word)(Kernel("replay", name).address)
