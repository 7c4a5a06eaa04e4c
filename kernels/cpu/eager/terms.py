"""Recording elementwise ops, and storing their results, where nothing has to wait.

This is the usual case of `executor.array.fusion`. The caller has paused the garbage collector, so no Python
runs between a look and what follows from it, except where a function returns AGAIN.
"""

from ...arguments import eager as at
from ...arguments.eager import DONE, WANTS_HELP, Method, Runtime
from ...arguments.replay import LINE
from ...dsl.threads import this_thread
from ...dsl.trace import helper, invoke, subroutine, words
from . import objects as py
from .operands import (
    AGAIN,
    DECLINED,
    READY,
    TERM,
    ask_python,
    broadcast,
    field,
    give_variable,
    has_plain_layout,
    is_fortran,
    is_idle,
    loop_of,
    new_array,
    new_memory,
    shape_room,
)

_OTHER_THREADS = 20_000  # nanoseconds for which they may keep the GIL: they are there to work side by side


@helper
def may_keep_gil(args: Runtime, cost: int) -> bool:
    """Return whether this thread may do so many nanoseconds of work without letting others run."""
    return cost <= _OTHER_THREADS or (cost <= args.brief_loop and this_thread() == args.main_thread)


@subroutine
def evaluate(args: Runtime, term: int, goal: int) -> int:
    """Fill a NumPy array with a term, if that is brief and its variables are idle. Return READY if so."""
    form, variables = py.items(term)[TERM.form], py.items(term)[TERM.variables]
    for i in range(py.length(variables)):
        if py.items(variables)[i] != py.none() and not is_idle(args, py.items(variables)[i]):
            return DECLINED
    loop = loop_of(args, form)
    cost = py.size_of(goal) * loop.picoseconds // 1000
    if not may_keep_gil(args, cost) or py.dtype_of(goal) != loop.dtype:
        return DECLINED
    status = invoke(args.evaluate, py.data(py.slot(form, args.loop)), py.items(term)[TERM.leaves], goal)
    if status == WANTS_HELP:
        return ask_python(args.invite, py.new_int(cost))
    return READY if status == DONE else DECLINED


@subroutine
def computed(args: Runtime, term: int) -> int:
    """Return a term's values as a new NumPy array."""
    shape, sizes = py.items(term)[TERM.shape], shape_room()
    loop, count = loop_of(args, py.items(term)[TERM.form]), 1
    for axis in range(py.length(shape)):
        sizes[axis] = py.as_word(py.items(shape)[axis])
        count *= sizes[axis]
    if not has_plain_layout(args, term) or count > 1000 * args.brief_loop // loop.picoseconds:
        return DECLINED
    memory = new_memory(args, py.length(shape), sizes, loop.dtype, is_fortran(args, term))
    if memory <= DECLINED:
        return memory
    outcome = evaluate(args, term, memory)
    if outcome == READY:
        return memory
    py.decref(memory)
    return outcome


@subroutine
def store(args: Runtime, array: int) -> int:
    """Give memory to an NDArray that has a term."""
    loop = loop_of(args, py.items(py.slot(array, args.term))[TERM.form])
    if py.slot(array, args.is_used) == py.true() and loop.steps > at.CHEAP_STEPS:
        loop.is_costly = 1  # it is computed a second time, so the next one with a name is stored at once
    memory = computed(args, py.slot(array, args.term))
    if memory <= AGAIN:
        return memory
    py.assign(array, args.memory, memory)
    py.assign(array, args.term, py.owned(py.none()))
    return AGAIN


@helper
def _is_scattered(args: Runtime, term: int, size: int) -> bool:
    """Return whether a term reads a cache line for each of its elements, which is not to be done twice."""
    leaves, found = py.items(term)[TERM.leaves], False
    for i in range(py.length(leaves)):
        leaf = py.items(leaves)[i]
        if py.type_of(leaf) == args.ndarray_type and py.rank(leaf) and py.size_of(leaf) == size:
            last = py.rank(leaf) - 1
            found |= py.sizes(leaf)[last] > 1 and abs(py.strides(leaf)[last]) >= LINE
    return found


@subroutine
def _set_apart(args: Runtime, array: int, size: int) -> int:
    """Keep an NDArray's term out of a formula of a size: as a statement of a window, or else by a store."""
    own = shape_room()
    own[0] = 0
    if size >= args.windowed and broadcast(args, own, py.slot(array, args.term)) == size:
        return ask_python(args.hold, py.owned(array))
    return store(args, array)


