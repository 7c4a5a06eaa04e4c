"""The op that repeats a body: one form for counted loops, loops that stop on a condition, and scans.

operands  the most rounds       whether to start    *carried  *scanned          *captured
inputs    the round's number    true                *carried  *a row of each    *captured
outputs   whether to go on                          *carried  *pieces
results                                             *carried  *the pieces, joined along their first axis
"""

import contextlib
import dataclasses
import math
from collections.abc import Mapping, Sequence

import numpy as np

from treadle.graph import Expression, Graph, Op, TensorType, Value, add_op, as_shape, constant, freeze
from treadle.graph.bodies import ENDLESS, BodyTyper, Port, Trace, Typed
from treadle.graph.checks import integer
from treadle.graph.evaluation import folded
from treadle.graph.names import NamedShape, with_names_of
from treadle.graph.sizes import larger, smaller
from treadle.graph.types import PartialShape
from treadle.kernels.arguments.replay import Jump
from treadle.lowering import Label, Lowering, Source, View

from ..indexing import scatter_into, take
from .common import MISFITS, as_scalar, check_one, common_shape, make, truth_of

COUNTER, FLAG = TensorType(np.dtype(np.int64), ()), TensorType(np.dtype(bool), ())
_GOLDEN = 0x9E3779B97F4A7C15  # multiples of it are far apart


def _count(body: object, carried: int, scanned: int) -> int:
    if not isinstance(body, Graph):
        raise TypeError("expected a graph for the body")
    needed = 2 + integer(carried, "carried", 0) + integer(scanned, "scanned", 0)
    if len(body.inputs) < needed or len(body.outputs) < max(1 + carried, 2):
        counts = f"{len(body.inputs)} inputs and {len(body.outputs)} outputs"
        raise ValueError(f"expected a body that carries {carried} values and gives some, got {counts}")
    return len(body.outputs) - 1


def carried_type(type: TensorType) -> TensorType:
    """Return the type that a body sees for a carried value, which says nothing of its contents."""
    return TensorType(type.dtype, type.shape and with_names_of(tuple(type.shape), type.shape))


def row_type(type: TensorType) -> TensorType:
    """Return the type that a body sees for a scanned value."""
    if type.shape == ():
        raise ValueError(f"expected an axis to scan along, got {type}")
    return TensorType(type.dtype, type.shape and _resized(type.shape, []))


def _resized(shape: PartialShape, first: list[int | None]) -> PartialShape:
    """Return a shape with other sizes in the place of its first, and with the names of the rest."""
    sizes = as_shape([*first, *shape[1:]])
    if not isinstance(shape, NamedShape) or None not in sizes:
        return sizes
    return NamedShape([*first, *shape.terms[1:]], shape.promised)


def scanned_length(shapes: Sequence[PartialShape | None]) -> int | None:
    """Return the number of rows that all the scanned values have, if any tells."""
    lengths = [shape[0] for shape in shapes if shape and shape[0] is not None]
    if any(length != lengths[0] for length in lengths):
        raise ValueError(f"expected scanned axes of one length, got {lengths}")
    return lengths[0] if lengths else None


def _most_rounds(rounds: Value, scanned: Sequence[Value]) -> int | None:
    """Return how often a loop runs that starts and never stops early, if constants and sizes settle that."""
    check_one("the number of rounds", rounds)
    if rounds.dtype is not None and rounds.dtype.kind != "i":
        raise TypeError(f"expected a signed integer for the number of rounds, got {rounds.dtype}")
    length, most = scanned_length([value.shape for value in scanned]), freeze(folded(rounds).data)
    while isinstance(most, tuple):
        (most,) = most
    if most is None or (scanned and length is None):
        return None
    if length is None:
        return larger(most, 0)
    return length if most >= ENDLESS else smaller(larger(most, 0), length)


def _joined_type(piece: TensorType, rounds: int | None) -> TensorType:
    if piece.shape == ():
        raise ValueError(f"expected pieces with an axis to join along, got {piece}")
    if piece.shape is None:
        return piece
    rows = None if rounds is None or piece.shape[0] is None else rounds * piece.shape[0]
    return TensorType(piece.dtype, _resized(piece.shape, [rows]))


def _typed(
    type_body: BodyTyper, *inputs: Value, body: Graph, carried: int, scanned: int, is_padded: bool = False
) -> Typed:
    _count(body, carried, scanned)
    state, rows = inputs[2 : 2 + carried], inputs[2 + carried : 2 + carried + scanned]
    check_one("the condition", inputs[1])
    rounds, starts = _most_rounds(inputs[0], rows), truth_of(inputs[1])
    ports = [Port(COUNTER, constant(0)), Port.of(constant(np.True_))]
    ports += [Port(carried_type(value.type), value) for value in state]
    ports += [Port(row_type(value.type), value) for value in rows]
    ports += map(Port.of, inputs[len(ports) :])
    typed = None
    surely_runs = starts and rounds is not None and rounds > 0
    with contextlib.suppress(*() if surely_runs else MISFITS):  # a body that never runs does no harm
        typed = type_body(body, ports)
    if typed is None:
        return Typed([TensorType(value.dtype) for value in (*state, *body.outputs[1 + carried :])], {})
    check_one("the condition", typed.outputs[0])
    types, is_steady = [], True
    for port, value in zip(typed.inputs[2 : 2 + carried], typed.outputs[1:], strict=False):
        if len({port.dtype, value.dtype} - {None}) > 1:
            hint = f"start it as a {value.dtype}, or convert it with astype"
            raise TypeError(f"expected a carried value to stay {port.dtype}, got {value.dtype}: {hint}")
        types.append(TensorType(port.dtype, common_shape(port.shape, value.shape)))
        is_steady &= types[-1].shape == port.shape
        is_steady &= getattr(types[-1].shape, "terms", None) == getattr(port.shape, "terms", None)
    pieces = [value.type for value in typed.outputs[1 + carried :]]
    if not is_steady:  # later rounds have other shapes than those that were typed
        unsized = [TensorType(dtype, shape and (None,) * len(shape)) for dtype, shape in (*types, *pieces)]
        return Typed(unsized, {})
    if not is_padded:
        rounds = 0 if starts is False else rounds if starts and truth_of(typed.outputs[0]) else None
    return Typed([*types, *[_joined_type(piece, rounds) for piece in pieces]], {"body": typed})


