"""One direction of a recurrent layer (plain, GRU or LSTM), and its backward pass through time.

`recur(x, weight, bias, peepholes, lengths, h, c, projection=None)` takes inputs that are already multiplied
by their weights, and gives every step's h, the last h and the last c. The operands from `bias` to `c` may be
scalars: such `lengths` are absent, and the others broadcast. An LSTM's h is multiplied by its `projection`.
Its attributes are `reverse` and those of a `Cell`.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from treadle.graph import (
    Expression,
    Op,
    Shape,
    T,
    add_op,
    apply,
    differentiate,
    evaluate,
    inline,
    placeholder,
    value_of,
)
from treadle.graph.checks import expect_rank, expect_shape, floating, working
from treadle.graph.sizes import pin
from treadle.lowering import Lowering, View
from treadle.lowering.products.recurrent import Recurrence, check_lengths

from ..linalg.products import converted, linear
from ..shapes import concatenate
from .cells import Activations, Cell, Parts


def _shape(
    x: Shape, weight: Shape, bias: Shape, peepholes: Shape, lengths: Shape, h: Shape, c: Shape,
    projection: Shape | None = None, *, cell: str, activations: Activations, clip: float | None,
    reverse: bool, order: str = "onnx", cell_clip: tuple[float, float] | None = None,
) -> list[Shape]:  # fmt: skip
    kind = Cell(cell, activations, clip, order, cell_clip)
    expect_rank("inputs (time, batch, gates)", x, 3)
    expect_rank("a recurrent weight", weight, 2)
    (steps, batch, _), hidden, width = x, weight[1], weight[1]
    if projection is not None:
        expect_rank("a projection", projection, 2)
        expect_shape("a projection", projection, (width, hidden := projection[1]))
        if not kind.is_lstm or hidden == 0 or width == 0:
            raise ValueError(f"expected a projection only for an LSTM, and not empty, got one for {cell!r}")
    expect_shape("inputs", x, (steps, batch, kind.gates * hidden))
    expect_shape("a recurrent weight", weight, (kind.gates * hidden, width))
    for what, shape, expected in [
        ("a bias", bias, weight[:1]),
        ("peepholes", peepholes, (3 * hidden,)),
        ("lengths", lengths, (batch,)),
        ("a first state", h, (batch, width)),
        ("a first cell state", c, (batch, hidden)),
    ]:
        if shape:
            expect_shape(what, shape, expected)
    return [(steps, batch, width), (batch, width), (batch, hidden)]


def _dtype(*dtypes: np.dtype, **_: object) -> list[np.dtype]:
    x, weight, bias, peepholes, lengths, *others = dtypes
    if lengths.kind not in "iu":
        raise TypeError(f"expected integer lengths, got {lengths}")
    return [floating(x, weight, bias, peepholes, *others)] * 3


def _reference(*operands: np.ndarray, reverse: bool, **attrs: Any) -> list[np.ndarray]:
    cell, dtype = Cell(**attrs), working(_dtype(*[array.dtype for array in operands])[0])
    x, weight, bias, peepholes, _, h, c, *projection = (array.astype(dtype) for array in operands)
    (steps, batch, rows), hidden = x.shape, len(weight) // cell.gates
    lengths = operands[4] if operands[4].ndim else np.full(batch, steps)
    check_lengths(steps, lengths)
    arrays: dict[str, np.ndarray] = {}

    def parts(name: str, array: np.ndarray, count: int = cell.gates) -> Parts:
        names = [f"{name} {number}" for number in range(count)]
        arrays.update(zip(names, np.split(array, count, -1), strict=True))
        return [placeholder(each, dtype=dtype) for each in names]

    def computed(*results: Expression) -> list[np.ndarray]:
        return evaluate([*map(value_of, results)], arrays.__getitem__)

    # The cell's graph is built once, on windows of these arrays, which each step overwrites.
    now, sums = np.empty((2, batch, rows), dtype)
    h, c = np.broadcast_to(h, (batch, weight.shape[1])).copy(), np.broadcast_to(c, (batch, hidden)).copy()
    gates, (state,), (memory,) = (parts("x", now), parts("sum", sums)), parts("h", h, 1), parts("c", c, 1)
    results = cell.step(*gates, parts("peephole", np.broadcast_to(peepholes, 3 * hidden), 3), state, memory)
    reset = cell.reset(*gates, state) if cell.resets_first else None
    y, bias, last = np.zeros((steps, *h.shape), dtype), np.broadcast_to(bias, rows), slice(2 * hidden, None)
    for time in reversed(range(steps)) if reverse else range(steps):
        now[:], sums[:] = x[time], h @ weight.T + bias
        if reset is not None:
            sums[:, last] = computed(reset)[0] @ weight[last].T + bias[last]
        (new_h, new_c), live = computed(*results), time < lengths
        y[time, live] = h[live] = (new_h @ projection[0].T if projection else new_h)[live]
        c[live] = new_c[live]
    return [y, h, c]


def _pulled_back(heads: Sequence[tuple[Expression, Expression]], wanted: Parts) -> list[Expression]:
    """Return expressions for the gradients of variables, from pairs of a result and its gradient."""
    results, gradients = ([value_of(pair[side]) for pair in heads] for side in (0, 1))
    graph = Expression(results, [*{*Expression(results).inputs, *map(value_of, wanted)}])
    backward, saved, _ = differentiate(graph, results, [variable.name for variable in wanted])
    return [Expression([value]) for value in inline(backward, [*gradients, *saved])]


class _Layer:
    """The operands of `recur` in the dtype that it is computed in, and the passes through time over them."""

    def __init__(self, lowering: Lowering, operands: Sequence[View], reverse: bool, **attrs: Any) -> None:
        self.lowering, self.reverse, self.cell = lowering, reverse, Cell(**attrs)
        self.dtype = working(lowering.types[0].dtype)
        self.zero = lowering.constant(0, self.dtype)
        self.lengths = operands[4] if operands[4].ndim else None
        floats = (converted(view, self.dtype) for view in (*operands[:4], *operands[5:]))
        self.x, self.weight, bias, self.peepholes, self.h, self.c, *rest = floats
        self.projection = rest[0] if rest else None
        (self.steps, self.batch, _), (self.rows, self.width) = self.x.shape, pin(self.weight.shape)
        self.hidden, self.bias = self.rows // self.cell.gates, lowering.dense(bias.spread((self.rows,)))
        # The weight's rows up to here are multiplied by h, and the others by the reset state.
        self.cut = 2 * self.hidden if self.cell.resets_first else self.rows

    def walk(self, backward: bool = False) -> Recurrence:
        reverse = bool(self.reverse) != backward
        return Recurrence(self.lowering, self.steps, self.batch, self.dtype, reverse, self.lengths)

    def state(self, size: int, first: View | None = None) -> View:
        """Return memory for something that each step overwrites. It starts as `first`, or as zeros."""
        start = self.zero if first is None else first
        return self.lowering.copy(start, self.lowering.empty((self.batch, size), self.dtype))

    def history(self, size: int) -> View:
        """Return memory for something of each step, which is zero past each length."""
        view = self.lowering.empty((self.steps, self.batch, size), self.dtype)
        return view if self.lengths is None else self.lowering.copy(self.zero, view)

    def parts(self, *views: View) -> list[View]:
        """Cut views into one for each gate."""
        starts = [(view, at) for view in views for at in range(0, pin(view.shape[-1]), self.hidden)]
        return [view.narrow(view.ndim - 1, at, self.hidden) for view, at in starts]

    def inputs(self, walk: Recurrence, *sums: View) -> tuple[Parts, Parts, Parts]:
        """Return the cell's inputs, sums and peepholes."""
        peepholes = self.parts(self.peepholes) if self.peepholes.ndim else [self.peepholes] * 3
        x, totals = self.parts(self.x), self.parts(*sums)
        return [*map(walk.read, x)], [*map(walk.read, totals)], [*map(walk.read, peepholes)]

    def factors(self, last: bool = False) -> tuple[View, View]:
        """Return the weight's rows and the bias that go with h, or the `last` ones."""
        low, high = (self.cut, self.rows) if last else (0, self.cut)
        return self.weight[low:high], self.bias.narrow(0, low, high - low)

    def forward(self) -> list[View]:
        walk, cell, y = self.walk(), self.cell, self.history(self.width)
        h, c = self.state(self.width, self.h), self.state(self.hidden, self.c)
        sums = [walk.product(h, *self.factors())]
        if cell.resets_first:
            reset = self.state(self.hidden)
            walk.store((reset, cell.reset(*self.inputs(walk, *sums)[:2], walk.read(h))))
            sums.append(walk.product(reset, *self.factors(last=True)))
        new_h, new_c = cell.step(*self.inputs(walk, *sums), walk.read(h), walk.read(c))
        kept = [(c, new_c)] if cell.is_lstm else []
        if self.projection is not None:
            walk.store((wide := self.state(self.hidden), new_h), *kept)
            new_h, kept = walk.read(walk.product(wide, self.projection)), []
        walk.store((h, new_h), (y, new_h), *kept)
        walk.emit()
        return [y, h, c]

    def recalled(self, y: View) -> tuple[View, list[View], View, View]:
        """Return what each step of the forward pass had, worked out from its results with no product in time.

        These are its h, its sums, its c, and the left operand of its second product if it has one.
        """
        walk, h, old_h = self.walk(), self.state(self.width, self.h), self.history(self.width)
        walk.store((old_h, walk.read(h)), (h, walk.read(y)))
        walk.emit()
        walk, sums = self.walk(), [linear(old_h, *self.factors())]
        old_c, second = self.history(self.hidden), self.history(self.hidden)
        if self.cell.resets_first:
            walk.store((second, self.cell.reset(*self.inputs(walk, *sums)[:2], walk.read(old_h))))
            walk.emit()
            sums.append(linear(second, *self.factors(last=True)))
        elif self.cell.is_lstm:
            c = self.state(self.hidden, self.c)
            new_h, new_c = self.cell.step(*self.inputs(walk, *sums), walk.read(old_h), before := walk.read(c))
            walk.store((old_c, before), (c, new_c), *([] if self.projection is None else [(second, new_h)]))
            walk.emit()
        return old_h, sums, old_c, second

    def backward(self, for_y: View, for_last_h: View, for_last_c: View, y: View) -> list[View]:
        """Return the gradient of each float operand."""
        old_h, sums, old_c, second = self.recalled(y)
        walk, cell, cut = self.walk(backward=True), self.cell, self.cut
        (x, totals, peepholes), h, c = self.inputs(walk, *sums), walk.read(old_h), walk.read(old_c)
        new_h, new_c = cell.step(x, totals, peepholes, h, c)

        # A step's h has three gradients: from y, through the next step's sums, and past them (`for_h`).
        for_h, for_c = self.state(self.width, for_last_h), self.state(self.hidden, for_last_c)
        for_sums, for_peepholes = self.state(self.rows), self.state(3 * self.hidden)
        through = walk.product(for_sums.narrow(1, 0, cut), self.weight[:cut].T)
        head = walk.read(for_y) + walk.read(through) + walk.read(for_h)
        if self.projection is not None:
            for_projected, for_all_projected = self.state(self.width), self.history(self.width)
            walk.store((for_projected, head), (for_all_projected, head), (for_h, walk.read(self.zero)))
            head = walk.read(walk.product(for_projected, self.projection.T))
        heads = [(new_h, head), *[(new_c, walk.read(for_c))] * cell.is_lstm]
        if cell.resets_first:
            last = self.parts(for_sums)[2]
            walk.store((last, _pulled_back(heads, totals[2:])[0]))
            heads.append((cell.reset(x, totals, h), walk.read(walk.product(last, self.weight[cut:].T))))

        wanted = [*x, *totals, *peepholes, h, c]
        found = dict(zip(wanted, _pulled_back(heads, wanted), strict=True))

        def gradients(goal: View, variables: Parts) -> list[tuple[View, Expression]]:
            return [(part, found[each]) for part, each in zip(self.parts(goal), variables, strict=True)]

        for_all_sums = for_x = self.history(self.rows)
        stores = gradients(for_x, x) + gradients(for_sums, totals)
        if cell.cell == "gru_reset_after":  # in the other cells, an input and a sum are simply added
            stores += gradients(for_all_sums := self.history(self.rows), totals)
        if cell.is_lstm:
            stores += [(part, walk.read(part) + more) for part, more in gradients(for_peepholes, peepholes)]
            stores.append((for_c, found[c]))
        if self.projection is None:
            stores.append((for_h, found[h]))
        walk.store(*stores)
        walk.emit()

        for_weight = _summed_over_steps(for_all_sums.narrow(2, 0, cut), old_h)
        if cell.resets_first:
            for_weight = concatenate([for_weight, _summed_over_steps(self.parts(for_all_sums)[2], second)])
        for_first_h = for_h + for_sums.narrow(1, 0, cut) @ self.weight[:cut]
        results = [for_x, for_weight, for_all_sums.sum((0, 1)), for_peepholes.sum(0), for_first_h, for_c]
        if self.projection is not None:
            results.append(_summed_over_steps(for_all_projected, second))
        return results


