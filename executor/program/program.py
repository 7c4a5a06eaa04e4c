"""A program: lowered steps with an order, a memory plan and compiled kernels, for a regime of sizes."""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from treadle.graph import Shape, cached_property
from treadle.graph.sizes import Guard, Regime
from treadle.kernels.arguments import sizing as at
from treadle.kernels.arguments.replay import CALL
from treadle.kernels.arguments.sizing import StageRow
from treadle.lowering import Buffer, Source, Step, View

from .arena import Arena
from .memory_plan import MemoryPlan
from .schedule import Access, schedule
from .tables import Tables
from .tape import Block, Cell, Tape, native

_FEW_STEPS, _INSTANT = 32, 3_000  # the second in nanoseconds


class Program:
    """Steps that fill the buffers of `outputs`, at all the sizes that a closed regime allows.

    Attributes:
        slots: The buffers whose arrays each run supplies: inputs and the like, derived ones, and the outputs.
        pause: The number of steps before the pause.
        outputs: For each output, the cells of its shape, and its dtype.
        is_plain: Whether it is a row of kernels, none of which jumps, can fail or reads a derived array.
        host: The arena in main memory. `device` is the GPU's.
        reported: The cells in which the tape leaves the sizes that were passed under this name.
    """

    def __init__(
        self, steps: Sequence[Step], outputs: Sequence[View], regime: Regime, reported: Sequence[int] = ()
    ) -> None:
        results = [view.buffer for view in outputs]
        numbers: dict[Buffer, int] = {}

        def number(buffers: Sequence[Buffer]) -> tuple[int, ...]:
            return tuple([numbers.setdefault(buffer, len(numbers)) for buffer in buffers])

        def access(step: Step) -> Access:
            touched = number(step.reads), number(step.writes), tuple(map(number, step.overwrites))
            back = step.target.block if step.target and step.target.block <= step.block else None
            return Access(*touched, step.place, step.block, step.is_serial, back)

        accesses = tuple(map(access, steps))
        buffers, returned = list(numbers), set(results)
        managed = [b for b in buffers if b.source is Source.TEMPORARY and b not in returned]
        plan = schedule(accesses, frozenset(number(managed)))
        self.steps = [steps[index] for index in plan.order]
        self.pause = sum(not step.block for step in steps)
        supplied = [b for b in buffers if b.source not in (Source.TEMPORARY, Source.CONSTANT)]
        self.slots = sorted(supplied, key=lambda buffer: buffer.source is Source.DERIVED) + results
        self.slot_of = {buffer: slot for slot, buffer in enumerate(self.slots)}
        self.uses_device = any(step.on_device for step in steps)
        self.has_kernels = any(step.kernel for step in steps)
        self.has_loops = any(access.repeats_from is not None for access in accesses)
        self.is_native = self.has_kernels and all(step.kernel for step in steps)
        self.is_plain = self.is_native and not any(step.function or step.target for step in steps)
        self.is_plain &= all(buffer.source is not Source.DERIVED for buffer in supplied)

        self.regime, self._tape = regime, (tape := Tape(regime))
        pauses = self.pause < len(steps) and not any(step.target for step in steps)
        self.host, self.device = (
            Arena(
                tape, [t for t in plan.lifetimes if buffers[t.buffers[0]].on_device is side], buffers, pauses
            )
            for side in (False, True)
        )
        self.tables = Tables(tape, self.steps, plan.stages, plan.needs, self.slot_of, self.host)
        # What a `Sizing` needs, side by side for one read
        stages = range(self.tables.stages, self.tables.stages + len(at.STAGE) * len(plan.stages))
        totals = [self.tables.totals + field for field in at.TOTALS[:3]]
        report = [*map(Cell, [*totals, self.host.extent, *stages])]
        self._report = slice(start := tape.table(report), start + len(report))
        self._stages = [slice(n, n + len(at.STAGE)) for n in range(4, len(report), len(at.STAGE))]
        self.outputs = [(slice(n := tape.table(view.shape), n + view.ndim), view.dtype) for view in outputs]
        self.reported = slice(start := tape.table(reported), start + len(reported))
        tape.finish()

    @cached_property
    def load(self) -> Callable[[int, int], int]:
        """Copies tables into a frame, given the addresses of its control block and of a sizing."""
        return functools.partial(native("sizing", "load"), self.tables.load_arguments)

    @cached_property
    def alone(self) -> Callable[[int, int, int], int] | None:
        """The kernel that replays on one thread, if there is anything to replay."""
        return native("replay", "alone") if self.has_kernels else None

    def sized(self, inputs: Sequence[int]) -> "Sizing | Guard | None":
        """Return the tables for these inputs of the regime. If they are outside it, as `Tape.run`."""
        if not isinstance(block := self._tape.run(inputs), Block):
            return block
        report = block.cells[self._report].tolist()
        stages = []
        for span in self._stages:
            stages.append(tuple.__new__(StageRow, report[span]))  # for speed, as in `Tape.run`
        return Sizing(self, block, stages, *report[:4])

    def sized_within(self, inputs: Sequence[int] | None = None) -> "Sizing":
        """Return the tables for inputs that pass the guards; by default, for those that were lowered."""
        if not isinstance(sizing := self.sized(inputs or self.regime.inputs), Sizing):
            raise OverflowError("the sizes of this graph cannot be computed in 64 bits")
        return sizing


