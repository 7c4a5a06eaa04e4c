"""Refusing a model that no sizes of its inputs would fit.

Each node is typed as at bind, in every `Case` of its operands' open sizes. It is refused if all of them fail.
Otherwise its results have what the cases that pass agree on. Whatever is in doubt stays open, so a model that
can run is never refused.
"""

import collections
import contextlib
import dis
import itertools
import math
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from treadle.graph import (
    Expression,
    Graph,
    Node,
    NotKnown,
    TensorType,
    Value,
    blame,
    constant,
    evaluate,
    infer,
    is_deferred,
    op_of,
    result_types,
    variable,
)
from treadle.graph.bodies import Port
from treadle.graph.ir import copy_node
from treadle.graph.names import Formula
from treadle.graph.rules import is_blamed
from treadle.graph.sizes import LARGEST, Case, Size, SizedArray, array_of_sizes
from treadle.graph.sizes.integer_ops import MOST_ELEMENTS
from treadle.graph.types import MAX_RANK
from treadle.ops.named_sizes.probes import probed

from .refusals import Misfit

_MOST_CASES, _BUDGET = 200, 3000  # cases for one node, and for a whole model
_ON_SAMPLES = "treadle.graph.sizes.", "treadle.graph.evaluation"


@dataclass(eq=False)
class _Open:
    """An integer that depends on the inputs. It is the same wherever this object stands."""

    low: int = 0
    high: int = LARGEST


class _Facts(NamedTuple):
    """What holds of a value in every run. Sizes and elements are numbers or `_Open`s."""

    dtype: Any
    shape: tuple[Any, ...] | None = None
    elements: tuple[Any, ...] | None = None
    is_number: bool = False  # one of Python's, which adapts to the other operands

    def with_each(self, change: Callable[[_Open], Any]) -> "_Facts":
        shape, elements = (
            items and tuple([change(n) if type(n) is _Open else n for n in items]) for items in self[1:3]
        )
        return _Facts(self.dtype, shape, elements, self.is_number)

    def as_value(self, name: object) -> Value:
        """Return a constant or a variable, given that a Size or None has replaced each `_Open`."""
        if self.elements is None or self.shape is None or None in self.elements:
            return variable(str(name), TensorType(self.dtype, self.shape))
        if self.is_number:
            return constant(self.elements[0])
        return constant(array_of_sizes(self.elements, self.shape, self.dtype))

    def as_plain_value(self, name: object) -> Value:
        return self.with_each(lambda _: None).as_value(name)


def _of_type(type: TensorType) -> _Facts:
    return _Facts(type.dtype, type.shape and tuple(_Open() if n is None else n for n in type.shape))


def _of_constant(value: Value) -> _Facts:
    elements = tuple(np.ravel(value.data).tolist()) if math.prod(value.shape) <= MOST_ELEMENTS else None
    return _Facts(value.dtype, tuple(value.shape), elements, type(value.data) in (int, float))


def _is_from_a_check(error: Exception) -> bool:
    """Whether a rule raised the error on purpose. Any other may only mean that it needs plain sizes."""
    last: Any = error.__traceback__
    while not last.tb_frame.f_globals["__name__"].startswith(_ON_SAMPLES):
        if last.tb_next is None:
            is_raised = dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
            return is_raised and is_blamed(error)
        last = last.tb_next
    return False


