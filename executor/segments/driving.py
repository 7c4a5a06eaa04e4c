"""Branches and loops that Python drives, since their shapes depend on what happens as they run."""

import contextlib
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Protocol

import numpy as np

from treadle.engine.lowlevel import interrupt_check
from treadle.graph import (
    Expression,
    Graph,
    Node,
    TensorType,
    Value,
    blame,
    bodies_of,
    constant,
    infer,
    inline,
    state_names,
    value_of,
    variable,
)
from treadle.ops.control.common import MISFITS
from treadle.ops.control.loop import COUNTER, PADDED_LOOP, make_loop, row_type, scanned_length, trace_round
from treadle.ops.indexing import take

from ..cutting import unique_name
from ..plan import Plan
from .run import Arrays, Run

_FIRST_ROOM = 64  # rounds whose pieces a replay has room for. Each later one has four times as many
_FIRST_BYTES = 2**24  # for all those rounds together, taking the pieces to be as large as the carried values
_TRUE = np.array(True)


class Runnable(Protocol):
    """What this needs of a `Part`."""

    graph: Graph

    def run(self, run: Run, fed: Arrays) -> list[np.ndarray]: ...

    def run_if_whole(self, run: Run, fed: Arrays) -> list[np.ndarray] | None: ...


MakePart = Callable[[Graph, Collection[str]], Runnable]


