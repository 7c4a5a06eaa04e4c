"""A program's steps as the flat tables that the replay kernels read, laid out in the cells of a tape."""

import functools
import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from treadle.graph.sizes import Size, SizedArray
from treadle.kernels import CORES, Kernel, control
from treadle.kernels.arguments import sizing as at
from treadle.kernels.arguments.sizing import Group, Lists, Load, StageRow, Totals
from treadle.lowering import ALIGNMENT, Buffer, Source, Step, View
from treadle.lowering.steps import EitherKernel

from .arena import Arena
from .tape import Block, Cell, Tape, bits, native

_CHEAP = 3_000  # nanoseconds: handing less than this to another core costs more than it saves
_PER_WORKER = 40_000  # nanoseconds of work that pay for waking a worker
_UNIT = len(control.UNIT)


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
        load_arguments: The address of those of the kernel that copies the tables into a frame.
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
        ] = {}  # the cells with the addresses of constants that follow from sizes
        in_arena = self._lay_out(tape, steps, slot_of, arena)
        rows = [StageRow(span.start, span.stop, int(steps[span.start].kernel is not None)) for span in stages]
        users = [(life.first, *life.users) for life in arena.lifetimes]
        costs = tape.table([tape.whole(step.cost, at.LONGEST_TIME) for step in steps])
        scratches = tape.table([step.scratch for step in steps])
        work = tape.reserve([0] * (3 * len(steps) + 4 * (len(users) + 2)))
        room = sum(map(len, needs)) + 2 * sum(map(len, users))
        listed = tape.emit(at.MULTIPLY_ADD, tape.cell(tape.reserve([0] * room)), tape.cell(8), tape.address)
        self.stages = tape.reserve(itertools.chain(*rows))
        self.totals = tape.table(Totals(1, 0, 0, Cell(listed), room, 0))  # type: ignore[arg-type]
        self._lists: list[np.ndarray] = []
        arguments = Group(
            step_needs=self._listed(needs), piece_users=self._listed(users),
            step_count=len(steps), stage_count=len(stages), piece_count=len(users),
            cores=CORES, cheap=_CHEAP, per_worker=_PER_WORKER, counters=self.frame_bytes,
            costs=costs, scratches=scratches, offsets=arena.offsets, ends=arena.ends,
            calls=self.calls, stages=self.stages, units=self.units, totals=self.totals, work=work,
        )  # fmt: skip
        self._arguments = np.array([*arguments], np.int64)
        places = {
            name: getattr(self, name) for name in ("words", "calls", "patches", "units", "end", "totals")
        }
        self._load = np.array([*Load(**places, in_arena=in_arena)], np.int64)
        self.load_arguments = self._load.ctypes.data
        if steps:
            tape.emit(
                at.CALL_KERNEL,
                tape.cell(Kernel("sizing", "group").address),
                tape.cell(self._arguments.ctypes.data),
            )
            spare = tape.emit(at.MULTIPLY_ADD, self.totals + at.TOTALS.count, tape.cell(-1), tape.cell(room))
            tape.stop(self._group_with_more_room, at.IS_NOT_NEGATIVE, spare)

    def _lay_out(
        self, tape: Tape, steps: Sequence[Step], slot_of: Mapping[Buffer, int], arena: Arena
    ) -> list[int]:
        """Put the tables on the tape. Return which words are offsets into the arena."""
        words: list[Any] = []
        calls: list[Any] = []
        patches: list[Any] = []
        in_arena: list[int] = []
        late: list[tuple[int, int, int, int]] = []  # (word, a, b, c) for the cells whose a * b + c it gets
        for step in steps:
            calls += (step.kernel.address, 8 * len(words), step.tiles, 0) if step.kernel else (0, 0, 0, 0)
            for view in step.views:
                if type(view.buffer.origin) is SizedArray:
                    self._address(tape, view.buffer)
            for arg in step.args:
                kind, word = type(arg), 0
                if kind is int or kind is Size:
                    word = arg  # type: ignore[assignment]
                elif kind is View:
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
        for word, *operands in late:
            tape.fields += at.MULTIPLY_ADD, self.words + word, *operands
        return in_arena

    def _address(self, tape: Tape, constant: Buffer) -> int:
        if type(constant.origin) is not SizedArray:
            return tape.cell(constant.origin.ctypes.data)
        if constant not in self._sized:
            self._sized[constant] = tape.in_python(functools.partial(_make_constant, constant))
        return self._sized[constant]

    def _listed(self, lists: Sequence[Collection[int]]) -> Lists:
        starts = np.array([0, *itertools.accumulate(map(len, lists))], np.int64)
        self._lists += starts, np.array([*itertools.chain.from_iterable(lists)], np.int64)
        return Lists(starts=starts.ctypes.data, items=self._lists[-1].ctypes.data)

    def _group_with_more_room(self, block: Block) -> None:
        totals = block.cells[self.totals :]
        needs = block.kept[self] = np.empty(totals[at.TOTALS.count], np.int64)
        totals[at.TOTALS.needs], totals[at.TOTALS.room] = needs.ctypes.data, len(needs)
        native("sizing", "group")(self._arguments.ctypes.data, 0, block.address)


def _make_constant(buffer: Buffer, block: Block) -> int:
    """Make a constant that follows from sizes, and return its address. It must be laid out as steps expect."""
    array = block.kept[buffer] = block.values.of(buffer.origin)
    shape, strides = block.values.of((buffer.origin.shape, buffer.strides))
    axes = zip(shape, strides, array.strides, strict=True)
    if array.shape != shape or (array.size and any(n > 1 and a * array.itemsize != b for n, a, b in axes)):
        raise ValueError
    return array.ctypes.data
