"""Writing into an NDArray whose variable is idle, after whatever has been put off and reads it."""

from ...arguments import eager as at
from ...arguments.eager import Runtime
from ...dsl.trace import helper, subroutine
from . import objects as py
from .operands import (
    AGAIN,
    DECLINED,
    READY,
    TERM,
    broadcast,
    count_write,
    few_room,
    has_plain_layout,
    method_at,
    new_array,
    shape_room,
)
from .terms import combined, computed, drop_dead, evaluate, store

_APART, _SAME, _ELSEWHERE = range(3)  # how a term reads a goal: not at all, element for element, or otherwise


@helper
def _span(array: int, period: int) -> tuple[int, int]:
    """Return an array's lowest address and its reach by the strides that are no multiple of `period`."""
    low, reach = py.data(array), py.item_size(py.dtype_of(array))
    for axis in range(py.rank(array)):
        length = (py.sizes(array)[axis] - 1) * py.strides(array)[axis]
        low += min(length, 0)
        reach += 0 if period and py.strides(array)[axis] % period == 0 else abs(length)
    return low, reach


@subroutine
def _are_apart(a: int, b: int) -> bool:
    """Return whether two arrays lie one after the other, or side by side in every row of some stride."""
    (low, reach), (start, length) = _span(a, 0), _span(b, 0)
    if low + reach <= start or start + length <= low:
        return True
    for axis in range(py.rank(b)):
        period = abs(py.strides(b)[axis])
        if period and _span(a, period)[1] <= (start - low) % period <= period - _span(b, period)[1]:
            return True
    return False


@subroutine
def _leaf_overlap(args: Runtime, leaf: int, goal: int) -> int:
    if py.type_of(leaf) == args.rolled_type:
        return _APART if _are_apart(py.items(leaf)[0], goal) else _ELSEWHERE
    return _SAME if py.is_same(leaf, goal) else _APART if _are_apart(leaf, goal) else _ELSEWHERE


@subroutine
def _overlap(args: Runtime, term: int, variable: int, goal: int) -> int:
    leaves, variables, worst = py.items(term)[TERM.leaves], py.items(term)[TERM.variables], _APART
    for i in range(py.length(leaves)):
        if py.items(variables)[i] == variable and worst != _ELSEWHERE:
            worst = max(worst, _leaf_overlap(args, py.items(leaves)[i], goal))
    return worst


@subroutine
def store_readers(args: Runtime, variable: int, goal: int, spared: int, is_small: bool) -> int:
    """Return READY if no deferred result but `spared` reads a NumPy array. Otherwise store one.

    A small write is not worth a long search, so it leaves Python to file the results.
    """
    if py.length(args.by_variable) and py.look_up(args.by_variable, variable):
        return DECLINED
    if py.length(args.recent) and drop_dead(args) > at.SURVIVORS and is_small:
        return DECLINED
    for i in range(py.length(args.recent)):
        array = py.referent(py.list_items(args.recent)[i])
        if array != spared and _overlap(args, py.slot(array, args.term), variable, goal):
            return store(args, array) if py.type_of(array) == args.array_type else DECLINED
    return READY


@subroutine
def write(args: Runtime, term: int, variable: int, goal: int, spared: int) -> int:
    """Fill a NumPy array with a term that reads no other part of it. Return READY if so."""
    outcome = store_readers(args, variable, goal, spared, py.size_of(goal) < args.deferred)
    if outcome == READY:
        outcome = (
            DECLINED if _overlap(args, term, variable, goal) == _ELSEWHERE else evaluate(args, term, goal)
        )
    if outcome == READY:
        count_write(args, variable)
    return outcome


@subroutine
def term_of_memory(args: Runtime, memory: int, variable: int, layout: int) -> int:
    """Return the term that copies a NumPy array."""
    operands, contents, shape = few_room(), few_room(), shape_room()
    operands[0], contents[0], shape[0] = new_array(args, args.memory, py.owned(memory), variable), memory, 0
    if not operands[0]:
        return 0
    broadcast(args, shape, memory)
    term = combined(args, method_at(args.copy), operands, contents, 1, shape, layout)
    py.decref(operands[0])
    return term


@subroutine
def _detach(args: Runtime, value: int, variable: int, goal: int) -> int:
    """Have an NDArray's term stop reading a part of `goal`: by a copy if that is small, or by a store."""
    term, number = py.slot(value, args.term), 0
    leaves, variables = py.items(term)[TERM.leaves], py.items(term)[TERM.variables]
    for i in range(py.length(leaves)):
        if (
            py.items(variables)[i] == variable
            and _leaf_overlap(args, py.items(leaves)[i], goal) == _ELSEWHERE
        ):
            number = i
    leaf = py.items(leaves)[number]
    if py.type_of(leaf) == args.rolled_type or 4 * py.size_of(leaf) > py.size_of(goal):
        return store(args, value)
    copying = term_of_memory(args, leaf, variable, py.none())
    copy = computed(args, copying) if copying > READY else copying
    py.decref(copying if copying > READY else 0)
    if copy <= READY:
        return copy
    changed = py.allocate(args.term_type, len(TERM))
    for i in range(len(TERM) if changed else 0):
        part = py.items(term)[i]
        if i == TERM.leaves or i == TERM.variables:
            py.items(changed)[i] = py.replaced(part, number, copy if i == TERM.leaves else py.none())
        else:
            py.items(changed)[i] = py.owned(part)
    py.decref(copy)
    if py.has_error():
        py.decref(changed)
        return 0
    py.assign(value, args.term, changed)
    return AGAIN


@helper
def assign(args: Runtime, value: int, content: int, variable: int, goal: int) -> int:
    """As `write`, for an NDArray with its memory or its term.

    If a term reads what is overwritten and seems to have no name, its array stands for the goal afterwards.
    """
    is_term, shape = py.type_of(content) == args.term_type, shape_room()
    overlap, shape[0] = _overlap(args, content, variable, goal) if is_term else _APART, 0
    if is_term and not has_plain_layout(args, content):
        return DECLINED
    if overlap == _ELSEWHERE:
        return _detach(args, value, variable, goal)
    if overlap:
        is_alike = broadcast(args, shape, content) == py.size_of(goal) and shape[0] == py.rank(goal)
        if py.references(value) > 1 or not is_alike:
            return store(args, value)
    copy = 0
    if overlap or not is_term:
        if is_term:
            copy = term_of_memory(args, goal, variable, py.items(content)[TERM.layout])
        else:
            copy = term_of_memory(args, content, py.slot(value, args.variable), py.none())
        if copy <= DECLINED:
            return copy
    outcome = write(args, content if is_term else copy, variable, goal, value)
    if outcome == READY and overlap:
        py.assign(value, args.term, copy)
    else:
        py.decref(copy)
    return outcome
