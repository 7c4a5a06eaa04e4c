"""A program's steps as the flat tables that the replay kernels read, laid out in the cells of a tape."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from treadle.graph.sizes import SizedArray
from treadle.kernels import CORES, Kernel, control
from treadle.kernels.arguments import sizing as at
from treadle.kernels.arguments.sizing import Group, Lists, StageRow
from treadle.lowering import ALIGNMENT, Buffer, Source, Step, View
from treadle.lowering.steps import EitherKernel

from .arena import Arena
from .tape import Code, Tape, bits, native

_CHEAP = 3_000  # nanoseconds: handing less than this to another core costs more than it saves
_PER_WORKER = 40_000  # nanoseconds of work that pay for waking a worker
_CALL, _PATCH, _UNIT = (len(row) for row in (control.CALL, control.PATCH, control.UNIT))


class Tables:
    """Where each table lies, for all sizes. Addresses of a frame's own memory are offsets here.

    `Program` describes the arguments. A unit is what threads claim: one step's tiles, or a run of cheap steps.
    A frame copies the cells from `words` to `end`, and has its counters after them.

    Attributes:
        words: The first cell of the arguments of all the kernel steps, one after another.
        calls: The same for the table of each step's kernel, the byte of its first word, its tiles and their cost.
        patches: For each word that points into a run's array: its byte, the array's slot, and the offset.
        units: For each unit: its steps, its tiles, its counters, and its span of the needs.
        stages: A `StageRow` for each stage, and then the `Totals`.
        in_arena: Which of a frame's cells are offsets into its arena.
        in_frame: Which are offsets from its first cell.
    """

    def __init__(
        self,
        tape: Tape,
        steps: Sequence[Step],
        stages: Sequence[range],
        needs: Sequence[Collection[int]],
        slot_of: Mapping[Buffer, int],
        arena: Arena,
    ) -> None:
        self._sized: dict[
            Buffer, int
        ] = {}  # the cell with the address of each constant that follows from sizes
        self._lay_out(tape, steps, slot_of, arena)
        rows = [
            StageRow(stage.start, stage.stop, int(steps[stage.start].kernel is not None)) for stage in stages
        ]
        self.stages = tape.reserve([*itertools.chain(*rows), 1, 0, 0, 0])
        self.totals = self.stages + len(rows) * len(at.STAGE)
        self.costs = tape.table([tape.whole(step.cost, at.LONGEST_TIME) for step in steps])
        scratches = tape.table([step.scratch for step in steps])
        users = [(life.first, *life.users) for life in arena.lifetimes]
        self._lists: list[np.ndarray] = []
        self._work = 3 * len(steps) + 4 * (len(users) + 2)
        self._needs_room = sum(map(len, needs)) + 3 * sum(map(len, users))
        self._group: dict[str, Any] = {
            "step_needs": self._listed(needs), "piece_users": self._listed(users),
            "step_count": len(steps), "stage_count": len(stages), "piece_count": len(users),
            "cores": CORES, "cheap": _CHEAP, "per_worker": _PER_WORKER, "counters": self.frame_bytes,
            "costs": self.costs, "scratches": scratches, "offsets": arena.offsets, "ends": arena.ends,
            "calls": self.calls, "stages": self.stages, "units": self.units, "totals": self.totals,
        }  # fmt: skip

    def _lay_out(
        self, tape: Tape, steps: Sequence[Step], slot_of: Mapping[Buffer, int], arena: Arena
    ) -> None:
        words: list[Any] = []
        calls: list[Any] = []
        patches: list[Any] = []
        in_arena: list[int] = []
        late: list[tuple[int, int, int, int]] = []  # (word, a, b, c) for the cells whose a * b + c it gets
        for step in steps:
            calls += (step.kernel.address, 8 * len(words), step.tiles, 0) if step.kernel else (0, 0, 0, 0)
            for arg in step.args:
                kind, word = type(arg), 0
                if kind is View:
                    buffer, offset, item = arg.buffer, arg.offset, arg.dtype.itemsize  # type: ignore[union-attr]
                    if buffer in slot_of:
                        patches += 8 * len(words), slot_of[buffer], tape.scaled(offset, item)
                    else:
                        in_arena += [len(words)] * (buffer.source is not Source.CONSTANT)
                        base = arena.cell_of.get(buffer) or self._address(tape, buffer)
                        late.append((len(words), tape.cell(offset), tape.cell(item), base))
                elif kind is EitherKernel:
                    difference, first, second = arg  # type: ignore[misc]
                    chosen = tape.emit(
                        at.SELECT, *map(tape.cell, (difference, first.address, second.address))
                    )
                    late.append((len(words), chosen, tape.one, tape.zero))
                else:
                    word = arg.address if kind is Kernel else bits(arg) if kind is float else arg  # type: ignore[union-attr, arg-type, assignment]
                words.append(word)
        self.words = tape.table([*words, *calls, *patches, *[0] * (_UNIT * len(steps))])
        self.calls = self.words + len(words)
        self.patches = self.calls + len(calls)
        self.units = self.patches + len(patches)
        self.end = self.units + _UNIT * len(steps)
        self.frame_bytes = -(-8 * (self.end - self.words) // ALIGNMENT) * ALIGNMENT
        self._addresses = Code(
            [n for word, *rest in late for n in (at.MULTIPLY_ADD, self.words + word, *rest)]
        )
        self.in_arena = np.array(in_arena, np.intp)
        columns = [
            range(self.calls + control.CALL.args, self.patches, _CALL),
            range(self.patches + control.PATCH.word, self.units, _PATCH),
            range(self.units + control.UNIT.counters, self.end, _UNIT),
        ]
        self.in_frame = np.array([*itertools.chain(*columns)], np.intp) - self.words

    def _address(self, tape: Tape, constant: Buffer) -> int:
        if type(constant.origin) is not SizedArray:
            return tape.cell(constant.origin.ctypes.data)
        if constant not in self._sized:
            self._sized[constant] = tape.reserve([0])
        return self._sized[constant]

    def _listed(self, lists: Sequence[Collection[int]]) -> Lists:
        starts = np.array([0, *itertools.accumulate(map(len, lists))], np.int64)
        self._lists += starts, np.array([*itertools.chain.from_iterable(lists)], np.int64)
        return Lists(starts=starts.ctypes.data, items=self._lists[-1].ctypes.data)

    def finish(self, cells: int) -> None:
        """Put the kernel's working space and the needs after the tape's `cells`."""
        self.needs = cells + self._work
        self._arguments = np.array([*Group(**self._group, work=cells, needs=self.needs)], np.int64)
        self._arguments_address = self._arguments.ctypes.data

    @property
    def room(self) -> int:
        """The cells that `complete` needs after the tape's own."""
        return self._work + self._needs_room

    def complete(self, block: np.ndarray, address: int, constants: Mapping[Buffer, np.ndarray]) -> bool:
        """Fill in addresses and units, once the arena is arranged. If there was too little `room`, raise it."""
        for buffer, cell in self._sized.items():
            block[cell] = constants[buffer].ctypes.data
        self._addresses.run(address)
        if self.totals == self.stages:
            return True
        native("sizing", "group")(self._arguments_address, room := len(block) - self.needs, address)
        needed = int(block[self.totals + at.TOTALS.needs])
        self._needs_room = max(self._needs_room, needed)
        return needed <= room
