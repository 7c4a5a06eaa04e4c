"""Emitting the steps of the reductions' driver. The states of its tiles merge in a fixed order."""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from treadle.graph import Shape, get
from treadle.graph.checks import broadcast
from treadle.graph.sizes import if_less, larger
from treadle.kernels import Kernel
from treadle.kernels.arguments import Arguments
from treadle.kernels.arguments.elementwise import Operand, Rows
from treadle.kernels.arguments.reductions import (
    FOLD_SCRATCH,
    Axis,
    Drive,
    Output,
)

from ..formula import Formula
from ..layout import ceil_div
from ..lowering import Lowering
from ..strips import Strips
from ..view import View
from .cuts import TILE, Blocks, Tiling, blocks_of, continuing, is_near, loaded_like, tiled
from .index_space import OFFSET_LIMIT, Space, normalise, split

_RESULTS = 5  # the most that a worker gives


class Elements:
    """What is reduced: a view, or the last value of a formula, which is then never stored whole."""

    def __init__(self, source: View | Formula, stored: "Elements | None" = None) -> None:
        self.formula = Formula([source]) if isinstance(source, View) else source
        self.shape = broadcast(*[view.shape for view in self.formula.inputs])
        self.views = [view.spread(self.shape) for view in self.formula.inputs]
        reaches = [view.extent[1] - view.extent[0] for view in self.views]
        self.lead = reaches.index(max(reaches))
        # The same elements, made from the array that the formula stands for
        self.stored = Elements(like) if (like := self.formula.stands_for) is not None else stored

    @property
    def dtype(self) -> np.dtype:
        return self.formula.dtypes[-1]

    def then(self, op: str, result_dtype: DTypeLike, *others: View, **attrs: object) -> "Elements":
        """Return an elementwise op of these elements and of scalar views."""
        old, added = self.formula, len(others)
        formula = Formula([*others, *old.inputs])
        formula.dtypes += old.dtypes[len(old.inputs) :]
        for text, operands, result in old.instructions:
            formula.instructions.append((text, tuple((n + added, kind) for n, kind in operands), result))
        formula.add(get(op), [len(formula.dtypes) - 1, *range(added)], attrs, np.dtype(result_dtype))
        formula.is_cold = old.is_cold
        return Elements(formula, self.stored and self.stored.then(op, result_dtype, *others, **attrs))

    def astype(self, dtype: DTypeLike) -> "Elements":
        return self if self.dtype == dtype else self.then("astype", dtype, dtype=dtype)

    def loader(self) -> Kernel:
        """Return the `rows` loop that writes a block of the elements."""
        return self.formula.kernel([(len(self.formula.dtypes) - 1, self.dtype)])


class Reduction(NamedTuple):
    """The operands of a reduction or a scan of at least one element, on any device."""

    x: Elements
    axes: Collection[int]
    positions: Shape | None  # strides that number the elements of a result, for a kernel that needs to know
    outputs: Sequence[tuple[int, View]] = ()  # (result number, view), shaped as with keepdims

    def strides(self, inputs: Sequence[View]) -> list[Shape]:
        """Return the strides of its index space's operands: the inputs, the position, the outputs."""
        outputs = [view.spread(self.x.shape).strides for _, view in self.outputs]
        return [*(view.strides for view in inputs), self.positions or (0,) * len(self.x.shape), *outputs]


class Worker(NamedTuple):
    """The kernel that the driver hands blocks to."""

    kernel: Kernel
    fields: int  # of a state, 8 bytes each
    cost: float  # rough nanoseconds for each element
    options: Arguments
    results: Sequence[np.dtype] = ()  # the dtypes of those that it finishes
    writes: Sequence[View] = ()  # the views in `options` that it fills by itself
    room: int = 0  # bytes that a state has beyond its fields
    needs_rows: bool = False  # it cannot take blocks whose rows run across results
    finishes: bool = True  # its results differ from its states


