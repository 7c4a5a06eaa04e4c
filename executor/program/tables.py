"""A program's steps as the flat tables that the replay kernels read, laid out in the cells of a tape."""

import bisect
import functools
import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from treadle.graph.sizes import SizedArray
from treadle.kernels import CORES, Kernel, control
from treadle.kernels.arguments import sizing as at
from treadle.kernels.arguments.sizing import Group, Lists, Load, StageRow, Totals
from treadle.lowering import ALIGNMENT, Buffer, Step, View
from treadle.lowering.layout import ceil_div
from treadle.lowering.steps import EitherKernel

from .arena import Arena
from .tape import Block, Cell, Tape, bits, native

_CHEAP = 3_000  # nanoseconds: handing less than this to another core costs more than it saves
_PER_WORKER = 40_000  # nanoseconds of work that pay for waking a worker
_UNIT = len(control.UNIT)


class _Words:
    """The arguments of all the kernel steps, one after another.

    Attributes:
        fixed: What each word is at all sizes.
        fills: A word, and a cell of the tape that is added to it, in pairs.
        in_arena: The words that are offsets into the arena.
        patches: For each word that points into a run's array: its byte, the array's slot, and the offset.
    """

    def __init__(self, tape: Tape, slot_of: Mapping[Buffer, int], arena: Arena) -> None:
        self._tape, self._slot_of, self._cell_of = tape, slot_of, arena.cell_of
        self._sized: dict[Buffer, int] = {}
        self.fixed: list[int] = []
        self.fills: list[int] = []
        self.in_arena: list[int] = []
        self.patches: list[Any] = []

    def add(self, args: Iterable[Any]) -> None:
        """Append the arguments of a step."""
        tape, fixed, fills = self._tape, self.fixed, self.fills
        for arg in args:
            kind = type(arg)
            if kind is int:  # as most are
                fixed.append(arg)
            elif kind is View:
                fixed.append(self._address(arg, len(fixed)))
            elif kind is Kernel or kind is float:
                fixed.append(arg.address if kind is Kernel else bits(arg))
            else:
                fills += len(fixed), self._choice(arg) if kind is EitherKernel else tape.cell(arg)
                fixed.append(0)

    def kernel(self, kernel: Kernel | EitherKernel) -> Any:
        """Return a kernel's address, or the cell that will hold it."""
        return kernel.address if isinstance(kernel, Kernel) else Cell(self._choice(kernel))

    def _choice(self, either: EitherKernel) -> int:
        operands = either.difference, either.first.address, either.second.address
        return self._tape.emit(at.SELECT, *map(self._tape.cell, operands))

    def _address(self, view: View, word: int) -> int:
        buffer, offset = view.buffer, self._tape.scaled(view.offset, view.dtype.itemsize)
        if buffer in self._slot_of:
            self.patches += 8 * word, self._slot_of[buffer], offset
            return 0
        if isinstance(offset, Cell):
            self.fills += word, offset.number
            offset = 0
        if buffer in self._cell_of:
            self.in_arena.append(word)
            self.fills += word, self._cell_of[buffer]
        elif type(buffer.origin) is SizedArray:
            self.fills += word, self._in_cells(buffer) or self.sized_constant(buffer)
        else:
            offset += buffer.origin.ctypes.data
        return offset

    def _in_cells(self, buffer: Buffer) -> int | None:
        """Have the tape's own cells hold a few sizes. Return the cell with their address."""
        tape, elements = self._tape, buffer.origin.elements
        if elements is None or buffer.origin.dtype != np.int64:
            return None
        return tape.emit(at.MULTIPLY_ADD, tape.cell(tape.table([*elements.flat])), tape.cell(8), tape.address)

    def sized_constant(self, buffer: Buffer) -> int:
        """Have the tape make a constant that follows from sizes. Return the cell with its address."""
        if buffer not in self._sized:
            self._sized[buffer] = self._tape.in_python(functools.partial(_make_constant, buffer))
        return self._sized[buffer]