class _Driven:
    """A node with bodies. They read its constant operands as constants, and bound arrays by name."""

    def __init__(self, node: Node, changing: int, bound: Collection[str], make_part: MakePart) -> None:
        self._node, self._make_part, self._bound = node, make_part, bound
        self._kind = type(next(iter(bodies_of(node).values())))
        self._ports = [self._port(i, value, i < changing) for i, value in enumerate(node.inputs)]

    def _port(self, index: int, value: Value, is_changing: bool) -> Value:
        if value.data is not None and not is_changing:
            return value
        is_bound = value.is_variable and value.name in self._bound and not is_changing
        return variable(
            value.name if is_bound else unique_name(f"{index}:{value.name}", self._bound), TensorType()
        )

    def _part(self, body: Graph, ports: Sequence[Value]) -> Runnable:
        pairs = zip(body.inputs, ports, strict=True)
        states = [port.name for own, port in pairs if own.name in state_names(body)]
        return self._make_part(self._kind(inline(body, ports), None, states), ())

    def _fed(self, run: Run, arrays: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        """Return what a body is given, by name. It finds the bound arrays for itself."""
        pairs = zip(self._ports, arrays, strict=True)
        named = {port.name: array for port, array in pairs if port.data is None}
        return {name: array for name, array in named.items() if name not in self._bound or name in run.given}

    def run(self, run: Run, operands: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        """Return the node's results."""
        try:
            return self._results(run, operands)
        except _Misuse as error:
            node, types = self._node, [TensorType(x.dtype, x.shape) for x in operands]
            raise blame(error.args[0], node.op, node.name, types, node.origin) from None

    def _results(self, run: Run, operands: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        raise NotImplementedError


class _Misuse(Exception):
    """Holds an error that is the driven node's own, and not that of a node inside it."""


def _one(what: str, array: np.ndarray) -> int:
    if array.size != 1:
        raise _Misuse(ValueError(f"expected one element for {what}, got shape {array.shape}"))
    return array.item()


class DrivenBranch(_Driven):
    """Only a branch that some run takes is ever planned."""

    def __init__(self, node: Node, bound: Collection[str], make_part: MakePart) -> None:
        super().__init__(node, 0, bound, make_part)
        self._sides = [self._part(node.attrs[key], self._ports) for key in ("if_false", "if_true")]

    def _results(self, run: Run, operands: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        return self._sides[bool(_one("the predicate", operands[0]))].run(run, self._fed(run, operands))


class DrivenLoop(_Driven):
    """It runs round by round while shapes change, and hands as many rounds as it can to one replay."""

    def __init__(self, node: Node, bound: Collection[str], make_part: MakePart) -> None:
        carried, scanned = node.attrs["carried"], node.attrs["scanned"]
        self._carried, self._scanned = slice(2, 2 + carried), slice(2 + carried, 2 + carried + scanned)
        self._joined = len(node.outputs) - carried
        super().__init__(node, self._scanned.stop, bound, make_part)
        self._ports[1] = constant(_TRUE)
        self._round = self._part(node.attrs["body"], self._ports)
        self._room, self._end = (variable(unique_name(name, bound), COUNTER) for name in ("room", "end"))

    @functools.cached_property
    def _rounds(self) -> Runnable:
        """The loop for `room` rounds from the one in the counter's port, but only up to round `end`.

        It gives the next round's number, whether to go on, the carried values, and padded pieces.
        """
        kind, carried = self._kind, self._ports[self._carried]
        assert issubclass(kind, Expression)
        trace = trace_round([TensorType()] * (2 + len(carried)))
        number, _, *state = trace.formals[2:]
        rows = [value_of(take(kind([port]), kind([number]), 0)) for port in self._ports[self._scanned]]
        given = [number, self._ports[1], *state, *rows, *self._ports[self._scanned.stop :]]
        flag, *results = inline(self._node.attrs["body"], given)
        going, following = kind([flag]).reshape(()).astype(bool), kind([number]) + 1
        ends = going & (following < kind([self._end])), following, going
        trace.outputs = [*map(value_of, ends), *results]
        room, starts, *first = (
            kind([v]) for v in (self._room, self._ports[1], *self._ports[: self._carried.stop])
        )
        loop = make_loop(room, starts, first, [], trace, name=self._node.name, op=PADDED_LOOP)
        return self._make_part(kind(map(value_of, loop)), [self._room.name] if self._joined else [])

    def _results(self, run: Run, operands: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        state, scanned, captured = (
            operands[self._carried],
            operands[self._scanned],
            operands[self._scanned.stop :],
        )
        end, going = _one("the number of rounds", operands[0]), _one("the condition", operands[1])
        try:
            rows = [row_type(TensorType(x.dtype, x.shape)) for x in scanned]
            end = min(end, scanned_length([x.shape for x in scanned]) or 0) if scanned else end
        except ValueError as error:
            raise _Misuse(error) from None
        pieces: list[list[np.ndarray]] = [[] for _ in range(self._joined)]
        done, is_steady = 0, True
        room = max(2, min(_FIRST_ROOM, _FIRST_BYTES // (1 + sum(x.nbytes for x in state))))
        check = interrupt_check()
        while going and done < end:
            check()
            results = None
            if is_steady and run.kind is Plan:
                room = max(2, min(room, end - done)) if self._joined else end - done
                fed = self._fed(run, [np.array(done), _TRUE, *state, *scanned, *captured])
                results = self._rounds.run_if_whole(
                    run, fed | {self._room.name: np.array(room), self._end.name: np.array(end)}
                )
            if results is not None:
                reached, flag, *results = results
                count = reached.item() - done
                results[len(state) :] = [x[: len(x) // room * count] for x in results[len(state) :]]
                room *= 4
            else:
                given = [np.array(done), _TRUE, *state, *[run.row(x, done) for x in scanned], *captured]
                count, (flag, *results) = 1, self._round.run(run, self._fed(run, given))
            is_steady = _is_steady(state, results)
            done, going, state = done + count, _one("the condition", flag), results[: len(state)]
            for series, piece in zip(pieces, results[len(state) :], strict=True):
                _append(series, piece)
        if done or not pieces:
            return [*state, *map(run.joined, pieces)]
        types = [COUNTER, COUNTER, *[TensorType(x.dtype, x.shape) for x in state], *rows]
        return [*state, *self._no_pieces([*types, *[TensorType(x.dtype, x.shape) for x in captured]])]

    def _no_pieces(self, types: Sequence[TensorType]) -> list[np.ndarray]:
        """Return the joined results after no rounds. A size that only a round could tell is 0."""
        graph, named = self._round.graph, dict(zip([port.name for port in self._ports], types, strict=True))
        typed = infer(graph, {name: TensorType(type.dtype) for name, type in named.items()})
        with contextlib.suppress(*MISFITS):
            typed = infer(graph, named)
        pieces = typed.outputs[-self._joined :]
        return [np.empty([0, *[n or 0 for n in (piece.shape or ())[1:]]], piece.dtype) for piece in pieces]


def _is_steady(state: Sequence[np.ndarray], results: Sequence[np.ndarray]) -> bool:
    """Return whether a round has kept the shapes of the carried values."""
    for old, new in zip(state, results, strict=False):
        if old.dtype != new.dtype:
            raise _Misuse(TypeError(f"expected a carried value to stay {old.dtype}, got {new.dtype}"))
    return all(old.shape == new.shape for old, new in zip(state, results, strict=False))


def _append(series: list[np.ndarray], piece: np.ndarray) -> None:
    if not piece.ndim or (series and piece.shape[1:] != series[0].shape[1:]):
        shapes = " and ".join(str(x.shape[1:]) for x in (*series[:1], piece))
        raise _Misuse(ValueError(f"expected results of one shape from every round, got {shapes}"))
    series.append(piece)