class _Launcher:
    """Emits the steps of one reduction."""

    def __init__(self, lowering: Lowering, job: Reduction, worker: Worker) -> None:
        x = job.x
        self.lowering, self.worker, self.outputs = lowering, worker, job.outputs
        self.views, self.loader, self.cost = x.views, x.loader(), x.formula.cost
        if x.formula.is_cold and len(x.formula.instructions) > 1 and not self.loader.is_at_hand:
            strips = Strips(x.formula.kernel_inputs, x.formula.instructions, [len(x.formula.dtypes) - 1])
            table = lowering.constant(strips.table())
            self.views = [table.restride((), ()).spread(x.shape), *x.views]
            self.loader = Kernel("elementwise", "strips")
        # The array that a formula stands for decides the order. It comes last, and no step has it.
        leading = [] if x.stored is None else [x.stored.views[x.stored.lead].strides]
        strides, lead = (
            job.strides(self.views) + leading,
            -1 if leading else x.lead + len(self.views) - len(x.views),
        )
        space = normalise(x.shape, job.axes, strides, lead, in_order=job.positions is not None)
        space = self.space = space._replace(columns=space.columns and not worker.needs_rows)
        self.item, self.lead = x.dtype.itemsize, lead
        along = 0 if space.columns else space.kept
        adjacent = space.strides[0][along] == 1 or space.sizes[along] == 1
        self.direct = adjacent and len(x.formula.dtypes) == 1
        if self.direct:
            lowering.spare_kernels.append(self.loader)

    def blocks(self, space: Space, in_order: bool = False) -> Blocks:
        return blocks_of(space, self.item, self.worker.fields, self.direct, in_order)

    def tiling_as(self, stored: "_Launcher") -> Tiling | None:
        """Return the tiling that folds each result's elements as another launcher does, if there is one."""
        ours, theirs = self.space, stored.space
        if ours.columns != theirs.columns or ours.sizes[ours.kept :] != theirs.sizes[theirs.kept :]:
            return None
        if ours.strides[-1][ours.kept :] != theirs.strides[stored.lead][theirs.kept :]:
            return None
        if math.prod(theirs.sizes) > OFFSET_LIMIT or next(split(ours)).space != ours:
            return None
        return loaded_like(ours, tiled(theirs, stored.blocks(theirs)))

    def state_bytes(self, tiling: Tiling) -> int:
        return self.worker.fields * tiling.field_step

    def step(
        self, space: Space, tiling: Tiling, states: View | None = None, slots: int = 0, finish: bool = False
    ) -> None:
        """Fold the space's elements into `states`, or else merge `slots` of those into the first."""
        worker, position = self.worker, len(self.views)
        kept_runs = ceil_div(space.sizes[0], tiling.width)
        across = space.kept if space.columns else 0  # the axis from row to row
        apart = if_less(tiling.is_dealt, 1, 1, tiling.runs if space.columns else kept_runs)
        within = [(*each[:across], each[across] * apart, *each[across + 1 :]) for each in space.strides]
        following = 0
        if space.columns and self.direct:
            rows = if_less(is_near(space), 1, if_less(tiling.is_dealt, 1, tiling.depth, 1), 0)
            following = rows * space.strides[0][across] * self.item
        # A step that only merges reads no input, so the input's memory is free by then.
        inputs = [] if slots else [_input(space, within, i, view) for i, view in enumerate(self.views)]
        outputs = self.outputs if finish else ()
        stores = [
            _output(space, within, i, worker, *output) for i, output in enumerate(outputs, position + 1)
        ]
        items = [
            *(view.dtype.itemsize for view in self.views),
            1,
            *(view.dtype.itemsize for _, view in outputs),
        ]
        used = range(position - len(inputs), len(items))
        axes = [
            Axis(size=size, steps=[items[i] * space.strides[i][axis] for i in used])
            for axis, size in enumerate(space.sizes)
        ]
        driver_bytes = 16 * len(used) + Rows.nbytes(len(inputs) + 1)
        args = Drive(
            worker=worker.kernel,
            options=worker.options,
            loader=None if self.direct or slots else self.loader,
            inputs=inputs,
            outputs=stores,
            finishes=int(worker.finishes),
            item=self.item,
            axes=axes,
            kept=space.kept,
            following=following,
            position=space.offsets[position],
            element_step=within[position][space.kept],
            result_step=within[position][0],
            field_step=tiling.field_step,
            **tiling._replace(blocks=0 if slots else tiling.blocks)._asdict(),
            kept_runs=kept_runs,
            accumulator=states,
            slots=slots,
            state_bytes=self.state_bytes(tiling) + 64 * ceil_div(worker.room, 64),
            state_offset=FOLD_SCRATCH + 64 * ceil_div(driver_bytes, 64),
        )
        loaded = 0 if self.direct else tiling.width * tiling.depth * self.item
        each = 2 * slots if slots else space.extent * (worker.cost + (0 if self.direct else self.cost))
        # The finishing step is the accumulator's last user, and counts as reading it: that keeps its writers.
        carried = [] if states is None or finish else [states]
        self.lowering.step(
            Kernel("reduce", "drive"),
            args,
            [*worker.writes, *(view for _, view in outputs), *carried],
            tiles=ceil_div(tiling.chunks, tiling.tile_chunks) * (1 if slots else tiling.parts),
            cost=space.results * (each + (1 + worker.fields) / 2)
            + 30 * tiling.chunks * (slots or tiling.blocks),
            scratch=args.state_offset + args.state_bytes + larger(_RESULTS * tiling.field_step, loaded),
        )