class Tables:
    """Where each table lies, for all sizes. Addresses of a frame's own memory are offsets here.

    `Program` describes the arguments. A unit is what threads claim: a step's tiles, or some cheap steps.
    A frame has the steps' arguments, then a copy of the cells from `calls` to `end`, then its counters.

    Attributes:
        calls: The first cell of the table with a `Call` for each step. `patches` and `units` follow it.
        stages: The first cell of a `StageRow` for each stage.
        totals: The first cell of the `Totals`.
        load_arguments: The address of those of the kernel that loads the tables into a frame.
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
        self._arrays: list[np.ndarray] = []  # those whose addresses the kernels have
        words, calls = _Words(tape, slot_of, arena), list[Any]()
        blocks = [step.block for step in steps]
        for step in steps:
            target = bisect.bisect_left(blocks, step.target.block) if step.target else -1
            kernel, tiles = (words.kernel(step.kernel), step.tiles) if step.kernel else (0, 0)
            calls += control.Call(kernel, 8 * len(words.fixed), tiles, 0, target)
            words.add(step.args)
            for view in step.views:
                if type(view.buffer.origin) is SizedArray:
                    words.sized_constant(view.buffer)
        self.calls = tape.table([*calls, *words.patches, *[0] * (_UNIT * len(steps))])
        self.patches = self.calls + len(calls)
        self.units = self.patches + len(words.patches)
        self.end = self.units + _UNIT * len(steps)
        self.frame_bytes = ceil_div(8 * (len(words.fixed) + self.end - self.calls), ALIGNMENT) * ALIGNMENT
        self._group(tape, steps, stages, needs, arena)
        load = Load(
            words=self._address(words.fixed), word_count=len(words.fixed),
            fills=self._address(words.fills, np.int32), fill_count=len(words.fills) // 2,
            in_arena=self._address(words.in_arena, np.int32), arena_count=len(words.in_arena),
            calls=self.calls, patches=self.patches, units=self.units, end=self.end, totals=self.totals,
        )  # fmt: skip
        self.load_arguments = self._address([*load])

    def _address(self, numbers: Sequence[int], dtype: type = np.int64) -> int:
        self._arrays.append(np.array(numbers, dtype))
        return self._arrays[-1].ctypes.data

    def _listed(self, lists: Sequence[Collection[int]]) -> Lists:
        starts, items = [0, *itertools.accumulate(map(len, lists))], [*itertools.chain.from_iterable(lists)]
        return Lists(starts=self._address(starts), items=self._address(items))

    def _group(
        self,
        tape: Tape,
        steps: Sequence[Step],
        stages: Sequence[range],
        needs: Sequence[Collection[int]],
        arena: Arena,
    ) -> None:
        """Have the tape group the steps into units, by their costs and the memory that they share."""
        rows = [StageRow(span.start, span.stop, int(steps[span.start].kernel is not None)) for span in stages]
        users = [(life.first, *life.users) for life in arena.lifetimes]
        room = sum(map(len, needs)) + sum(map(len, users))
        listed = tape.emit(at.MULTIPLY_ADD, tape.cell(tape.reserve([0] * room)), tape.cell(8), tape.address)
        self.stages = tape.reserve(itertools.chain(*rows))
        self.totals = tape.table(Totals(1, 0, 0, Cell(listed), room, 0))  # type: ignore[arg-type]
        arguments = Group(
            step_needs=self._listed(needs), piece_users=self._listed(users),
            step_count=len(steps), stage_count=len(stages), piece_count=len(users),
            cores=CORES, cheap=_CHEAP, per_worker=_PER_WORKER, counters=self.frame_bytes,
            costs=tape.table([tape.whole(step.cost, at.LONGEST_TIME) for step in steps]),
            scratches=tape.table([step.scratch for step in steps]), offsets=arena.offsets, ends=arena.ends,
            calls=self.calls, stages=self.stages, units=self.units, totals=self.totals,
            work=tape.reserve([0] * (3 * len(steps) + 4 * (len(users) + 2))),
        )  # fmt: skip
        self._grouping = self._address([*arguments])
        tape.emit(at.CALL_KERNEL, tape.cell(Kernel("sizing", "group").address), tape.cell(self._grouping))
        spare = tape.emit(at.MULTIPLY_ADD, self.totals + at.TOTALS.listed, tape.cell(-1), tape.cell(room))
        tape.stop(self._group_with_more_room, at.IS_NOT_NEGATIVE, spare)

    def _group_with_more_room(self, block: Block) -> None:
        cells, totals = block.cells, Totals(*range(self.totals, self.totals + len(at.TOTALS)))
        needs = block.kept[self] = np.empty(cells[totals.listed], np.int64)
        cells[totals.needs], cells[totals.room] = needs.ctypes.data, len(needs)
        native("sizing", "group")(self._grouping, 0, block.address)


def _make_constant(buffer: Buffer, block: Block) -> int:
    """Make a constant that follows from sizes, and return its address. Steps rely on its layout."""
    array = block.kept[buffer] = block.values.of(buffer.origin)
    shape, strides = block.values.of((buffer.origin.shape, buffer.strides))
    axes = zip(shape, strides, array.strides, strict=True)
    if array.shape != shape or (array.size and any(n > 1 and a * array.itemsize != b for n, a, b in axes)):
        raise ValueError
    return array.ctypes.data