def _summed_over_steps(g: View, x: View) -> View:
    """Return the gradient of a weight, as one product over all steps and rows of the batch."""
    count = g.shape[0] * g.shape[1]
    return g.reshaped((count, g.shape[2])).T @ x.reshaped((count, x.shape[2]))


def _lower(lowering: Lowering, *operands: View, **attrs: Any) -> list[View] | None:
    if not operands[0].size:
        return None
    results = _Layer(lowering, operands, **attrs).forward()
    return [converted(view, lowering.types[0].dtype) for view in results]


def _gradient(g: Sequence[T], y: Sequence[T], *operands: T, **attrs: Any) -> list[T | None]:
    found = list(apply("recur_gradient", *g, y[0], *operands, projected=len(operands) == 8, **attrs))
    return [*found[:4], None, *found[4:]]


def _gradient_shape(
    for_y: Shape, for_h: Shape, for_c: Shape, y: Shape, *operands: Shape, projected: bool, **attrs: Any
) -> list[Shape]:
    if len(operands) != 7 + bool(projected):
        raise TypeError(f"expected the {7 + bool(projected)} operands of the layer, got {len(operands)}")
    (x, weight), (steps, h, c) = operands[:2], _shape(*operands, **attrs)
    for shape, expected in zip((for_y, for_h, for_c, y), (steps, h, c, steps), strict=True):
        expect_shape("a result or its gradient", shape, expected)
    return [x, weight, weight[:1], (3 * c[1],), h, c, *operands[7:]]


