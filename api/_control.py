"""Branches and loops from Python functions of symbols."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from treadle.graph import TensorType, Value, about, constant, is_group, value_of
from treadle.graph.bodies import ENDLESS, Trace
from treadle.ops.control.branch import make_cond
from treadle.ops.control.loop import make_loop, trace_round
from treadle.ops.control.scan import make_scan

from ._sizes import OpenSize
from ._symbol import Symbol

Nest = Any  # a symbol, an array or a number; None; or tuples, lists and dicts of those


def _symbol(item: object) -> Symbol:
    if isinstance(item, OpenSize):
        item = item.astype(item.dtype)
    if isinstance(item, Symbol):
        return item
    if not isinstance(item, int | float | np.generic) and not hasattr(item, "__array__"):
        raise TypeError(f"expected a symbol, an array or a number, got {item!r}")
    return Symbol([constant(np.array(item, np.float32 if type(item) is float else None))])


def _mapped(function: Callable[[Any], object], nest: Nest) -> Nest:
    """Return a nest of the same form, with a function applied to each item. A group counts as a tuple."""
    if isinstance(nest, dict):
        return {key: _mapped(function, nest[key]) for key in sorted(nest)}
    if isinstance(nest, tuple | list) or (isinstance(nest, Symbol) and is_group(nest)):
        items = [_mapped(function, item) for item in nest]
        return type(nest)(*items) if hasattr(nest, "_asdict") else tuple(items)
    return None if nest is None else function(nest)


def _flat(nest: Nest) -> list[Symbol]:
    found: list[Symbol] = []
    _mapped(lambda item: found.append(_symbol(item)), nest)
    return found


def _like(nest: Nest, items: Iterator[object]) -> Nest:
    """Return a nest of the same form that holds the next items."""
    return _mapped(lambda _: next(items), nest)


def _check_form(what: str, expected: Nest, got: Nest) -> None:
    first, second = (_mapped(lambda _: "_", nest) for nest in (expected, got))
    if first != second:
        raise TypeError(f"expected {what} of the form {first!r}, got {second!r}".replace("'_'", "symbol"))


def _values(nest: Nest) -> list[Value]:
    return [value_of(symbol) for symbol in _flat(nest)]


def _formals(trace: Trace) -> Iterator[Symbol]:
    return (Symbol([value]) for value in trace.formals[2:])


def _types(symbols: Sequence[Symbol]) -> list[TensorType]:
    return [value_of(symbol).type for symbol in symbols]


def _call(function: Callable[..., Nest], carry: Nest) -> Nest:
    """Call a function with the carry, or with its items if it has a parameter for each."""
    if isinstance(carry, tuple) and inspect.isfunction(function):
        try:
            inspect.signature(function).bind(carry)
        except TypeError:
            return function(*carry)
    return function(carry)


def cond(
    predicate: Nest,
    if_true: Callable[..., Nest],
    if_false: Callable[..., Nest],
    *operands: Nest,
    name: str | None = None,
) -> Nest:
    """Return `if_true(*operands)` where the one element of `predicate` is true, else `if_false(*operands)`.

    Each function is called once, now, and may use other symbols too. A run computes only the branch that it
    takes. The two give the same dtypes, and may give different shapes.
    """
    given, sides, answers = _mapped(_symbol, operands), [], []
    if not callable(if_true) or not callable(if_false):
        raise TypeError("cond: expected a function for each branch, such as `lambda: -x`")
    for function in (if_true, if_false):
        sides.append(trace := Trace())
        answers.append(answer := function(*given))
        with about("cond"):
            _check_form("results of both branches", answers[0], answer)
            trace.outputs = _values(answer)
            if not trace.outputs:
                raise TypeError(f"expected a branch that returns symbols, got {answer!r}")
    return _like(answers[0], iter(make_cond(_symbol(predicate), sides[0], sides[1], name=name)))


def while_loop(
    condition: Callable[..., Nest], body: Callable[..., Nest], carry: Nest, *, name: str | None = None
) -> Nest:
    """Repeat `carry = body(carry)` while `condition(carry)` is true, and return the last carry.

    Each function is called once, now. The carry is a symbol or a tuple of them; it keeps its dtypes, and its
    shapes may change from round to round.
    """
    with about("while_loop"):
        if not (initial := _flat(carry)):
            raise TypeError(f"expected something to carry, got {carry!r}")
    test = trace_round(_types(initial))
    answer = _call(condition, _like(carry, _formals(test)))
    with about("while_loop: the condition"):
        test.outputs = [value_of(_symbol(answer))]
    (starts,) = test.applied([*test.formals[:2], *map(value_of, initial)])
    trace = trace_round(_types(initial))
    answer = _call(body, _like(carry, _formals(trace)))
    with about("while_loop"):
        _check_form("a new carry", carry, answer)
        results = _values(answer)
    trace.outputs = [*test.applied([*trace.formals[:2], *results]), *results]
    return _like(carry, iter(make_loop(_symbol(ENDLESS), Symbol([starts]), initial, [], trace, name=name)))


def scan(
    body: Callable[[Nest, Nest], tuple[Nest, Nest]],
    carry: Nest,
    xs: Nest = None,
    length: Nest = None,
    reverse: bool = False,
    *,
    name: str | None = None,
) -> tuple[Nest, Nest]:
    """Apply `carry, y = body(carry, x)` to each `x` along the first axis of `xs`. Return `(carry, ys)`.

    `body` is called once, now. Each of the carry, `xs` and `y` may be a symbol, a tuple of them or None.
    `length` limits the rounds, and is needed without `xs`. With `reverse` the last `x` comes first, and each
    `y` still lies where its `x` does.
    """
    with about("scan"):
        initial, scanned = _flat(carry), _flat(xs)
        if not scanned and length is None:
            raise TypeError("expected xs to scan, or a length")
        rounds, trace = (
            None if length is None else _symbol(length),
            trace_round(_types(initial), _types(scanned)),
        )
    formals = _formals(trace)
    answer = body(_like(carry, formals), _like(xs, formals))
    with about("scan"):
        if not isinstance(answer, tuple | list) or len(answer) != 2:
            raise TypeError(f"expected a body that returns (carry, y), got {answer!r}")
        _check_form("a new carry", carry, answer[0])
        trace.outputs = _values(answer)
    reads, writes = ([(0, reverse)] * count for count in (len(scanned), len(trace.outputs) - len(initial)))
    results = iter(make_scan(initial, scanned, trace, reads, writes, name=name, rounds=rounds))
    return _like(carry, results), _like(answer[1], results)
