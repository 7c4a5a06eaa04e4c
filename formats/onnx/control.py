"""ONNX's If, Loop and Scan."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence, Set
from typing import NamedTuple

import numpy as np

from treadle.graph import Expression, TensorType, Value, apply, placeholder, value_of
from treadle.graph.bodies import ENDLESS, Trace
from treadle.ops.control.branch import make_cond
from treadle.ops.control.loop import make_loop, trace_round
from treadle.ops.control.scan import Walk, make_scan

from ..expressions import Slot, constant, typed
from ..loaded import ModelFileError
from ..refusals import Misfit
from .chains import Chain, Join, Link, Packed, link_of_pieces
from .narrow import Typed, held, tagged
from .table import translates
from .values import Held, Maybe, as_optional, as_tensor, general, kind_of, rebuilt, tensors_of

_MAX_GUESSING = 3  # the depth down to which a loop's body may be read more than once


class Subgraph(NamedTuple):
    """A graph that is an attribute.

    Attributes:
        translate: Gives its outputs from its inputs.
        outside: The value outside for each stand-in that its nodes read. A stand-in has no shape, so that
            a branch which would not fit is not refused unless it is taken.
        depth: How many subgraphs and functions it is inside, itself included.
    """

    translate: Callable[[Sequence[Held]], list[Held]]
    outside: dict[Value, Value]
    depth: int


def stand_in(like: Held) -> Held:
    """Return a value in the form of `like`, held in variables for a body to read."""
    return rebuilt(like, (placeholder("stand_in", None, x.dtype) for x in tensors_of(like)))


def _tensors(values: Sequence[Held]) -> list[Expression]:
    return [x for value in values for x in tensors_of(value)]


def _typed_like(results: Sequence[Expression], models: Sequence[Expression]) -> Iterator[Expression]:
    return (typed(result, model.dtype) for result, model in zip(results, models, strict=True))


def _check_alike(what: str, first: Sequence[Held], second: Sequence[Held]) -> None:
    kinds = [[str(kind_of(x)) for x in values] for values in (first, second)]
    if kinds[0] != kinds[1]:
        raise ModelFileError(f"expected {what} to be {kinds[0]}, got {kinds[1]}")


def _optional_like(values: Sequence[Held], models: Sequence[Held]) -> list[Held]:
    """Exporters give a plain value for an optional that is surely present."""
    pairs = zip(values, [*models, *values], strict=False)
    return [as_optional(x) if isinstance(model, Maybe) and x is not model else x for x, model in pairs]


def _are_as_long(first: Held, second: Held) -> bool:
    """Whether two values are sequences that the file gives one length."""
    if not (isinstance(first, Chain) and isinstance(second, Chain)):
        return False
    return None not in (first.tensors, second.tensors) and len(first.links) == len(second.links)


# Branches


def _attempt(branch: Subgraph) -> list[Held] | Misfit:
    try:
        return branch.translate([])
    except Misfit as misfit:  # of constants, which does no harm unless a run takes the branch
        return misfit


def _failure(misfit: Misfit, like: Held) -> Held:
    like = general(like)
    return rebuilt(
        like,
        (
            typed(apply("failure", constant(0, x.dtype), message=str(misfit)), x.dtype)
            for x in tensors_of(like)
        ),
    )


def _differing(first: Held, second: Held) -> tuple[tuple[Link, ...], Held, Held]:
    """Return the links with which two sequences both begin, and the rest of two values in one form."""
    shared: tuple[Link, ...] = ()
    if isinstance(first, Chain) and isinstance(second, Chain):
        pairs = zip(first.links, second.links, strict=False)
        shared = tuple(link for link, _ in itertools.takewhile(lambda pair: pair[0] is pair[1], pairs))
        first, second = (x.with_links(*x.links[len(shared) :]) for x in (first, second))
    return (
        (shared, first, second) if _are_as_long(first, second) else (shared, general(first), general(second))
    )


@translates("If", whole=True)
def branch(condition: Expression, *, then_branch: Subgraph, else_branch: Subgraph) -> list[Held]:
    traces = Trace(), Trace()
    sides = [_attempt(then_branch), _attempt(else_branch)]
    if not (fitting := [side for side in sides if isinstance(side, list)]):
        raise ModelFileError(str(sides[0]))
    first, second = (x if isinstance(x, list) else [_failure(x, like) for like in fitting[0]] for x in sides)
    first, second = _optional_like(first, second), _optional_like(second, first)
    _check_alike("the results from both branches", first, second)
    outputs = [*map(_differing, first, second)]
    given = _tensors([x for _, x, _ in outputs]), _tensors([x for _, _, x in outputs])
    for trace, tensors in zip(traces, given, strict=True):
        trace.outputs = [*map(value_of, tensors)]
    outside = then_branch.outside | else_branch.outside
    chosen = _typed_like(make_cond(condition, *traces, outside) if given[0] else [], given[0])
    results = [(shared, rebuilt(like, chosen)) for shared, like, _ in outputs]
    return [x.with_links(*shared, *x.links) if isinstance(x, Chain) else x for shared, x in results]


# Loops


class _Carried(NamedTuple):
    """A value that goes round a loop: before the first round, and as a round finds it and leaves it."""

    initial: Held
    before: Held
    after: Held

    def appended(self) -> Chain | None:
        """Return what a round adds at the back, if it leaves the rest of a sequence as it is."""
        before, after = self.before, self.after
        if not (isinstance(before, Chain) and isinstance(after, Chain)) or before.tensors is not None:
            return None
        is_kept = after.links and after.links[0] is before.links[0]
        return after.with_links(*after.links[1:]) if is_kept else None


class _Round(NamedTuple):
    """A loop's body, once it is read. `lasts` has the last tensors of some sequences, by their position."""

    trace: Trace
    condition: Expression
    carried: list[_Carried]
    stacked: list[Typed]
    lasts: dict[int, _Carried]


