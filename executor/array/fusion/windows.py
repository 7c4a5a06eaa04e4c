"""A window: statements that read each other's results, run as one walk over their elements.

Its ops go through the graph's partitioner, and each region becomes a loop. The loops take turns on strips,
and the memory planner places what they pass on. So a result that nothing else needs never leaves the cache,
and a plan depends on no shape.
"""

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from treadle.graph import Graph, Node, TensorType, make_node, variable
from treadle.kernels.arguments.eager import MOST_LEAVES
from treadle.kernels.arguments.elementwise import REGION, STRIP
from treadle.lowering.formula import dtype_name
from treadle.lowering.strips import Inputs, Strips
from treadle.subgraph import Selector
from treadle.subgraph.cpu.elementwise import FuseElementwise
from treadle.subgraph.partitioner import partition

from .forms import Form, Listing
from .leaves import Rolled, Statement
from .routines import Routine
from .terms import Term

MOST_STEPS = 3 * REGION  # of a window
_KEPT = 256  # windows remembered


class _Stretch(Selector):
    """Grows within a stretch of the program, since regions that spread freely are split to break cycles."""

    def select(self, node: Node) -> bool:
        self._stretch = int(node.name) // REGION
        return True

    def select_input(self, node: Node, producer: Node) -> bool:
        return int(producer.name) // REGION == self._stretch

    def select_output(self, node: Node, consumer: Node) -> bool:
        return self.select_input(node, consumer)


class _InOrder(FuseElementwise):
    def selector(self) -> Selector:
        return _Stretch()


class Structure(NamedTuple):
    """All that a window's plan depends on. Its distinct leaves are numbered as they first occur.

    Attributes:
        forms: Those of its statements, each after those that it reads.
        uses: The numbers of all their leaves, in order.
        kinds: Each leaf's type.
        results: The leaf that each statement but the last is.
        outputs: The statements that are stored, besides the last.
    """

    forms: tuple[Form, ...]
    uses: tuple[int, ...]
    kinds: tuple[type, ...]
    results: tuple[int, ...]
    outputs: tuple[int, ...]


