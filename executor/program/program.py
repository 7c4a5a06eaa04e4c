"""A program: lowered steps with an order, a memory plan, and compiled kernels."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from treadle.engine import Engine
from treadle.lowering import ALIGNMENT, Buffer, Source, Step, View

from .frame import Arrays, Frame
from .memory_plan import MemoryPlan, Placement
from .placement import extent, lower_bound, place, reuses
from .schedule import Access, Lifetime, schedule
from .tables import Tables


class Program:
    """Steps that fill the buffers of `outputs`. Any number of threads may run it at once.

    Attributes:
        slots: The buffers whose arrays each run supplies: inputs and the like, then the outputs.
        needs: For each step, those that must be done before it starts. Reuse of memory is among them.
        pause: The number of stages before the pause.
        offsets: The place of each buffer that lives in an arena, the host's or the device's.
    """

    def __init__(self, steps: Sequence[Step], outputs: Sequence[View], keep_bytes: float = np.inf) -> None:
        results = [view.buffer for view in outputs]
        numbers: dict[Buffer, int] = {}

        def number(buffers: Sequence[Buffer]) -> tuple[int, ...]:
            return tuple([numbers.setdefault(buffer, len(numbers)) for buffer in buffers])

        def access(step: Step) -> Access:
            touched = number(step.reads), number(step.writes), tuple(map(number, step.overwrites))
            return Access(*touched, step.place, step.after_pause)

        accesses = tuple(map(access, steps))
        buffers, returned = list(numbers), set(results)
        managed = [b for b in buffers if b.source is Source.TEMPORARY and b not in returned]
        plan = schedule(accesses, frozenset(number(managed)))
        self.steps = [steps[index] for index in plan.order]
        self.pause = sum(not self.steps[stage.start].after_pause for stage in plan.stages)
        self.slots = [b for b in buffers if b.source not in (Source.TEMPORARY, Source.CONSTANT)] + results

        self.offsets: dict[Buffer, int] = {}
        self.needs = [set(needed) for needed in plan.needs]
        host, device = (self._arena(plan.lifetimes, buffers, on_device) for on_device in (False, True))
        self.uses_device = any(step.on_device for step in steps)
        self.memory = dataclasses.replace(host, device=device) if self.uses_device else host
        for step in steps:
            if load := getattr(step.function, "load", None):  # the GPU's kernels compile at bind too
                load()
        self.tables = Tables(self.steps, plan.stages, self.needs, self.slots, self.offsets)
        self._idle: list[Frame] = []
        self._keeps_frames = self.memory.arena_bytes <= keep_bytes

    def _arena(self, lifetimes: Sequence[Lifetime], buffers: Sequence[Buffer], on_device: bool) -> MemoryPlan:
        """Place the lifetimes of one arena, and order the steps that reuse its bytes."""
        lifetimes = [life for life in lifetimes if buffers[life.buffers[0]].on_device is on_device]
        pieces = [[buffers[index] for index in life.buffers] for life in lifetimes]
        sizes = [max(-(-piece[0].high // ALIGNMENT), 1) * ALIGNMENT for piece in pieces]
        offsets = place(lifetimes, sizes)
        self.offsets |= {buffer: at for piece, at in zip(pieces, offsets, strict=True) for buffer in piece}
        for later, earlier in reuses(offsets, sizes):
            self.needs[lifetimes[later].first].update(lifetimes[earlier].users)
        return MemoryPlan(
            arena_bytes=extent(offsets, sizes),
            lower_bound_bytes=lower_bound(lifetimes, sizes),
            unshared_bytes=sum(size * len(piece) for size, piece in zip(sizes, pieces, strict=True)),
            buffers=tuple(
                Placement(piece[0].origin, offset, size, life.start, life.end, tuple(b.origin for b in piece))
                for piece, offset, size, life in zip(pieces, offsets, sizes, lifetimes, strict=True)
            ),
        )

    def run(self, engine: Engine, arrays: Arrays) -> None:
        """Run on this thread, with one array for each slot, laid out as its buffer was."""
        try:
            frame = self._idle.pop()
        except IndexError:
            frame = Frame(self.tables, self.memory)
        frame.run(engine, arrays)
        # A frame that failed or was interrupted is not used again.
        if self._keeps_frames:
            self._idle.append(frame)

    def run_on_any(
        self, engine: Engine, arrays: Arrays, frame: Frame | None = None, stages: slice | None = None
    ) -> None:
        """Run with aligned, C-ordered copies in place of arrays that are not aligned.

        With a `frame`, run only some `stages` in it.
        """
        copies = tuple([a.copy() if isinstance(a, np.ndarray) and not a.flags.aligned else a for a in arrays])
        if frame is None:
            self.run(engine, copies)
        else:
            frame.run(engine, copies, stages)
        for buffer, array, copy in zip(self.slots, arrays, copies, strict=True):
            if copy is not array and any(buffer in step.writes for step in self.steps):
                np.copyto(array, copy)