def _read_round(body: Subgraph, initial: Sequence[Held], listed: Set[int], growing: Set[int]) -> _Round:
    """Read a body.

    It finds the `listed` sequences with their first lengths, and all others packed. Those that are `growing`
    have their last tensor at hand, so that reading it is not reading the sequence.
    """
    forms = [x if index in listed else general(x) for index, x in enumerate(initial)]
    trace, before = trace_round([]), [*map(stand_in, forms)]
    for index, x in enumerate(before):
        if index in growing and isinstance(x, Chain) and isinstance(x.back, Packed):
            x.back.last = placeholder("last", None, x.back.elements.dtype)
    if not (given := body.translate([Expression(trace.formals[:1]), constant(True), *before])):
        raise ModelFileError("expected a body that gives a condition, got one with no outputs")
    after, stacked = given[1 : 1 + len(initial)], given[1 + len(initial) :]
    _check_alike("the values carried round", initial, _optional_like(after, initial))
    carried, lasts = [*map(_Carried, initial, before, after)], {}
    for index in sorted(growing):
        start, last, new = map(_last_tensor, carried[index])
        if start is not None and last is not None and new is not None:
            lasts[index] = _Carried(start, last, new)
    return _Round(trace, held(as_tensor(given[0])), carried, [*map(as_tensor, stacked)], lasts)


def _last_tensor(x: Held) -> Expression | None:
    back = x.back if isinstance(x, Chain) else None
    return back.last if isinstance(back, Packed) else back if isinstance(back, Expression) else None


def _round(body: Subgraph, initial: Sequence[Held]) -> _Round:
    """Read a body on guesses about its sequences, and again on weaker ones while any proves wrong."""
    growing = {
        i for i, x in enumerate(initial) if body.depth <= _MAX_GUESSING and _last_tensor(x) is not None
    }
    listed = {i for i in growing if _are_as_long(initial[i], initial[i])}
    growing -= listed
    with contextlib.suppress(Misfit):
        for _ in range(3 if listed or growing else 0):
            round = _read_round(body, initial, listed, growing)
            kept = {i for i in listed if _are_as_long(initial[i], round.carried[i].after)}
            if kept == listed and round.lasts.keys() == growing:
                return round
            listed, growing = kept, {*round.lasts, *(listed - kept)}
    return _read_round(body, initial, set(), set())


def _as_carried(x: Held, like: Held) -> list[Expression]:
    """Return the tensors that hold a value in the form in which a round finds it."""
    is_listed = isinstance(like, Chain) and like.tensors is not None
    return tensors_of(x if is_listed else general(as_optional(x) if isinstance(like, Maybe) else x))


def _state_and_tails(round: _Round) -> tuple[dict[int, _Carried], dict[int, Chain]]:
    """Return by position what must be carried, and what is appended to sequences that no round reads."""
    state = dict(enumerate([*round.carried, *round.lasts.values()]))
    tails = {index: tail for index, x in state.items() if (tail := x.appended()) is not None}
    given = [round.condition, *round.stacked, *[tails.get(i, x.after) for i, x in state.items()]]
    round.trace.outputs = [*map(value_of, _tensors(given))]
    read = set(round.trace.captured())
    unread = {i for i, x in state.items() if read.isdisjoint(map(value_of, tensors_of(x.before)))}
    dropped = {i for i in unread if i in tails or i >= len(round.carried)}
    return {i: x for i, x in state.items() if i not in dropped}, {i: tails[i] for i in tails if i in unread}