def _input(space: Space, within: Sequence[Shape], operand: int, view: View) -> Operand:
    """Describe the blocks of an input, which is this `operand` of the space and has strides `within` one."""
    strides = within[operand]
    along, between = (0, space.kept) if space.columns else (space.kept, 0)
    start = view.restride(space.sizes, space.strides[operand], space.offsets[operand])
    return Operand(address=start, step=strides[along], row_step=strides[between] * view.dtype.itemsize)


def _output(
    space: Space, within: Sequence[Shape], operand: int, worker: Worker, result: int, view: View
) -> Output:
    """Describe how one of the worker's results gets into a view, which is this `operand` of the space."""
    source, goal = worker.results[result], view.dtype
    names = (f"uint{8 * goal.itemsize}",) * 2 if source == goal else (source.name, goal.name)
    store = Kernel("elementwise", "rows", ((names[0], False),), (), ((0, names[1]),))
    start = view.restride(space.sizes, space.strides[operand], space.offsets[operand])
    return Output(result=result, store=store, address=start, step=within[operand][0])


def reduce(lowering: Lowering, job: Reduction, worker: Worker) -> None:
    """Emit a reduction."""
    launcher, planned = _Launcher(lowering, job, worker), None
    if (stored := job.x.stored) is not None:
        planned = launcher.tiling_as(_Launcher(lowering, job._replace(x=stored), worker))
        if planned is None:
            raise ValueError("the formula cannot be reduced in the order of the array that it stands for")
    for piece, first, last in split(launcher.space):
        if first:
            tiling = lead = planned or tiled(piece, launcher.blocks(piece))
            if last and tiling.parts == 1:
                launcher.step(piece, tiling, finish=True)
                continue
            # The accumulator has a slot of states for each part. Slot 0 also carries earlier pieces' states.
            slot = tiling.chunks * launcher.state_bytes(tiling)
            slots = tiling.parts + (not last)
            accumulator = lowering.empty((slots, slot), "uint8")
            launcher.step(piece, tiling, states=accumulator)
        else:
            tiling = continuing(piece, launcher.blocks(piece), lead)
            launcher.step(piece, tiling, states=accumulator.narrow(0, 1, tiling.parts))
        filled = tiling.parts + (not first)
        if last or filled > 1:
            merging = tiling._replace(tile_chunks=larger(1, TILE // (8 * filled * tiling.width)))
            launcher.step(piece, merging, states=accumulator, slots=filled, finish=last)


def scan(lowering: Lowering, job: Reduction, worker: Worker) -> None:
    """Emit a walk along one axis, in order, by a worker that writes its own results at the positions."""
    launcher = _Launcher(lowering, job, worker)
    space = launcher.space
    launcher.step(space, tiled(space, launcher.blocks(space, in_order=True), whole=True))
