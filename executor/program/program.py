"""A program: lowered steps with an order, a memory plan and compiled kernels, for a regime of sizes."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from treadle.graph import Shape, cached_property
from treadle.graph.sizes import Guard, Regime, SizedArray, Values
from treadle.kernels.arguments import sizing as at
from treadle.kernels.arguments.sizing import StageRow
from treadle.lowering import ALIGNMENT, Buffer, Source, Step, View

from .arena import Arena
from .memory_plan import MemoryPlan
from .schedule import Access, schedule
from .tables import Tables
from .tape import Tape


class Program:
    """Steps that fill the buffers of `outputs`, at all the sizes that a closed regime allows.

    Attributes:
        slots: The buffers whose arrays each run supplies: inputs and the like, then the outputs.
        pause: The number of stages before the pause.
        host: The arena in main memory. `device` is the GPU's.
    """

    def __init__(self, steps: Sequence[Step], outputs: Sequence[View], regime: Regime) -> None:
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
        self.slot_of = {buffer: slot for slot, buffer in enumerate(self.slots)}
        self.uses_device = any(step.on_device for step in steps)
        self.has_kernels = any(step.kernel for step in steps)
        self.is_one_stage = self.has_kernels and len(plan.stages) == 1
        self._sized = [b for b in buffers if type(b.origin) is SizedArray]

        self.regime, self._tape = regime, (tape := Tape(regime))
        self.host, self.device = (
            Arena(tape, [t for t in plan.lifetimes if buffers[t.buffers[0]].on_device is side], buffers)
            for side in (False, True)
        )
        self.tables = Tables(tape, self.steps, plan.stages, plan.needs, self.slot_of, self.host)
        self._shapes = tape.table([size for view in outputs for size in view.shape])
        edges = itertools.pairwise(itertools.accumulate([view.ndim for view in outputs], initial=0))
        self._outputs = [(*span, view.dtype) for span, view in zip(edges, outputs, strict=True)]
        self._rank = sum(view.ndim for view in outputs)
        self.tables.finish(len(tape.cells))
        tape.finish()

    def sized(self, inputs: list[int]) -> "Sizing | Guard | None":
        """Return the tables for these inputs of the regime. If it does not hold them, answer as `Tape.run`."""
        values = Values(self.regime, inputs)
        while True:
            found = self._tape.run(values, self.tables.room)
            if type(found) is not tuple or (constants := self._constants(values)) is None:
                return found if isinstance(found, Guard) else None
            block, address = found
            self.host.arrange(block, address)
            self.device.arrange(block, address)
            if self.tables.complete(block, address, constants):
                sizes = block[self._shapes : self._shapes + self._rank].tolist()
                outputs = [(tuple(sizes[start:end]), dtype) for start, end, dtype in self._outputs]
                return Sizing(self, values, block, address, outputs, constants)

    def _constants(self, values: Values) -> dict[Buffer, np.ndarray] | None:
        """Make the constants that follow from sizes. Return None unless each is laid out as the steps expect."""
        constants = {}
        for buffer in self._sized:
            try:
                array = constants[buffer] = values.of(buffer.origin)
            except (ValueError, IndexError):  # a lowering for these sizes will raise it again, and say where
                return None
            shape, strides = values.of((buffer.origin.shape, buffer.strides))
            axes = zip(shape, strides, array.strides, strict=False)
            if array.shape != shape or any(n > 1 and a * array.itemsize != b for n, a, b in axes):
                return None
        return constants

    def sized_within(self, inputs: list[int] | None = None) -> "Sizing":
        """Return the tables for inputs that pass the guards; by default, for those that were lowered."""
        if not isinstance(sizing := self.sized(inputs or self.regime.inputs), Sizing):
            raise OverflowError("the sizes of this graph cannot be computed in 64 bits")
        return sizing


class Sizing:
    """A program's tables for one set of sizes. They never change, so any number of frames may copy them.

    Attributes:
        block: The cells of the program's tape, at `address`.
        outputs: The shape and dtype of each output.
        constants: The array of each constant that follows from sizes.
        threads: The most that any stage can keep busy. Each has `scratch` bytes.
    """

    def __init__(
        self,
        program: Program,
        values: Values,
        block: np.ndarray,
        address: int,
        outputs: list[tuple[Shape, np.dtype]],
        constants: dict[Buffer, np.ndarray],
    ) -> None:
        self.program, self.values, self.outputs, self.constants = program, values, outputs, constants
        self.block, self.address = block, address
        totals = program.tables.totals
        self.threads, scratch, self.counter_bytes, _ = block[totals : totals + len(at.TOTALS)].tolist()
        self.scratch = -(-scratch // ALIGNMENT) * ALIGNMENT
        self.arena_bytes = int(block[program.host.extent])
        self._layouts: dict[View, Any] = {}

    @cached_property
    def stages(self) -> list[StageRow]:
        """Steps that run together: kernels in one replay, or Python functions side by side."""
        tables = self.program.tables
        return [
            *map(
                StageRow._make, self.block[tables.stages : tables.totals].reshape(-1, len(at.STAGE)).tolist()
            )
        ]

    @cached_property
    def memory(self) -> MemoryPlan:
        """The memory plan at these sizes."""
        program = self.program
        host = program.host.plan(self.block)
        return (
            dataclasses.replace(host, device=program.device.plan(self.block)) if program.uses_device else host
        )

    def layout(self, view: View) -> tuple[Shape, Shape, int, int, int | None]:
        """Return a view's shape, strides and offset, its buffer's end, and that buffer's place in its arena."""
        if (layout := self._layouts.get(view)) is None:
            arena = self.program.device if view.buffer.on_device else self.program.host
            cell = arena.cell_of.get(view.buffer)
            sizes = self.values.of((view.shape, view.strides, view.offset, view.buffer.high))
            layout = self._layouts[view] = (*sizes, None if cell is None else int(self.block[cell]))
        return layout
