"""Branches and loops that are settled at bind: the branch taken is inlined, and a loop is unrolled.

A body is an attribute, so it is made of tuples: (steps, the slots of the results). A step is (op, node name,
the slots of its operands, attributes, attributes that come from slots). The operands of the branch or loop
fill the first slots, and each step's results the next ones.
"""

from collections.abc import Sequence
from typing import Any

from treadle.graph import FromInput, Graph, Value, apply, get
from treadle.graph.checks import integer, one_axis

from .composite import along, composite, full, number
from .shapes import stack, zeros_like

MAX_UNROLLED = 200_000  # nodes that a loop, with those inside it, may become
_NESTING = ("branch", "counted_loop", "scan_loop")


def outside_values(outputs: Sequence[Value], formals: Sequence[Value]) -> list[Value]:
    """Return the constants and variables, other than `formals`, that `outputs` need."""
    read = [*(value for node in Graph(outputs).nodes for value in node.inputs), *outputs]
    own = set(formals)
    return [value for value in dict.fromkeys(read) if value.node is None and value not in own]


def encode_body(outputs: Sequence[Value], inputs: Sequence[Value]) -> Any:
    """Return the nodes from `inputs` to `outputs` as an attribute."""
    slots = {value: slot for slot, value in enumerate(inputs)}
    steps = []
    for node in Graph(outputs).nodes:
        plain = tuple((key, attr) for key, attr in node.attrs.items() if type(attr) is not FromInput)
        linked = tuple(
            (k, slots[node.inputs[a.index]]) for k, a in node.attrs.items() if type(a) is FromInput
        )
        operands = tuple(slots[value] for value in node.inputs[: len(node.inputs) - len(linked)])
        steps.append((node.op, node.name, operands, plain, linked))
        slots.update({value: len(slots) + index for index, value in enumerate(node.outputs)})
    return tuple(steps), tuple(slots[value] for value in outputs)


def _share(body: Any, repeats: int, budget: int) -> int:
    """Return the nodes that are left for each branch or loop inside `repeats` copies of a body."""
    steps, results = body
    left = min(budget, MAX_UNROLLED) - repeats * max(len(steps), len(results))
    if left < 0:
        raise ValueError(f"expected loops that unroll to at most {MAX_UNROLLED} nodes, got {repeats} rounds")
    return left // max(repeats * sum(step[0] in _NESTING for step in steps), 1)


def _inline(body: Any, operands: Sequence[Any], count: int, budget: int) -> list[Any]:
    steps, results = body
    if len(results) != count:
        raise ValueError(f"expected a body with {count} results, got {len(results)}")
    slots = list(operands)
    for op, name, inputs, plain, linked in steps:
        attrs = dict(plain) | {key: slots[slot] for key, slot in linked}
        if op in _NESTING:
            attrs["budget"] = budget
        result = apply(op, *[slots[slot] for slot in inputs], name=name, **attrs)
        slots += list(result) if get(op).outputs else [result]
    return [slots[slot] for slot in results]


def _count(count: Any, **attrs: Any) -> int:
    if integer(count, "the number of results", 1) > 2**16:
        raise ValueError(f"expected at most 65536 results, got {count}")
    return count


@composite(outputs=_count)
def branch(
    *operands: Any, condition: Any, then: Any, otherwise: Any, count: int, budget: int = MAX_UNROLLED
) -> Any:
    """Apply one of two bodies to the operands. The other is not even typed."""
    while isinstance(condition, tuple) and len(condition) == 1:
        condition = condition[0]
    body = then if number(condition, "the condition") else otherwise
    return _inline(body, operands, count, _share(body, 1, budget))


def _unroll(
    body: Any, rounds: int, items: Any, state: Sequence[Any], rest: Sequence[Any], count: int, budget: int
) -> tuple[Sequence[Any], list[list[Any]]]:
    """Apply `body` to (state, `items(round)`, rest) again and again. Return the state and what else it gave.

    With no rounds, one is still typed, since the empty results need their other sizes.
    """
    share, first = _share(body, max(rounds, 1), budget), state
    gathered: list[list[Any]] = [[] for _ in range(count - len(state))]
    for index in range(max(rounds, bool(gathered))):
        results = _inline(body, [*state, *items(index), *rest], count, share)
        state = results[: len(state)]
        for series, result in zip(gathered, results[len(state) :], strict=True):
            series.append(result)
    return state if rounds else first, gathered


def _stacked(series: Sequence[Any], rounds: int, axis: int) -> Any:
    if rounds:
        return stack(series, axis)
    blank = stack([zeros_like(series[0])], axis)
    return apply("slice_axes", blank, starts=(0,), stops=(0,), axes=(axis,), steps=None)


@composite(outputs=_count)
def counted_loop(
    *operands: Any, rounds: Any, enabled: Any, body: Any, carried: int, count: int, budget: int = MAX_UNROLLED
) -> Any:
    """Apply `body`, `rounds` times, to the `carried` first operands, the round's number and the others.

    Its first results are carried to the next round, and the others are stacked.
    """
    total = max(integer(number(rounds, "the rounds"), "the rounds"), 0) if number(enabled, "enabled") else 0
    carried = integer(carried, "carried", 0)

    def counter(index: int) -> list[Any]:
        return [full(operands[0], (), index, "int64")]

    state, gathered = _unroll(body, total, counter, operands[:carried], operands[carried:], count, budget)
    return [*state, *(_stacked(series, total, 0) for series in gathered)]


@composite(outputs=_count)
def scan_loop(
    *operands: Any, body: Any, carried: int, inputs: Any, outputs: Any, count: int, budget: int = MAX_UNROLLED
) -> Any:
    """As `counted_loop`, but each round gets a slice of the operands after the carried ones, not a number.

    `inputs` and `outputs` hold an (axis, backwards) pair for each tensor that is sliced or stacked.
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

    def slices(index: int) -> list[Any]:
        if not total:
            return [full(x, x.shape[:axis] + x.shape[axis + 1 :], 0) for x, axis, _ in scanned]
        return [along(x, axis, total - 1 - index if back else index) for x, axis, back in scanned]

    state, gathered = _unroll(body, total, slices, operands[:carried], operands[end:], count, budget)
    pairs = zip(gathered, outputs, strict=True)
    return [*state, *(_stacked(series[:: -1 if back else 1], total, axis) for series, (axis, back) in pairs)]
