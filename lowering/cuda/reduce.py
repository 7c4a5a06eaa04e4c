"""Reductions: each thread folds a strided share of a result's elements, then a block merges its threads.

The states and their arithmetic are the CPU's reducers. A result that several blocks or pieces share has a
slot for each in an accumulator, which the same kernel then reduces, reading states in the place of elements.
Nothing is atomic, so a result never depends on timing.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from treadle.graph import sizes as symbolic
from treadle.kernels.arguments.reductions import ReduceOptions
from treadle.kernels.cuda.runtime import gpu
from treadle.kernels.cuda.writer import Array, Writer, kernel
from treadle.kernels.dsl.blocks import Block, Spot, Vecs
from treadle.kernels.dsl.reducers import REDUCERS, Position, Reducer
from treadle.kernels.dsl.simd import Vec, constant, where

from ..layout import ceil_div
from ..lowering import Lowering
from ..reductions.index_space import Space, normalise, split
from ..reductions.tiling import Reduction
from ..view import View
from .launch import Argument, launch
from .operands import FormulaKey, Inputs, Operands, Strided, coordinates, distance, smaller, strided
from .transfers import device_empty, device_result, to_host

_BATCH = 8  # elements that a thread loads at once, and summarises before it merges
_WARP = 32


class _Registers(Block):
    """A few elements of one result."""

    lanes = 0

    def __init__(self, values: Vecs) -> None:
        self._values, self.dtype, self.size = values, values[0].dtype, constant(len(values), "int64")

    def first(self) -> Vec:
        return self._values[0]

    def fold(self, starts: Vecs, step: Callable[..., Vecs], combine: object, *given: Vec) -> list[Vec]:
        for number, x in enumerate(self._values):
            index = constant(number, "int32")
            starts = step(x, Spot(index, index, None, index), *given, *starts)
        return list(starts)


class _Accumulator:
    """States inside a kernel, as 8-byte words by field, result and slot."""

    def __init__(self, w: Writer, reducer: Reducer, results: Vec) -> None:
        self._words, self._slots = w.pointer("uint64"), w.word()
        self._fields, self._results = reducer.fields, results

    def _index(self, field: int, result: Vec, slot: Vec) -> Vec:
        return (self._results * field + result) * self._slots + slot

    def read(self, result: Vec, slot: Vec) -> Vecs:
        words = [self._words[self._index(field, result, slot)] for field in range(len(self._fields))]
        return [
            word.astype(f"u{kind.itemsize}").view(kind)
            for word, kind in zip(words, self._fields, strict=True)
        ]

    def write(self, result: Vec, slot: Vec, state: Vecs) -> None:
        for field, value in enumerate(state):
            self._words[self._index(field, result, slot)] = value.view(f"u{value.dtype.itemsize}")


def _element_reader(
    w: Writer, reducer: Reducer, form: FormulaKey, at: Vecs, sizes: Vecs
) -> Callable[[Vecs], Vecs]:
    """Return the function that gives the state of some elements, by number, of the result `at`."""
    inputs, zero = Inputs(w, form, len(at) + len(sizes)), constant(0, "int64")
    finds = isinstance(reducer, Position)
    start, *steps = [w.word("int64") for _ in range(1 + len(sizes))] if finds else [zero]

    def read(indices: Vecs) -> Vecs:
        positions = [coordinates(index, sizes) for index in indices]
        loaded = [inputs.load([*at, *position]) for position in positions]
        values = [inputs.evaluate(each)[-1].astype(reducer.dtype) for each in loaded]
        if not finds:
            return reducer.summarise(_Registers(values), zero, zero)
        places = [distance(position, steps, start) for position in positions]
        return functools.reduce(reducer.merge, map(list, zip(values, places, strict=True)))

    return read


def _merge_threads(
    w: Writer, reducer: Reducer, state: Vecs, lane: Vec, filled: Vec, layout: tuple[Vec, Vec, int]
) -> None:
    """Merge the states of a result's first `filled` lanes into that of lane 0, by halves."""
    along, lane_shift, threads = layout
    shared: list[Array] = [w.shared(threads, value.dtype) for value in state]
    thread, half = w.place("threadIdx"), w.variable(along >> 1)
    with w.loop(lambda: half > 0):
        # Each round writes lanes that no earlier round read, so one barrier is enough.
        with w.when((lane >= half) & (lane < 2 * half)):
            for array, value in zip(shared, state, strict=True):
                array[thread] = value
        w.barrier()
        with w.when((lane < half) & (lane + half < filled)):
            w.assign(state, reducer.merge(state, [array[thread + (half << lane_shift)] for array in shared]))
        w.assign([half], [half >> 1])


