"""A fused elementwise formula as one kernel."""

from collections.abc import Sequence

from treadle.kernels.cuda.runtime import gpu
from treadle.kernels.cuda.writer import Writer, kernel

from ..buffers import Source
from ..formula import Formula
from ..layout import ceil_div
from ..lowering import Lowering
from ..reductions.index_space import normalise, split
from ..view import View
from .launch import launch
from .operands import FormulaKey, Inputs, Operands, Strided, coordinates, distance, smaller, strided
from .transfers import device_result, to_host


def _per_thread(form: FormulaKey) -> int:
    return 4 if form.is_short else 1


@kernel
def _elementwise(w: Writer, form: FormulaKey, stored: Sequence[tuple[int, str]], rank: int) -> None:
    """Neighbouring threads take neighbouring elements. Each loads all of its own before it stores any."""
    count, sizes = w.word(), [w.word() for _ in range(rank)]
    inputs = Inputs(w, form, rank)
    outputs = [(number, Strided(w, dtype, rank)) for number, dtype in stored]
    threads, each = w.place("blockDim"), _per_thread(form)
    first = w.place("blockIdx") * threads * each + w.place("threadIdx")
    indices = [first + threads * turn for turn in range(each)]
    positions = [coordinates(smaller(index, count - 1), sizes) for index in indices]
    for index, position, loaded in zip(indices, positions, [*map(inputs.load, positions)], strict=True):
        with w.when(index < count):
            values = inputs.evaluate(loaded)
            for number, output in outputs:
                output.array[distance(position, output.strides)] = values[number]


def loop(lowering: Lowering, formula: Formula, outputs: Sequence[tuple[int, View]]) -> None:
    """Write a formula's numbered values into views of one shape, each of which fills a new buffer."""
    shape = outputs[0][1].shape
    if 0 in shape:
        return
    operands, goals = Operands(lowering, formula, shape), [device_result(view) for _, view in outputs]
    count, threads = len(operands.views), gpu().threads
    space = normalise(
        shape, (), [view.strides for view in (*operands.views, *goals)], count, for_vectors=False
    )
    # Nothing is reduced, so the axis that stands for that goes.
    space = space._replace(sizes=space.sizes[:-1], strides=tuple(steps[:-1] for steps in space.strides))
    stored = tuple((number, view.dtype.name) for number, view in outputs)
    source, pieces = _elementwise(operands.form, stored, space.kept), list(split(space))
    for piece, _, _ in pieces:
        args = [piece.results, *piece.sizes, *operands.arguments(piece)]
        for number, goal in enumerate(goals, count):
            args += strided(goal, piece, number)
        blocks = ceil_div(piece.results, threads * _per_thread(operands.form))
        pairs = [(goal, view) for goal in goals for view in operands.views] if len(pieces) == 1 else []
        shown = [(_as_in(goal, args), _as_in(view, args)) for goal, view in pairs if goal.same_layout(view)]
        launch(lowering, source, (blocks, threads), args, goals, shown)
    for (_, view), goal in zip(outputs, goals, strict=True):
        to_host(lowering, view, goal)


def copy(lowering: Lowering, source: View, goal: View) -> None:
    """Copy on the device if `goal` fills a new buffer. A device copy always holds a whole buffer."""
    if goal.buffer.source is Source.TEMPORARY and goal.fills_buffer:
        loop(lowering, Formula([source]), [(0, goal)])
    else:
        with lowering.overriding({}):
            lowering.copy(source, goal)


def _as_in(view: View, args: Sequence[object]) -> View:
    """Return the first argument that shows a view's buffer."""
    return next(arg for arg in args if isinstance(arg, View) and arg.buffer is view.buffer)