def _lower_gradient(lowering: Lowering, *views: View, projected: bool, **attrs: Any) -> list[View]:
    types, operands = lowering.types, views[4:]
    if not operands[0].size:  # the last states are the first
        sources = {4: views[1], 5: views[2]}
        zero = lowering.constant(0, types[0].dtype)
        return [
            lowering.copy(sources.get(index, zero), lowering.output(index)) for index in range(len(types))
        ]
    layer = _Layer(lowering, operands, **attrs)
    found = layer.backward(*map(functools.partial(converted, dtype=layer.dtype), views[:4]))
    return [converted(view, types[0].dtype) for view in found]


add_op(
    Op(
        "recur",
        shape=_shape,
        dtype=_dtype,
        reference=_reference,
        lower=_lower,
        outputs=lambda **_: 3,
        gradient=_gradient,
        expects={4: "int64"},
        hidden=(2, 3, 4, 5, 6),
    )
)

# It takes the gradients of the three results of `recur`, the first of those results, and the operands.
add_op(
    Op(
        "recur_gradient",
        shape=_gradient_shape,
        dtype=lambda *dtypes, projected, **_: (
            [floating(*dtypes[:4], *_dtype(*dtypes[4:]))] * (6 + bool(projected))
        ),
        lower=_lower_gradient,
        outputs=lambda projected, **_: 6 + bool(projected),
    )
)
