"""Branches and loops that are settled at bind: the branch taken is inlined, and a loop is unrolled.

A body is an attribute, which `graph/serialisation.py` makes from nodes. It reads the op's operands.
"""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from treadle.graph import Expression, FromInput, apply, constant, infer, placeholder, value_of
from treadle.graph.checks import integer, one_axis
from treadle.graph.serialisation import Body, decode_body, read_rows

from .composite import Number, along, composite, full, number
from .elementwise import Promoted
from .shapes import stack, zeros_like

MAX_UNROLLED = 200_000  # nodes that a loop, with those inside it, may become
_NESTING = ("branch", "counted_loop", "scan_loop")

Walk = tuple[int, bool]  # an axis, and whether it is walked backwards


def _as_function(body: Body, count: int, repeats: int, budget: int) -> Callable[..., list[Expression]]:
    """Return a function that applies a body with `count` results, which will be called `repeats` times.

    All the calls together may make `budget` nodes. The branches and loops inside share what is left of that.
    """
    rows, outputs = decode_body(body)
    left = min(budget, MAX_UNROLLED) - repeats * max(len(rows), len(outputs))
    if left < 0:
        raise ValueError(f"expected loops that unroll to at most {MAX_UNROLLED} nodes, got {repeats} rounds")
    if len(outputs) != count:
        raise ValueError(f"expected a body with {count} results, got {len(outputs)}")
    nested = [index for index, row in enumerate(rows) if row.op.name in _NESTING]
    for index in nested:
        if type(rows[index].attrs.get("budget")) is FromInput:
            raise ValueError("expected a number for the budget of a nested body, got a tensor")
        share = left // (repeats * len(nested))
        rows[index] = rows[index]._replace(attrs={**rows[index].attrs, "budget": share})

    def call(*operands: Expression) -> list[Expression]:
        values = [value_of(operand) for operand in operands]
        read_rows(values, rows)
        return [Expression([values[number]]) for number in outputs]

    return call


def _result_dtypes(body: Body, dtypes: Sequence[Promoted], count: int, budget: int) -> list[np.dtype]:
    operands = [
        placeholder(f"operand {index}", None, x) if isinstance(x, np.dtype) else Expression([constant(x)])
        for index, x in enumerate(dtypes)
    ]
    results = _as_function(body, count, 1, budget)(*operands)
    return [value.dtype for value in infer(Expression(map(value_of, results)), complete=False).outputs]


def _count(count: int, **_: object) -> int:
    if integer(count, "the number of results", 1) > 2**16:
        raise ValueError(f"expected at most 65536 results, got {count}")
    return count


# A number stays a number, since each node of a body adapts it in its own way.
_with_bodies = functools.partial(composite, outputs=_count, operands=lambda *operands: operands)


def _is_true(condition: object) -> bool:
    while isinstance(condition, tuple) and len(condition) == 1:
        condition = condition[0]
    return bool(number(condition, "the condition"))


def _branch_dtypes(
    *dtypes: np.dtype, condition: Number, then: Body, otherwise: Body, count: int, budget: int = MAX_UNROLLED
) -> list[np.dtype]:
    return _result_dtypes(then if _is_true(condition) else otherwise, dtypes, count, budget)


@_with_bodies(dtype=_branch_dtypes)
def branch(
    *operands: Expression,
    condition: Number,
    then: Body,
    otherwise: Body,
    count: int,
    budget: int = MAX_UNROLLED,
) -> list[Expression]:
    """Apply one of two bodies to the operands. The other is not even typed."""
    return _as_function(then if _is_true(condition) else otherwise, count, 1, budget)(*operands)


def _unroll(
    body: Body,
    rounds: int,
    items: Callable[[int], list[Expression]],
    state: Sequence[Expression],
    rest: Sequence[Expression],
    count: int,
    budget: int,
) -> tuple[Sequence[Expression], list[list[Expression]]]:
    """Apply `body` to (state, `items(round)`, rest) again and again. Return the state and what else it gave.

    With no rounds, one is still typed, since the empty results need their other sizes.
    """
    one_round, first = _as_function(body, count, max(rounds, 1), budget), state
    gathered: list[list[Expression]] = [[] for _ in range(count - len(state))]
    for index in range(max(rounds, bool(gathered))):
        results = one_round(*state, *items(index), *rest)
        state = results[: len(state)]
        for series, result in zip(gathered, results[len(state) :], strict=True):
            series.append(result)
    return state if rounds else first, gathered


def _stacked(series: Sequence[Expression], rounds: int, axis: int) -> Expression:
    if rounds:
        return stack(series, axis)
    blank = stack([zeros_like(series[0])], axis)
    return apply("slice_axes", blank, starts=(0,), stops=(0,), axes=(axis,), steps=None)


def _counted_dtypes(
    *dtypes: np.dtype, body: Body, carried: int, count: int, budget: int = MAX_UNROLLED, **_: object
) -> list[np.dtype]:
    return _result_dtypes(body, [*dtypes[:carried], np.dtype("int64"), *dtypes[carried:]], count, budget)


@_with_bodies(dtype=_counted_dtypes)
def counted_loop(
    *operands: Expression,
    rounds: Number,
    enabled: Number,
    body: Body,
    carried: int,
    count: int,
    budget: int = MAX_UNROLLED,
) -> list[Expression]:
    """Apply `body`, `rounds` times, to the `carried` first operands, the round's number and the others.

    Its first results are carried to the next round, and the others are stacked.
    """
    total = max(integer(number(rounds, "the rounds"), "the rounds"), 0) if number(enabled, "enabled") else 0
    carried = integer(carried, "carried", 0)

    def counter(index: int) -> list[Expression]:
        return [full(operands[0], (), index, "int64")]

    state, gathered = _unroll(body, total, counter, operands[:carried], operands[carried:], count, budget)
    return [*state, *(_stacked(series, total, 0) for series in gathered)]


@_with_bodies(
    dtype=lambda *dtypes, body, count, budget=MAX_UNROLLED, **_: _result_dtypes(body, dtypes, count, budget),
)
def scan_loop(
    *operands: Expression,
    body: Body,
    carried: int,
    inputs: Sequence[Walk],
    outputs: Sequence[Walk],
    count: int,
    budget: int = MAX_UNROLLED,
) -> list[Expression]:
    """As `counted_loop`, but each round gets a slice of the operands after the carried ones, not a number.

    `inputs` and `outputs` say how each tensor is sliced or stacked.
    """
    end = integer(carried, "carried", 0) + len(inputs)
    scanned = [
        (x, one_axis(axis, x.ndim), back)
        for x, (axis, back) in zip(operands[carried:end], inputs, strict=True)
    ]
    lengths = {x.shape[axis] for x, axis, _ in scanned}
    if len(lengths) != 1:
        raise ValueError(f"expected scanned axes of one length, got {sorted(lengths)}")
    (total,) = lengths

    def slices(index: int) -> list[Expression]:
        if not total:
            return [full(x, x.shape[:axis] + x.shape[axis + 1 :], 0) for x, axis, _ in scanned]
        return [along(x, axis, total - 1 - index if back else index) for x, axis, back in scanned]

    state, gathered = _unroll(body, total, slices, operands[:carried], operands[end:], count, budget)
    pairs = zip(gathered, outputs, strict=True)
    return [*state, *(_stacked(series[:: -1 if back else 1], total, axis) for series, (axis, back) in pairs)]