@helper
def prepare(
    args: Runtime, operands: list[int], contents: list[int], count: int, size: int, unnamed: int, goal: int
) -> int:
    """Set apart the terms that are not to be taken in, and give arrays variables. Return READY if done.

    An operand with more than `unnamed` references is likely to be used again, unless it is the `goal`.
    """
    steps, leaves, longest, most, own = 1, count, 0, 0, shape_room()
    for i in range(count):
        if py.type_of(contents[i]) == args.ndarray_type:
            variable = field(operands[i], args.variable)
            if not variable:
                return give_variable(args, operands[i])
        elif py.type_of(contents[i]) == args.term_type and (not i or contents[i] != contents[0]):
            loop = loop_of(args, py.items(contents[i])[TERM.form])
            steps, leaves, own[0] = steps + loop.steps - loop.is_copy, leaves + loop.leaf_count, 0
            if loop.steps > most:
                longest, most = operands[i], loop.steps
            is_used = py.slot(operands[i], args.is_used) == py.true()
            is_named = py.references(operands[i]) > unnamed + (count > 1 and operands[0] == operands[1])
            is_named &= i != goal
            if (
                broadcast(args, own, contents[i]) != size
                or (is_used and loop.steps > at.CHEAP_STEPS)
                or (is_named and loop.steps > (at.CHEAP_STEPS if size >= args.windowed else at.SHORT_STEPS))
                or ((is_used or is_named) and (loop.is_costly or _is_scattered(args, contents[i], size)))
            ):
                py.assign(operands[i], args.is_used, py.owned(py.true()))  # for Python, if this is not brief
                return _set_apart(args, operands[i], size)
    return _set_apart(args, longest, size) if steps > at.MOST_STEPS or leaves > at.MOST_LEAVES else READY


@helper
def _form_of(args: Runtime, method: Method, contents: list[int], count: int) -> int:
    """Return a borrowed reference to the form of a result, or 0 if Python has not made it yet."""
    key = py.new_tuple(count)
    if not key:
        return 0
    for i in range(count):
        content, part = contents[i], py.type_of(contents[i])
        if part == args.term_type or part == args.ndarray_type:
            if i and content == contents[0]:
                part = py.none()
            elif part == args.term_type:
                part = py.items(content)[TERM.form]
                part = loop_of(args, part).dtype if loop_of(args, part).is_copy else part
            else:
                part = py.dtype_of(content) if py.rank(content) else py.scalar_type(py.dtype_of(content))
        py.items(key)[i] = py.owned(part)
    form = py.look_up(method.forms, key)
    py.decref(key)
    return 0 if form == py.none() else form


@subroutine
def combined(
    args: Runtime,
    method: Method,
    operands: list[int],
    contents: list[int],
    count: int,
    shape: list[int],
    layout: int,
) -> int:
    """Return the term of an op. Operands that are terms become part of it."""
    form = _form_of(args, method, contents, count)
    if not form:
        py.clear_error()
        return DECLINED
    loop, term = loop_of(args, form), py.allocate(args.term_type, len(TERM))
    if not term:
        return 0
    parts = py.items(term)
    parts[TERM.form], parts[TERM.layout], parts[TERM.shape] = (
        py.owned(form),
        py.owned(layout),
        py.new_tuple(shape[0]),
    )
    parts[TERM.leaves], parts[TERM.variables] = py.new_tuple(loop.leaf_count), py.new_tuple(loop.leaf_count)
    is_whole, place = parts[TERM.shape] != 0 and parts[TERM.leaves] != 0 and parts[TERM.variables] != 0, 0
    for axis in range(shape[0] if is_whole else 0):
        py.items(parts[TERM.shape])[axis] = py.new_int(shape[shape[0] - axis])
        is_whole &= py.items(parts[TERM.shape])[axis] != 0
    for i in range(count if is_whole else 0):
        content, kind = contents[i], py.type_of(contents[i])
        leaves, variables = py.items(parts[TERM.leaves]), py.items(parts[TERM.variables])
        if i and content == contents[0] and (kind == args.term_type or kind == args.ndarray_type):
            continue
        if kind == args.term_type:
            for j in range(py.length(py.items(content)[TERM.leaves])):
                leaves[place] = py.owned(py.items(py.items(content)[TERM.leaves])[j])
                variables[place] = py.owned(py.items(py.items(content)[TERM.variables])[j])
                place += 1
            continue
        if kind == py.int_type():
            value = py.as_word(content)
            leaves[place] = py.new_float(1.0 * value) if loop.lowest <= value <= loop.highest else 0
            is_whole &= leaves[place] != 0
        else:
            leaves[place] = py.owned(content)
        variables[place] = py.owned(
            py.slot(operands[i], args.variable) if kind == args.ndarray_type else py.none()
        )
        place += 1
    if is_whole:
        return term
    py.decref(term)
    py.clear_error()
    return DECLINED