@translates("Loop", whole=True)
def loop(
    rounds: Slot = None, condition: Slot = None, *initial: Held, body: Subgraph, joins: Sequence[Join | None]
) -> list[Held]:
    """A sequence that the body only appends to is not carried. What each round appends is concatenated."""
    trace, going, carried, stacked, _ = round = _round(body, initial)
    state, tails = _state_and_tails(round)
    join_of = {i: joins[i] if tail.tensors and i < len(joins) else None for i, tail in tails.items()}
    outputs = [y for x in state.values() for y in _as_carried(x.after, x.before)]
    outputs += [piece for index, tail in tails.items() for piece in tail.pieces(join_of[index])]
    outputs += [held(x)[None] for x in stacked]
    trace.formals += map(value_of, _tensors([x.before for x in state.values()]))
    trace.outputs = [*map(value_of, (going, *outputs))]

    rounds = constant(ENDLESS, np.int64) if rounds is None else rounds
    starts = constant(True) if condition is None else condition
    first = [y for x in state.values() for y in _as_carried(x.initial, x.before)]
    tensors = _typed_like(make_loop(rounds, starts, first, [], trace, body.outside), outputs)
    results = {index: rebuilt(x.before, tensors) for index, x in state.items()}
    for index, (start, _, after) in enumerate(carried):
        if index in tails and isinstance(start, Chain):
            link = link_of_pieces(next(tensors), next(tensors), join_of[index])
            results[index] = start.with_links(*start.links, link)
        elif isinstance(last := results[index], Maybe) and not isinstance(after, Maybe):
            results[index] = last.element()  # a result has the type that the body gives
    return [*[results[i] for i in range(len(carried))], *[tagged(next(tensors), x.dtype) for x in stacked]]


def _walks(count: int, axes: Sequence[int], directions: Sequence[int]) -> tuple[Walk, ...]:
    axes, directions = axes or (0,) * count, directions or (0,) * count
    if not len(axes) == len(directions) == count:
        raise ModelFileError(f"expected {count} axes and directions, got {axes} and {directions}")
    return tuple(zip(axes, map(bool, directions), strict=True))


def _scan(
    inputs: Sequence[Typed],
    count: int,
    body: Callable[[Sequence[Typed]], Sequence[Held]],
    reads: Sequence[Walk],
    axes: Sequence[int] = (),
    directions: Sequence[int] = (),
    outside: dict[Value, Value] | None = None,
) -> list[Typed]:
    """Scan all but the first `count` inputs, which are carried."""
    tensors = [held(x) for x in inputs]
    types = [TensorType(x.dtype) for x in tensors]
    trace = trace_round(types[:count], types[count:])
    formals = [tagged(Expression([v]), x.dtype) for v, x in zip(trace.formals[2:], inputs, strict=True)]
    outputs = [*map(as_tensor, body(formals))]
    _check_alike("the values carried round", inputs[:count], outputs[:count])
    trace.outputs, writes = (
        [*map(value_of, _tensors(outputs))],
        _walks(len(outputs) - count, axes, directions),
    )
    results = make_scan(tensors[:count], tensors[count:], trace, reads, writes, outside)
    return [*map(tagged, _typed_like(results, _tensors(outputs)), [x.dtype for x in outputs])]


@translates("Scan", whole=True)
def scan(
    *inputs: Typed,
    body: Subgraph,
    num_scan_inputs: int,
    directions: Sequence[int] = (),
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
    version: int,
) -> list[Typed]:
    if version < 9 and inputs[0] is not None:
        raise ModelFileError("expected opset 9 or later for a Scan whose sequences have lengths of their own")
    inputs = inputs[version < 9 :]
    if not 1 <= num_scan_inputs <= len(inputs):
        raise ModelFileError(f"expected num_scan_inputs from 1 to {len(inputs)}, got {num_scan_inputs}")
    reads = _walks(num_scan_inputs, scan_input_axes, scan_input_directions or directions)
    count, writes = len(inputs) - num_scan_inputs, (scan_output_axes, scan_output_directions)

    def scan_one(item: Sequence[Typed]) -> list[Typed]:
        return _scan(item, count, body.translate, reads, *writes, body.outside)

    # Before opset 9 every input has a batch axis, and each item is scanned alone.
    return scan_one(inputs) if version >= 9 else _scan(inputs, 0, scan_one, [(0, False)] * len(inputs))
