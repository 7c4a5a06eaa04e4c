"""Planning a recurrent layer: the products and the elementwise loops that it repeats at each step in time."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from treadle.graph.sizes import larger, smaller
from treadle.kernels import CORES, Kernel
from treadle.kernels.arguments.elementwise import Rows
from treadle.kernels.arguments.products import Grid, Multiply, Panelled
from treadle.kernels.arguments.recurrent import Phase, Recur, Timed

from ..formula import Formula
from ..layout import ceil_div
from ..lowering import Lowering
from ..view import View
from .matmul import CHUNK_BYTES, Epilogue, is_stable, kernels_for, pack, plain_rows
from .matrix_vector import panels_kernel

_FEWEST_ROWS, _MOST_ROWS = 4, 48  # of a tile, which reads all the weights at each step


class Term:
    """An expression of up to five operands, `a` to `e`, for each hidden unit."""

    def __init__(self, text: str, *operands: "Term | View") -> None:
        self.text, self.operands = text, operands


def _formula(results: Sequence[Term | View]) -> tuple[Formula, list[int]]:
    """Return the formula of these terms, and the number of each in it."""
    views: dict[int, View] = {}
    terms: dict[int, Term] = {}

    def visit(item: Term | View) -> None:
        if isinstance(item, View):
            views[id(item)] = item
        elif id(item) not in terms:
            for operand in item.operands:
                visit(operand)
            terms[id(item)] = item

    for result in results:
        visit(result)
    formula, numbers = Formula(list(views.values())), {key: n for n, key in enumerate([*views, *terms])}
    dtype = formula.dtypes[0]
    for term in terms.values():
        operands = tuple((numbers[id(operand)], dtype.name) for operand in term.operands)
        formula.instructions.append((term.text, operands, dtype.name))
        formula.dtypes.append(dtype)
    return formula, [numbers[id(result)] for result in results]


class Recurrence:
    """Collects the phases of one step in time. Each is a `product` and then a `store`.

    The views in terms are scalars, or broadcast to (steps, batch, hidden). All have one dtype.
    """

    def __init__(self, lowering: Lowering, steps: int, batch: int, hidden: int, dtype: np.dtype) -> None:
        self._lowering, self._shape, self._dtype = lowering, (steps, batch, hidden), dtype
        self._tile_rows = larger(_FEWEST_ROWS, smaller(ceil_div(batch, CORES), _MOST_ROWS))
        self._phases: list[Phase] = []
        self._product: dict[str, Any] = {}
        self._writes: list[View] = []
        self._scratch: Any = 0
        self._cost: Any = 0.0  # for each row and step

    def product(self, state: View, weight: View, bias: View) -> View:
        """Begin a phase with `state @ weight.T + bias`, and return that. State and bias have no gaps."""
        lowering, (_, batch, depth), item = self._lowering, self._shape, self._dtype.itemsize
        right, columns = weight.T, weight.shape[0]
        panels, y = pack(lowering, right, _MOST_ROWS), lowering.empty((batch, columns), self._dtype)
        strips, height, width = panels.tile
        shared = {"x": state, "weights": panels.view, "y": y, "columns": columns, **Epilogue(bias).fields()}
        count, alone = ceil_div(columns, width), panels_kernel(right, width)[0]
        lowering.spare_kernels += [*kernels_for(right), alone]
        self._writes.append(y)
        if is_stable(right) and batch == 1:
            arguments = Panelled(depth=depth, tile_panels=count, **shared)
            self._product = {"one_row": alone, "many_rows": None, "product": arguments}
            self._cost += columns * depth / 12
            return y
        rows, window = self._tile_rows, plain_rows(batch, depth * item)
        grid = Grid(
            rows=rows, panels=count, downs=ceil_div(batch, rows), acrosses=1, down_step=1, across_step=1
        )
        multiply = Multiply(
            zeros=lowering.zeros(width, self._dtype), group_axes=[], window=window, rows=batch, run=depth,
            run_step=1, y_step=columns * item, residual_step=0, weight_step=panels.row_step,
            panel_step=panels.panel_step, grid=grid, groups=1, group_step=1, chunk_taps=1,
            chunk_run=CHUNK_BYTES // (width * item), strips=strips, height=height, width=width, item=item,
            ahead_step=0, **shared,
        )  # fmt: skip
        self._product = {"one_row": None, "many_rows": Kernel("matmul", "multiply"), "product": multiply}
        self._scratch = larger(self._scratch, window.list_bytes + 8 * (_MOST_ROWS + height))
        self._cost += columns * depth / 40
        return y

    def store(self, *results: tuple[View, Term | View]) -> None:
        """End a phase by writing each term into its view. All are computed before any is written."""
        formula, numbers = _formula([term for _, term in results])
        goals = [view for view, _ in results]
        operands = [self._timed(view) for view in (*formula.inputs, *goals)]
        loop = formula.kernel((number, self._dtype) for number in numbers)
        self._phases.append(Phase(loop=loop, operands=operands, **self._product))
        self._writes += goals
        self._scratch = larger(self._scratch, Rows.nbytes(len(operands)))
        self._cost += 50 + self._shape[2] * formula.cost

    def _timed(self, view: View) -> Timed:
        (time, row, step), item = view.spread(self._shape).strides, self._dtype.itemsize
        return Timed(address=view, time_step=time * item, row_step=row * item, step=step)

    def emit(self, reverse: bool, lengths: View | None, explain: Callable[[np.ndarray], None]) -> None:
        """Emit the layer. If one of `lengths` is out of range, `explain` gets them and raises the error."""
        steps, batch, hidden = self._shape
        args = Recur(
            phases=self._phases,
            lengths=None if lengths is None else self._lowering.dense(lengths, dtype=np.int64),
            steps=steps, reverse=int(reverse), batch=batch, hidden=hidden, tile_rows=self._tile_rows,
        )  # fmt: skip
        self._lowering.step(
            Kernel("recurrent", "recur"),
            args,
            self._writes,
            tiles=ceil_div(batch, self._tile_rows),
            cost=steps * batch * self._cost,
            scratch=self._scratch,
            is_serial=True,
            explain=None if lengths is None else explain,
            about=[] if lengths is None else [lengths],
        )
