"""Planning a recurrent layer: the products and the elementwise loops that it repeats at each step in time."""

import functools
from typing import Any

import numpy as np

from treadle.graph import Expression, Graph, Value, placeholder, value_of
from treadle.graph.sizes import current, larger, pin, smaller
from treadle.kernels import CORES, Kernel
from treadle.kernels.arguments.elementwise import Rows
from treadle.kernels.arguments.products import Grid, Multiply, Panelled
from treadle.kernels.arguments.recurrent import Phase, Product, Recur, Timed

from ..formula import Formula
from ..layout import ceil_div
from ..lowering import Lowering
from ..view import View
from .matmul import CHUNK_BYTES, Epilogue, kernels_for, pack, plain_rows, task_scratch
from .matrix_vector import panels_kernel

_FEWEST_ROWS, _MOST_ROWS = 4, 48  # of a tile, which reads all the weights at each step


def check_lengths(steps: int, lengths: np.ndarray) -> None:
    """Raise ValueError if a sequence is said to be longer than there are steps, or shorter than none."""
    steps = current(steps)
    if ((lengths < 0) | (lengths > steps)).any():
        raise ValueError(f"expected lengths from 0 to {steps}, got {lengths.min()} to {lengths.max()}")


class Recurrence:
    """One walk through time. It collects the phases of a step, each of them any products and then a `store`.

    A row of the batch stores nothing from its length on. All views but `lengths` have the one dtype.
    """

    def __init__(
        self, lowering: Lowering, steps: int, batch: int, dtype: np.dtype, reverse: bool, lengths: View | None
    ) -> None:
        self._lowering, self._steps, self._batch, self._dtype = lowering, steps, batch, dtype
        self._reverse, self._lengths = reverse, lengths
        cores = ceil_div(CORES, lowering.peers())
        self._tile_rows = larger(_FEWEST_ROWS, smaller(ceil_div(batch, cores), _MOST_ROWS))
        self._views: dict[Value, View] = {}
        self._phases: list[Phase] = []
        self._products: list[Product] = []
        self._writes: list[View] = []
        self._scratch: Any = 0
        self._cost: Any = 0.0  # for each row and step

    def product(self, state: View, weight: View, bias: View | None = None) -> View:
        """Add `state @ weight.T + bias` to the phase, and return that. The bias and each row have no gaps."""
        lowering, batch, item = self._lowering, self._batch, self._dtype.itemsize
        right, (columns, depth) = weight.T, pin(weight.shape)
        panels, y = pack(lowering, right, _MOST_ROWS), lowering.empty((batch, columns), self._dtype)
        strips, height, width = panels.tile.kernel, pin(panels.tile.height), pin(panels.tile.width)
        shared = {"x": state, "weights": panels.view, "y": y, "columns": columns, **Epilogue(bias).fields()}
        count, alone = ceil_div(columns, width), panels_kernel(right, width)[0]
        lowering.spare_kernels += [*kernels_for(right), alone]
        self._writes.append(y)
        if panels.row_step == width * item and batch == 1:  # that kernel reads only whole panels
            arguments = Panelled(depth=depth, tile_panels=count, **shared)
            self._products.append(Product(one_row=alone, many_rows=None, arguments=arguments))
            self._cost += columns * depth / 12
            return y
        rows, window = self._tile_rows, plain_rows(batch, state.strides[0] * item)
        grid = Grid(
            rows=rows, panels=count, downs=ceil_div(batch, rows), acrosses=1, down_step=1, across_step=1
        )
        multiply = Multiply(
            zeros=lowering.zeros(width, self._dtype), group_axes=[], window=window, rows=batch, run=depth,
            run_step=1, y_step=columns * item, residual_step=0, weight_step=panels.row_step,
            panel_step=panels.panel_step, grid=grid, groups=1, group_step=1, chunk_taps=1,
            chunk_run=CHUNK_BYTES // (width * item), strips=strips, height=height, width=width, item=item,
            bands=None, ahead_step=0, **shared,
        )  # fmt: skip
        self._products.append(
            Product(one_row=None, many_rows=Kernel("products.matmul", "multiply"), arguments=multiply)
        )
        self._scratch = larger(self._scratch, task_scratch(window, _MOST_ROWS + height, width * item))
        self._cost += columns * depth / 40
        return y

    def read(self, view: View) -> Expression:
        """Return a variable for the present element of a view that broadcasts to (steps, batch, units)."""
        variable = placeholder(str(len(self._views)), (), self._dtype)
        self._views[value_of(variable)] = view
        return variable

    def store(self, *results: tuple[View, Expression]) -> None:
        """End a phase by writing elementwise expressions into views. All are computed before any write."""
        goals, values = [view for view, _ in results], [value_of(+x) for _, x in results]
        compiled = Formula.of_nodes(self._lowering, Graph(values).nodes, dict(self._views))
        assert compiled is not None  # on floats, every elementwise op has a compiled form
        (formula, numbers), units = compiled, goals[0].shape[-1]
        operands = [self._timed(view, units) for view in (*formula.inputs, *goals)]
        loop = formula.kernel((numbers[value], self._dtype) for value in values)
        self._phases.append(Phase(products=self._products, loop=loop, units=units, operands=operands))
        self._products = []
        self._writes += goals
        self._scratch = larger(self._scratch, Rows.nbytes(len(operands)))
        self._cost += 50 + units * formula.cost

    def _timed(self, view: View, units: int) -> Timed:
        (time, row, step), item = view.spread((self._steps, self._batch, units)).strides, self._dtype.itemsize
        return Timed(address=view, time_step=time * item, row_step=row * item, step=step)

    def emit(self) -> None:
        """Emit the walk. It raises ValueError if a length is out of range."""
        steps, batch, lengths = self._steps, self._batch, self._lengths
        args = Recur(
            phases=self._phases,
            lengths=None if lengths is None else self._lowering.dense(lengths, dtype=np.int64),
            steps=steps, reverse=int(self._reverse), batch=batch, tile_rows=self._tile_rows,
        )  # fmt: skip
        self._lowering.step(
            Kernel("recurrent", "recur"),
            args,
            self._writes,
            tiles=ceil_div(batch, self._tile_rows),
            cost=steps * batch * self._cost,
            scratch=self._scratch,
            is_serial=True,
            explain=None if lengths is None else functools.partial(check_lengths, steps),
            about=[] if lengths is None else [lengths],
        )