class Window(Routine):
    """The plan for a structure.

    Its own leaves are the arrays, then the numbers, and then all its outputs but the last. If they would be
    too many, the numbers are the fields of one record.
    """

    __slots__ = (
        "_arrays",
        "_inputs",
        "_methods",
        "_numbers",
        "_outputs",
        "_places",
        "_regions",
        "record",
    )
    _unplanned = 2**21  # after which the time that it has lost would pay for partitioning

    def __init__(self, structure: Structure) -> None:
        forms, uses, kinds, results, outputs = structure
        described = dict(zip(uses, [leaf for form in forms for leaf in form.leaves], strict=True))
        self._arrays = [i for i, kind in enumerate(kinds) if kind is np.ndarray or kind is Rolled]
        self._numbers = sorted({*range(len(kinds))}.difference(self._arrays, results))
        inputs = [described[i] for i in self._arrays + self._numbers]
        values = {leaf: number for number, leaf in enumerate(self._arrays + self._numbers)}
        listing, leaves, self._outputs = Listing(len(inputs)), map(values.__getitem__, uses), list[int]()
        for turn, (form, leaf) in enumerate(zip(forms, (*results, -1), strict=True)):
            number = values[leaf] = listing.add(form, leaves)
            if leaf < 0 or turn in outputs:
                is_new = number >= len(inputs) and number not in self._outputs
                self._outputs.append(number if is_new else listing.copied(number, form.dtype))

        self._inputs: Inputs = tuple([(dtype_name(dtype), is_scalar) for dtype, is_scalar in inputs])
        self._methods, self._regions = listing.methods, list[list[int]]()
        places = [(1 + number, 0) for number in range(len(inputs))]
        self.record = None
        if len(inputs) + len(outputs) > MOST_LEAVES and self._numbers:
            count = len(self._arrays)
            self.record = np.dtype([("", dtype) for dtype, _ in inputs[count:]], align=True)
            places[count:] = [(1 + count, field[1]) for field in (self.record.fields or {}).values()]
            inputs[count:] = [(self.record, True)]
        self._places = places + [(1 + len(inputs) + turn, 0) for turn in range(len(self._outputs))]
        self.leaves = inputs + [(forms[turn].dtype, False) for turn in outputs]
        self.dtype, self.steps, self.integers = forms[-1].dtype, len(listing.instructions), range(0)
        self.is_copy, self.is_costly = False, True
        self.names = dict.fromkeys([method.op.name for method in listing.methods])
        super().__init__(listing.instructions)

    def term(self, leaves: Sequence[Any], variables: Sequence[Any], last: Term) -> Term:
        """Return the term for the structure's distinct leaves. It lacks the outputs."""
        numbers: Sequence[Any] = tuple(map(leaves.__getitem__, self._numbers))
        if self.record is not None:
            numbers = [np.array(numbers, self.record)]
        own = (*map(leaves.__getitem__, self._arrays), *numbers)
        read = (*map(variables.__getitem__, self._arrays), *[None] * len(numbers))
        return Term(self, own, read, last.shape, last.layout)

    def _op_by_op(self) -> Strips:
        return Strips(self._inputs, self.instructions, self._outputs, None, self._places)

    def _fused(self) -> Strips:
        self._regions = self._regions or self._partition()
        return Strips(self._inputs, self.instructions, self._outputs, self._regions, self._places)

    def _partition(self) -> list[list[int]]:
        """Return the instructions of each region of the window's graph. A node is named by its position."""
        values = [
            None if is_scalar else variable(f"x{number}", TensorType(np.dtype(dtype), (STRIP,)))
            for number, (dtype, is_scalar) in enumerate(self._inputs)
        ]
        number_of = functools.cache(lambda dtype: variable(dtype, TensorType(np.dtype(dtype), ())))
        for position, (method, (_, operands, _)) in enumerate(
            zip(self._methods, self.instructions, strict=True)
        ):
            given = [values[number] or number_of(dtype) for number, dtype in operands]
            values += make_node(method.op, given, method.attrs, str(position)).outputs
        graph = partition(Graph(filter(None, map(values.__getitem__, self._outputs))), _InOrder())
        regions = [[node] if node.subgraph is None else node.subgraph.nodes for node in graph.nodes]
        return [sorted(int(node.name) for node in region) for region in regions]


_window = functools.lru_cache(_KEPT)(Window)


def statements_of(term: Term) -> list[tuple[Statement, Term | None]]:
    """Return the statements that a term depends on, in order, each with its term if it still has one."""
    found: dict[Statement, Term | None] = {}
    queue = term.statements
    for statement in queue:
        if statement not in found:
            own = found[statement] = statement._term
            queue += own.statements if own else ()
    return sorted(found.items(), key=lambda pair: pair[0].serial)


def terms_of(term: Term) -> list[Term]:
    """Return a term, and those of the unstored statements that it depends on."""
    return [term, *[own for _, own in statements_of(term) if own]]


def joined(
    statements: Sequence[tuple[Statement, Term]], outputs: Sequence[Statement], last: Term
) -> Term | None:
    """Return a term with its statements as one window, or None if that would be too large."""
    terms = [*map(operator.itemgetter(1), statements), last]
    if sum(term.form.steps for term in terms) > MOST_STEPS:
        return None
    leaves = [*itertools.chain.from_iterable([term.leaves for term in terms])]
    identities = [*map(id, leaves)]
    distinct = dict(zip(identities, leaves, strict=True))
    numbers = dict(zip(distinct, itertools.count()))
    structure = Structure(
        tuple([term.form for term in terms]),  # type: ignore[misc]
        tuple(map(numbers.__getitem__, identities)),
        tuple(map(type, distinct.values())),
        tuple([numbers[id(statement)] for statement, _ in statements]),
        tuple([turn for turn, (statement, _) in enumerate(statements) if statement in outputs]),
    )
    if len((window := _window(structure)).leaves) > MOST_LEAVES:
        return None
    variables = dict(
        zip(identities, itertools.chain.from_iterable([term.variables for term in terms]), strict=True)
    )
    return window.term([*distinct.values()], [*variables.values()], last)