@helper
def is_shared(args: Runtime, term: int) -> bool:
    """Return whether a term reads memory that can change unseen, so that it cannot be put off."""
    variables, found = py.items(term)[TERM.variables], False
    for i in range(py.length(variables)):
        variable = py.items(variables)[i]
        found |= variable != py.none() and py.slot(variable, args.shared) != py.false()
    return found


@helper
def _keeps_orphans(args: Runtime, term: int, size: int) -> bool:
    variables, count = py.items(py.items(term)[TERM.variables]), 0
    for i in range(py.length(py.items(term)[TERM.variables])):
        owner = 0 if variables[i] == py.none() else field(variables[i], args.owner)
        is_orphan = owner != 0 and py.referent(owner) == py.none()
        is_orphan = is_orphan and py.as_word(py.slot(variables[i], args.nbytes)) >= at.LARGE
        for j in range(i if is_orphan else 0):
            is_orphan &= variables[j] != variables[i]
        count += is_orphan
    return count + (size >= at.HUGE) > at.MOST_ORPHANS


@subroutine
def drop_dead(args: Runtime) -> int:
    """Take the arrays that have gone, or have been stored, off the recent list. Return how many are left."""
    listed, count = py.list_items(args.recent), 0
    for i in range(py.length(args.recent)):
        array = py.referent(listed[i])
        if array != py.none() and field(array, args.term):
            listed[count], listed[i] = listed[i], listed[count]
            count += 1
    if count < py.length(args.recent) and py.replace_slice(args.recent, count, py.length(args.recent), 0):
        py.clear_error()
    return py.length(args.recent)


@helper
def put_off(args: Runtime, term: int, size: int) -> int:
    """Return an NDArray that takes over a term, and list it."""
    if words(args.bytes_made)[0] > 0:
        py.decref(term)
        return ask_python(args.let_go, py.owned(py.none()))
    is_crowded = py.length(args.recent) >= at.MOST_RECENT and 2 * drop_dead(args) > at.MOST_RECENT
    if is_crowded or (size >= at.LARGE and _keeps_orphans(args, term, size)):
        py.decref(term)
        return DECLINED
    array = new_array(args, args.term, term, 0)
    reference = py.new_weak_reference(array, 0) if array else 0
    is_listed = reference != 0 and not py.append(args.recent, reference)
    py.decref(reference)
    if not is_listed:
        py.decref(array)
    return array if is_listed else 0


@helper
def replace(args: Runtime, array: int, term: int, size: int) -> int:
    """Give an NDArray another term, which this takes over, as a write to it. Return READY if so."""
    old = loop_of(args, py.items(py.slot(array, args.term))[TERM.form])
    is_alike = loop_of(args, py.items(term)[TERM.form]).dtype == old.dtype
    if not is_alike or is_shared(args, term) or (size >= at.LARGE and _keeps_orphans(args, term, size)):
        py.decref(term)
        return store(args, array)
    before, is_listed = py.slot(array, args.updates), not py.length(args.by_variable)
    updates = py.new_int(1 + (py.as_word(before) if before else 0))
    if updates and not is_listed:  # it may be filed, but not under what it reads from now on
        reference = py.new_weak_reference(array, 0)
        is_listed = reference != 0 and not py.append(args.recent, reference)
        py.decref(reference)
    if not (updates and is_listed):
        py.decref(updates)
        py.decref(term)
        return 0
    py.assign(array, args.updates, updates)
    py.assign(array, args.is_used, py.owned(py.false()))
    py.assign(array, args.term, term)
    return READY