class Sizing:
    """A program's tables for one set of sizes. They never change, so any number of frames may copy them.

    Attributes:
        block: The cells of the program's tape, at `address`.
        values: What the regime's symbolic sizes come to.
        threads: The most that any stage can keep busy. Each has `scratch` bytes.
        stages: Steps that run together: kernels in one replay, or Python functions side by side.
    """

    def __init__(
        self, program: Program, block: Block, stages: list[StageRow],
        threads: int, scratch: int, counter_bytes: int, arena_bytes: int,
    ) -> None:  # fmt: skip
        self.program, self.stages = program, stages
        self.block, self.address, self.values, self.kept = block
        self.threads, self.scratch, self.counter_bytes, self.arena_bytes = (
            threads,
            scratch,
            counter_bytes,
            arena_bytes,
        )
        self._layouts: dict[View, Any] = {}

    @cached_property
    def outputs(self) -> list[tuple[Shape, np.dtype]]:
        """The shape and dtype of each output."""
        cells = self.block
        return [(tuple(cells[span]), dtype) for span, dtype in self.program.outputs]

    @cached_property
    def is_instant(self) -> bool:
        """Whether it is plain, and is over in about the time that a task takes to start and to end."""
        program = self.program
        if not program.is_plain or len(program.steps) > _FEW_STEPS:
            return False
        calls, row = self.block[program.tables.calls : program.tables.patches], len(CALL)
        return sum(map(operator.mul, calls[CALL.tiles :: row], calls[CALL.tile_cost :: row])) < _INSTANT

    def output(self, index: int) -> tuple[Shape, np.dtype]:
        """Return the shape and dtype of one output."""
        span, dtype = self.program.outputs[index]
        return tuple(self.block[span]), dtype

    @cached_property
    def memory(self) -> MemoryPlan:
        """The memory plan at these sizes."""
        program = self.program
        host = program.host.plan(self.block)
        return (
            dataclasses.replace(host, device=program.device.plan(self.block)) if program.uses_device else host
        )

    @cached_property
    def stretches(self) -> dict[int, StageRow]:
        """What runs in one go, by each stage's first step.

        That is the stage, or all the kernels round it that one thread runs. So a loop of those is one call.
        """
        stretches: dict[int, StageRow] = {}
        for is_joined, group in itertools.groupby(self.stages, lambda s: s.is_native and s.threads == 1):
            stages = list(group)
            whole = stages[0]._replace(end_step=stages[-1].end_step)
            stretches |= {stage.first_step: whole if is_joined else stage for stage in stages}
        return stretches

    def layout(self, view: View) -> tuple[Shape, Shape, int, int, int | None]:
        """Return a view's shape, strides and offset, its buffer's end, and the buffer's place in an arena."""
        if (layout := self._layouts.get(view)) is None:
            arena = self.program.device if view.buffer.on_device else self.program.host
            cell = arena.cell_of.get(view.buffer)
            sizes = self.values.of((view.shape, view.strides, view.offset, view.buffer.high))
            layout = self._layouts[view] = (*sizes, None if cell is None else self.block[cell])
        return layout