def _key_of_round(lowering: Lowering, counter: View) -> View:
    """Return a generator key that no other round, of this loop or another, has."""
    key, stream = lowering.random_key()
    step = np.array([_GOLDEN * (2 * stream + 1) ** 3 % 2**64, 0], np.uint64)
    return lowering.dense(key + (counter + 1).astype(np.uint64) * step)


def _lower(lowering: Lowering, *views: View, body: Graph, carried: int, scanned: int) -> list[View]:
    joined = [lowering.output(index) for index in range(carried, len(lowering.types))]
    rows = [lowering.dense(view) for view in views[2 + carried : 2 + carried + scanned]]
    if rows and not rows[0].shape[0]:
        return [*views[2 : 2 + carried], *joined]
    counter, *state = (
        lowering.copy(view, lowering.empty(view.shape, view.dtype, view.order))
        for view in (lowering.constant(0, np.int64), *views[2 : 2 + carried])
    )
    lowering.require(state)  # which are the results if no round runs
    starts, rounds = as_scalar(lowering, views[1], bool), as_scalar(lowering, views[0], np.int64)
    test = Jump(
        flag=starts, counter=counter, rounds=rounds, most=rows[0].shape[0] if rows else ENDLESS, repeats=0
    )
    top, end = Label(), Label()
    lowering.jump(end, test, writes=joined)  # which are live from before the first round
    lowering.mark(top)
    with lowering.body(None if all(node.pure for node in body.nodes) else _key_of_round(lowering, counter)):
        given = [counter, lowering.constant(True), *state, *[take(view, counter, 0) for view in rows]]
        flag, *results = lowering.inline(body, [*given, *views[len(given) :]])
        for whole, piece in zip(joined, results[carried:], strict=True):
            if whole.size:
                size = math.prod(piece.shape)
                table = whole.restride((whole.shape[0] // piece.shape[0], size), (size, 1))
                scatter_into(lowering, table, counter[None], piece.reshape(1, size), 0, None)
        flag = _hand_on(lowering, as_scalar(lowering, flag, bool), results[:carried], state, joined, top)
        lowering.jump(top, test.replace(flag=flag, repeats=1), state, [counter])
    lowering.mark(end)
    return [*state, *joined]


def _hand_on(
    lowering: Lowering, flag: View, new: list[View], state: list[View], joined: list[View], top: Label
) -> View:
    """Store the carried values for the next round, as if all at once. Return the flag as it was."""
    changed = [(a, b) for a, b in zip(new, state, strict=True) if b.size and not a.same_elements(b)]
    overwritten = {goal.buffer for _, goal in changed}
    flag, *sources = (
        lowering.copy(view, lowering.empty(view.shape, view.dtype)) if view.buffer in overwritten else view
        for view in (flag, *[source for source, _ in changed])
    )
    lowering.require([flag, *sources, *joined])
    uses = [view.buffer for view in (flag, *sources)]
    for source, (_, goal) in zip(sources, changed, strict=True):
        is_own = source.buffer.source is Source.TEMPORARY and uses.count(source.buffer) == 1
        if not (is_own and lowering.redirect(source, goal, top)):
            lowering.require([lowering.copy(source, goal)])
    return flag


def _exactly(type_body: BodyTyper, *inputs: Value, body: Graph, carried: int, scanned: int) -> Typed:
    return _typed(type_body, *inputs, body=body, carried=carried, scanned=scanned)


LOOP = add_op(
    Op("loop", outputs=_count, control=_exactly, lower=_lower, expects={0: "int64", 1: "bool"}, hidden=(0, 1))
)

# The joined results have room for the most rounds, and what no round wrote is undefined. No file holds this.
PADDED_LOOP = dataclasses.replace(LOOP, control=lambda *args, **attrs: _typed(*args, **attrs, is_padded=True))


def trace_round(carried: Sequence[TensorType], scanned: Sequence[TensorType] = ()) -> Trace:
    """Start the trace of a loop's body, for operands of these types."""
    return Trace([COUNTER, FLAG, *map(carried_type, carried), *map(row_type, scanned)])


def make_loop(
    rounds: Expression,
    starts: Expression,
    carried: Sequence[Expression],
    scanned: Sequence[Expression],
    body: Trace,
    outside: Mapping[Value, Value] | None = None,
    name: str | None = None,
    op: Op = LOOP,
) -> list[Expression]:
    """Return the results of a loop. `outside` has the operand for any stand-in that the body reads."""
    closed = body.closed(type(rounds), [*body.formals, *(captured := body.captured())])
    attrs = {"body": closed, "carried": len(carried), "scanned": len(scanned)}
    return make(op, [rounds, starts, *carried, *scanned], captured, outside, attrs, name)
