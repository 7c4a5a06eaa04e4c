"""The ways from Python into NDArray's compiled methods. Each returns NotImplemented to leave the work to it.

A program that has few ops is done before the machine code could be loaded. So until they have been called
often enough, these only count.
"""

import itertools
from collections.abc import Callable
from typing import Any

# Calls after which the code is loaded if the cache has it, and otherwise compiled
_LOAD, _COMPILE = 500, 5_000
_calls = itertools.count(1)
install: list[Callable[[bool], None]] = []  # takes whether it may compile


def _count(*args: object) -> Any:
    if (count := next(_calls)) in (_LOAD, _COMPILE) and install:
        install[0](count == _COMPILE)
    return NotImplemented


def _decline(*args: object) -> Any:
    return NotImplemented


UNKNOWN = 2**30  # references to a temporary, where there is no telling

# apply(method's address, operands, references to a temporary among them) is an elementwise op or a product
apply: Callable[[int, tuple[Any, ...], int], Any] = _count
# call(function, args, keywords) quietly calls a function of NumPy's that only reads, and gives something new
call: Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any] = _count
# replay(table, arrays) runs an op's program, and returns None if the table lacks their layouts
replay: Callable[[dict[Any, Any], tuple[Any, ...]], Any] = _count
# reduce(array, op, axis, keepdims, by_axis) is as `replay`, for a reduction over one axis or all
by_axis: dict[str, tuple[dict[int | None, Any], ...]] = {}  # the tables, by op, `keepdims` and axis
reduce: Callable[[object, str, object, object, dict[str, Any]], Any] = _decline
# release(array, references) gives up the memory of an array that has only those, if nothing else has it
release: Callable[[object, int], Any] = _decline
# roll(array, shifts) is as `elementwise.rolling` has it
roll: Callable[[object, object], Any] = _count
store: Callable[[object], Any] = _count
count: Callable[[], Any] = _count  # for the methods that machine code replaces outright