@kernel
def _reduce(
    w: Writer,
    name: str,
    dtype: str,
    form: FormulaKey | None,
    stored: Sequence[tuple[int, str]],
    kept: int,
    rank: int,
    threads: int,
) -> None:
    """Reduce a formula's elements, or with no `form` an accumulator's slots.

    The results go to the `stored` outputs or, if there are none, their states go to the accumulator.
    """
    reducer = REDUCERS[name](np.dtype(dtype))
    results, extent, groups, share, across, along, result_shift, lane_shift = (w.word() for _ in range(8))
    sizes = [w.word() for _ in range(rank)]
    thread, block = w.place("threadIdx"), w.place("blockIdx")
    part, lane = block // groups, (thread >> lane_shift) & (along - 1)
    number = (block - part * groups) * across + ((thread >> result_shift) & (across - 1))
    result = smaller(number, results - 1)  # spare threads repeat the last one, as all must reach the barriers
    at = coordinates(result, sizes[:kept])
    states: Any = None if form and stored else _Accumulator(w, reducer, results)
    if form:
        read = _element_reader(w, reducer, form, at, sizes[kept:])
    else:
        read = lambda slots: states.read(result, *slots)  # noqa: E731

    start = part * share
    end = start + smaller(share, extent - start)
    index, state = w.variable(start + lane), [w.variable(0, kind) for kind in reducer.fields]

    def fold(count: int) -> None:
        with w.loop(lambda: index + along * (count - 1) < end):
            new = read([index + along * turn for turn in range(count)])
            merged = zip(new, reducer.merge(state, new), strict=True)
            is_first = index == start + lane  # no state stands for no elements
            w.assign([*state, index], [*(where(is_first, *pair) for pair in merged), index + along * count])

    if form:
        fold(_BATCH if form.is_short else 2)
    fold(1)
    _merge_threads(w, reducer, state, lane, end - start, (along, lane_shift, threads))

    with w.when((lane == 0) & (number < results)):
        if not stored:
            states.write(result, w.word() + part, state)
            return
        finished = reducer.finish(state, w.word("float64"), w.word("bool"))
        for wanted, kind in stored:
            output = Strided(w, kind, rank)
            output.array[distance(at, output.strides[:kept])] = finished[wanted]


class _Grid(NamedTuple):
    """A block takes `across` results with `along` threads each, and `share` elements of each result."""

    across: int
    along: int
    groups: int
    parts: int
    share: int
    columns: bool

    @classmethod
    def of(cls, space: Space, most_parts: int | None = None) -> "_Grid":
        threads, resident = gpu().threads, gpu().resident
        warp, results, extent = min(_WARP, threads // 2), space.results, space.extent
        along = _power_below(extent // _BATCH, threads)
        enough = _power_above(ceil_div(resident, results), threads)  # for each result, to fill the device
        if space.columns:  # neighbouring threads read neighbouring results
            along = min(along, enough, threads // _power_above(results, warp))
        else:
            along = min(along, max(enough, warp))
        across = _power_above(results, threads // along)
        groups, batch = ceil_div(results, across), along * _BATCH
        cuts = symbolic.larger(
            1, symbolic.smaller(2 * resident // (groups * across * along), extent // (2 * batch))
        )
        share = ceil_div(extent, symbolic.smaller(cuts, most_parts or cuts) * batch) * batch
        return cls(
            across, along, groups, ceil_div(extent, share), symbolic.smaller(share, extent), space.columns
        )

    def header(self, space: Space) -> list[int]:
        """Return the first arguments of `_reduce`."""
        shifts = (0, self.across.bit_length() - 1) if self.columns else (self.along.bit_length() - 1, 0)
        blocks = self.groups, self.share, self.across, self.along
        return [space.results, space.extent, *blocks, *shifts, *space.sizes]


def _power_below(number: int, most: int) -> int:
    """Return the largest power of two up to both, or 1. Its guards hold for a whole range of sizes."""
    return next((1 << bit for bit in range(most.bit_length() - 1, 0, -1) if number >= 1 << bit), 1)


def _power_above(number: int, most: int) -> int:
    """Return the smallest power of two from `number` on, or `most`, which is one too."""
    return next((1 << bit for bit in range(most.bit_length() - 1) if number <= 1 << bit), most)


def reduce(lowering: Lowering, job: Reduction, name: str, options: ReduceOptions) -> None:
    """Emit a reduction by the reducer of this name."""
    x, axes, positions, outputs = job
    dtype = np.dtype("uint8") if x.dtype == bool else x.dtype
    operands, goals = Operands(lowering, x.formula, x.shape), [device_result(view) for _, view in outputs]
    count, fields = len(operands.views), len(REDUCERS[name](dtype).fields)
    reaches = [view.extent[1] - view.extent[0] for view in operands.views] or [0]
    space = normalise(
        x.shape, axes, job.strides(operands.views), reaches.index(max(reaches)), for_vectors=False
    )
    stored = tuple((number, view.dtype.name) for number, view in outputs)

    def emit(
        piece: Space, grid: _Grid, form: FormulaKey | None, states: View | None, slot: int | None
    ) -> None:
        """Launch over elements or states. The states go to `slot` and on, or with None are finished."""
        args: list[Argument] = [*grid.header(piece), *(() if states is None else (states, states.shape[-1]))]
        if form:
            args += operands.arguments(piece)
            args += [piece.offsets[count], *piece.strides[count][piece.kept :]] if positions else []
        if slot is None:
            args += options.divisor * 1.0, options.root
            args += [arg for n, goal in enumerate(goals, count + 1) for arg in strided(goal, piece, n)]
        else:
            args.append(slot)
        layout = (stored if slot is None else (), piece.kept, len(piece.sizes), gpu().threads)
        blocks = grid.groups * grid.parts, grid.across * grid.along
        writes = goals if slot is None or states is None else [states]
        launch(lowering, _reduce(name, dtype.name, form, *layout), blocks, args, writes)

    for piece, first, last in split(space):
        if first:
            grid = lead = _Grid.of(piece)
            if last and grid.parts == 1:
                emit(piece, grid, operands.form, None, None)
                continue
            # Slot 0 carries the states of earlier pieces.
            states = device_empty(lowering, (fields, piece.results, grid.parts + (not last)), "uint64")
        else:
            grid = _Grid.of(piece, lead.parts)
        emit(piece, grid, operands.form, states, int(not first))
        filled, kept = grid.parts + (not first), piece.kept
        if last or filled > 1:
            steps = tuple((*operand[:kept], 0) for operand in piece.strides)
            slots = Space((*piece.sizes[:kept], filled), kept, steps, piece.offsets, False)
            emit(slots, _Grid.of(slots, 1), None, states, None if last else 0)
    for (_, view), goal in zip(outputs, goals, strict=True):
        to_host(lowering, view, goal)