def _typed(node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
    return infer(Expression(copy_node(node, inputs).outputs), complete=False).outputs


def _contents(value: Value) -> list[Any] | None:
    """Return the elements of a small value that follows from constants and sizes."""
    if value.type.known and Size not in map(type, value.shape) and math.prod(value.shape) <= MOST_ELEMENTS:
        with contextlib.suppress(NotKnown):
            array: Any = evaluate([value])[0]
            array = array.elements if type(array) is SizedArray else array
            return None if array is None else np.ravel(array).tolist()
    return None


class _Seen(NamedTuple):
    """A size or an element, in the cases so far: the numbers and `_Open`s that it equals, and its bounds."""

    equals: tuple[Any, ...]
    low: Any
    high: Any


_Lists = list[list[_Seen] | None]  # for each result, its sizes and then its elements


def _outcome(node: Node, operands: Sequence[_Facts], case: Case) -> _Lists:
    """Type a node in one case."""
    sizes: dict[_Open, Size] = {}

    def size_of(n: _Open) -> Size:
        return sizes[n] if n in sizes else sizes.setdefault(n, case.unknown(n.low, n.high))

    def seen(n: Any) -> _Seen:
        if n is None:
            return _Seen((), 0, LARGEST)
        if isinstance(n, float):
            return _Seen((n,), 0, 0)
        low, high = case.bounds(n)
        same = [each for each, size in sizes.items() if case.bounds(size - n) == (0, 0)]
        return _Seen((*[low] * (low == high), *same), low, high)

    results = _typed(node, [x.with_each(size_of).as_value(i) for i, x in enumerate(operands)])
    lists = [items for value in results for items in (value.shape, _contents(value))]
    return [None if items is None else [*map(seen, items)] for items in lists]


def _common(first: list[_Seen] | None, second: list[_Seen] | None) -> list[_Seen] | None:
    if first is None or second is None or len(first) != len(second):
        return None
    return [
        _Seen(tuple(n for n in a.equals if n in b.equals), min(a.low, b.low), max(a.high, b.high))
        for a, b in zip(first, second, strict=True)
    ]


def _concluded(dtype: Any, sizes: list[_Seen] | None, elements: list[_Seen] | None) -> _Facts:
    if sizes is None:
        return _Facts(dtype)
    shape = tuple(n.equals[0] if n.equals else _Open(max(n.low, 0), min(n.high, LARGEST)) for n in sizes)
    if elements is None or dtype is None or _Open in map(type, shape):
        return _Facts(dtype, shape)
    items = tuple(n.equals[0] if n.equals else _Open(n.low, n.high) for n in elements)
    return _Facts(dtype, shape, items if dtype.kind == "i" or _Open not in map(type, items) else None)


def _with_ranks(operands: Sequence[_Facts]) -> Iterator[Sequence[_Facts]]:
    """Yield the operands with each rank for the one that has none, beginning with that of the others."""
    if all(x.shape is not None for x in operands):
        yield operands
        return
    usual = max(len(x.shape or ()) for x in operands) or 4
    for rank in sorted(range(MAX_RANK + 1), key=lambda rank: abs(rank - usual)):
        yield [_of_type(TensorType(x.dtype, (None,) * rank)) if x.shape is None else x for x in operands]


def _in_every_case(node: Node, operands: Sequence[_Facts], budget: Iterator[int]) -> list[_Facts] | None:
    """Return what holds of a node's results, or None if its cases cannot all be followed."""
    if sum(x.shape is None for x in operands) > 1:
        return None
    waiting = collections.deque((ranked, list[bool]()) for ranked in _with_ranks(operands))
    errors, found = list[tuple[int, str]](), None
    for _ in itertools.islice(budget, _MOST_CASES):
        ranked, answers = waiting.popleft()
        case = Case(answers)
        try:
            lists = _outcome(node, ranked, case)
            found = lists if found is None else [*map(_common, found, lists)]
        except Exception as error:
            if not _is_from_a_check(error):
                return None
            errors.append((len(case.answers), str(error)))
        if case.needed_value:
            return None
        waiting += [(ranked, other) for other in case.others()]
        if not waiting or (found and all(sizes is None for sizes in found[::2])):
            break
    else:
        return None
    if found is None:  # the case that got furthest has passed the checks that some sizes can
        raise Misfit(max(errors, key=lambda error: error[0])[1])
    return [*map(_concluded, [value.dtype for value in node.outputs], found[::2], found[1::2])]


def _without_cases(node: Node, operands: Sequence[_Facts]) -> list[_Facts]:
    """Return what plain inference finds, to which an open size is only unknown."""
    try:
        results = _typed(node, [x.as_plain_value(i) for i, x in enumerate(operands)])
    except Exception as error:
        if _is_from_a_check(error):
            raise Misfit(str(error)) from None
        return [_Facts(value.dtype) for value in node.outputs]
    return [_of_type(value.type) for value in results]


def _by_its_rule(node: Node, operands: Sequence[_Facts]) -> list[_Facts] | None:
    """Return what holds of a plain op's results, if its shape rule alone passes them. That needs no cases."""
    if is_deferred(node) or node.op == "reshape" or any(x.shape is None for x in operands):
        return None
    if all(x.elements is not None for x in operands):
        return None
    names: dict[_Open, Formula] = collections.defaultdict(lambda: Formula.named(f"n{len(names)}"))
    named = [x.with_each(names.__getitem__).shape or () for x in operands]
    given = [TensorType(None, x.with_each(lambda _: None).shape) for x in operands]
    try:
        shapes = [type.shape for type in result_types(op_of(node), given, node.attrs)]
    except (ValueError, TypeError, IndexError):  # the cases will say why
        return None
    if None in shapes or (terms := probed(op_of(node), named, node.attrs)) is None:
        return None
    opens: dict[object, _Open] = {name: n for n, name in names.items()}
    return [
        _Facts(
            y.dtype, tuple(opens.get(t) or _Open() if n is None else n for n, t in zip(*pair, strict=True))
        )
        for y, *pair in zip(node.outputs, shapes, terms, strict=True)
    ]


def _results(node: Node, operands: Sequence[_Facts], budget: Iterator[int]) -> list[_Facts]:
    if any(x.dtype is None for x in operands):
        return [_Facts(value.dtype) for value in node.outputs]
    if any(value.dtype is None for value in node.outputs):  # a reader states only those that it needs
        dtypes = [x.dtype for x in _without_cases(node, operands)]
        node = Node(op_of(node), node.inputs, node.attrs, [*map(TensorType, dtypes)], node.name, None)
    found = _by_its_rule(node, operands) or _in_every_case(node, operands, budget)
    return found or _without_cases(node, operands)


class _Checker:
    """Each layer of a model asks the same again, so answers are kept, with the `_Open`s that they are for."""

    def __init__(self) -> None:
        self._answers: dict[Hashable, tuple[list[_Open], list[_Facts]]] = {}
        self._budget = iter(range(_BUDGET))

    def graph(self, graph: Graph, inputs: Sequence[_Facts]) -> list[_Facts]:
        named = dict(zip([value.name for value in graph.inputs], inputs, strict=True))
        found: dict[Value, _Facts] = {}

        def facts(value: Value) -> _Facts:
            if value.node:
                return found[value]
            return named[value.name] if value.is_variable else _of_constant(value)

        for node in graph.nodes:
            operands = [*map(facts, node.inputs)]
            results = (self._with_bodies if op_of(node).control else self._node)(node, operands)
            found.update(zip(node.outputs, results, strict=True))
        return [*map(facts, graph.outputs)]

    def _node(self, node: Node, operands: Sequence[_Facts]) -> list[_Facts]:
        places: dict[_Open, int] = {}
        pattern = [
            x.with_each(lambda n: (places.setdefault(n, len(places)), n.low, n.high)) for x in operands
        ]
        if (answer := self._answers.get(key := (node.op, repr(node.attrs), *pattern))) is None:
            answer = self._answers[key] = list(places), _results(node, operands, self._budget)
        own = dict(zip(answer[0], places, strict=True))
        return [x.with_each(lambda n: own.setdefault(n, _Open(n.low, n.high))) for x in answer[1]]

    def _with_bodies(self, node: Node, operands: Sequence[_Facts]) -> list[_Facts]:
        """The op's own rule knows when a body that does not fit may never run."""
        given = {x.as_plain_value(i): x for i, x in enumerate(operands)}

        def type_body(body: Graph, ports: Sequence[Port]) -> Graph:
            inputs = [
                given.get(source) or _of_constant(source) if is_source else _of_type(type)
                for type, source, is_source in ports
            ]
            ends = self.graph(body, inputs), inputs
            outputs, formals = ([x.as_plain_value(i) for i, x in enumerate(end)] for end in ends)
            return Graph(outputs, formals)

        control: Any = op_of(node).control
        try:
            types, bodies, _ = control(type_body, *given, **node.attrs)
        except Misfit:
            raise
        except ValueError as error:
            raise Misfit(str(blame(error, node.op, node.name, [v.type for v in given], None))) from None
        return [_of_type(type) if bodies else _Facts(type.dtype) for type in types]


def check_feasible(graph: Graph, parameters: Collection[str]) -> None:
    """Raise Misfit if some node fits no inputs. A run may change the first size that an input declares."""
    inputs = []
    for value in graph.inputs:
        dtype, shape = value.type
        inputs.append(
            TensorType(dtype, (None, *shape[1:]) if shape and value.name not in parameters else shape)
        )
    _Checker().graph(graph, [*map(_of_type, inputs)])
