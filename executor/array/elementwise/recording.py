"""Elementwise ops on NDArrays, each in the cheapest way that nobody can tell from a task of its own.

Large results are put off. NumPy computes small ones, at once if nothing is pending on their operands.
`kernels.cpu.eager` has the usual cases of all this again, as machine code.
"""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from treadle.engine.lowlevel import BUSY, BYTES_MADE, LOCK, MemoryVar, are_idle, at_once, behind_gate, in_task
from treadle.graph import Shape, as_scalar
from treadle.kernels.arguments import eager as at

from .. import compiled
from ..eager import REFUSED, quietly
from ..fusion.deferral import Taken, alone, store
from ..fusion.forms import form_of
from ..fusion.holding import hold, let_go
from ..fusion.layouts import Order, Selection, allocate, broadcast, order_of, steps_of
from ..fusion.methods import Method, Typing
from ..fusion.readers import put_off
from ..fusion.terms import Term, orphans
from ..memory.access import Access, StaleError, push
from ..storage import Storage

DEFERRED = 2**10  # elements from which recording an op costs less than running it
WINDOWED = 2**18  # and from which storing a result costs more than planning it with others
_is_shared = operator.attrgetter("shared")


class Survey(NamedTuple):
    """What an op comes to. `contents` has what stands for each operand: an array, a number or a term."""

    typing: Typing
    shape: Shape
    layout: Order | Selection | None
    contents: list[Any]


class Recorded(NamedTuple):
    """A term, and the arrays whose own terms have become part of it."""

    term: Term
    taken: Taken

    def check(self) -> None:
        """Raise StaleError if one of those has been stored since, after which what it read may change."""
        if any(array._term is not term for array, term in self.taken):
            raise StaleError

    def alone(self) -> "Recorded":
        """Return this with its statements as part of it, or raise StaleError once one has been stored."""
        term, statements = alone(self.term, [array for array, _ in self.taken])
        return Recorded(term, self.taken + statements)


def survey(method: Method, operands: Sequence[Any]) -> Survey | None:
    """Return what an op comes to, or None if it needs the general path, if only for an error's words."""
    kinds: list[object] = []
    contents, steps = [x._described if isinstance(x, Storage) else x for x in operands], []
    shape: Shape = ()
    try:
        for x, operand in zip(contents, operands, strict=True):
            if (kind := type(x)) is float or kind is int or kind is complex:
                kinds.append(kind)
            elif x is not operand or isinstance(x, np.generic):
                kinds.append(x.dtype)
                shape = broadcast(shape, own := x.shape)
                if len(own) > 1:
                    steps.append(steps_of(own, x.layout if kind is Term else x.strides, kind is Term))
            else:
                return None
        typing = method.typing(*kinds)
    except REFUSED:
        return None
    if typing is None:
        return None
    if len(shape) > 1:
        return Survey(typing, shape, None if method.is_copy else order_of(steps), contents)
    # An op on what one mask picks, and on numbers, can wait with the picking.
    layouts = [x.layout if type(x) is Term else None for x in contents if getattr(x, "shape", ())]
    first, *others = layouts or [None]
    is_selection = isinstance(first, Selection) and all(first == each for each in others)
    return Survey(typing, shape, first if is_selection and math.prod(shape) >= DEFERRED else None, contents)


def record(
    method: Method, operands: Sequence[Any], shape: Shape, layout: Order | Selection | None
) -> Recorded | None:
    """Return an op as a term, or None if a number needs more care."""
    keys: list[object] = []
    leaves: list[Any] = []
    variables: list[MemoryVar | None] = []
    taken: Taken = []
    steps, first = 1, None
    if not isinstance(layout, Selection):
        _set_apart([x for x in operands if isinstance(x, Storage)], math.prod(shape), len(operands))
    for x in operands:
        content = x._described if isinstance(x, Storage) else x
        if content is first:
            keys.append(None)
            continue
        if type(content) is Term:
            is_alike = isinstance(content.layout, Selection) == isinstance(layout, Selection)
            if not (
                is_alike
                and is_worth_fusing(x)
                and _fits_into(content, shape, steps, len(leaves) + len(operands))
            ):
                content = x._data
        if isinstance(layout, Selection) and type(content) is np.ndarray and content.ndim:
            raise StaleError
        if not keys and type(content) in (Term, np.ndarray):
            first = content
        if type(content) is Term:
            keys.append(content.dtype if content.form.is_copy else content.form)
            leaves += content.leaves
            variables += content.variables
            taken.append((x, content))
            steps, x._is_used = steps + content.form.steps, True
        else:
            is_array = type(content) is np.ndarray
            keys.append(
                (content.dtype if content.ndim else content.dtype.type) if is_array else type(content)
            )
            leaves.append(content)
            variables.append(x._block if is_array else None)
    form = form_of(method, tuple(keys))
    if form is None or any(type(x) is int and x not in form.integers for x in operands):
        return None
    leaves = [float(x) if type(x) is int else x for x in leaves]
    return Recorded(Term(form, tuple(leaves), tuple(variables), shape, layout), taken)


def _set_apart(arrays: Sequence[Storage], size: int, operands: int) -> None:
    """Keep out of a formula the terms that it should not take in, and the longest while it has no room."""
    while terms := [(x, term) for x in arrays if (term := x._term) is not None]:
        array, term = max(terms, key=lambda pair: (not is_worth_fusing(pair[0]), pair[1].form.steps))
        forms = [own.form for i, (x, own) in enumerate(terms) if not i or x is not terms[0][0]]
        steps, leaves = (
            1 + sum(form.steps for form in forms),
            operands + sum(len(form.leaves) for form in forms),
        )
        if steps <= at.MOST_STEPS and leaves <= at.MOST_LEAVES and is_worth_fusing(array):
            return
        (hold if math.prod(term.shape) == size >= WINDOWED else store)(array)


def _fits_into(term: Term, shape: Shape, steps: int, leaves: int) -> bool:
    """Return whether a formula has room for a term. One that it would broadcast is better stored."""
    has_room = steps + term.form.steps <= at.MOST_STEPS and leaves + len(term.leaves) <= at.MOST_LEAVES
    return has_room and math.prod(term.shape) == math.prod(shape)


def is_worth_fusing(array: Storage) -> bool:
    """Return whether an array's term is cheap, or has had no other use."""
    term = array._term
    return term is not None and not (
        array._is_used and (term.form.is_costly or term.form.steps > at.CHEAP_STEPS or term.is_scattered)
    )


def applied(kind: type[Storage], method: Method, operands: Sequence[Any]) -> Any:
    """Return the result of an elementwise op, or None to leave it to the general path."""
    if (result := compiled.apply(method.address, tuple(operands), compiled.UNKNOWN)) is not NotImplemented:
        return result
    while True:
        found = survey(method, operands)
        if found is None or not (size := math.prod(found.shape)) or not (found.shape or method.ufunc):
            return None
        if size < DEFERRED and method.is_for_numpy(found.typing):
            return _from_numpy(kind, method, operands, found)
        try:
            recorded = record(method, operands, found.shape, found.layout)
            return recorded and result_of(kind, recorded)
        except StaleError:
            continue


def result_of(kind: type[Storage], recorded: Recorded) -> Storage:
    """Return the array for a term, which is put off if it may be."""
    term = recorded.term
    if not _may_wait(term):
        return _pushed(kind, recorded.alone())
    array = _deferred(kind, recorded)
    if not _is_worth_putting_off(term):
        store(array)
    if BYTES_MADE[0] > 0:
        let_go()
    return array


def updated(goal: Storage, method: Method, operands: Sequence[Any]) -> bool:
    """Do an in-place op on an array that has a term by giving it a new one. Return False to leave it."""
    while (own := goal._term) is not None and not isinstance(own.layout, Selection):
        found = survey(method, operands)
        if found is None or (found.shape, found.typing.dtype) != (own.shape, own.dtype):
            break
        try:
            recorded = record(method, operands, own.shape, own.layout)
            if (
                recorded is None
                or not any(x is goal for x, _ in recorded.taken)
                or not _may_wait(recorded.term)
            ):
                break
            with LOCK:
                behind_gate(_replace_term, goal, recorded)
        except StaleError:
            continue
        if not _is_worth_putting_off(recorded.term):
            store(goal)
        return True
    return False


def _replace_term(goal: Storage, recorded: Recorded) -> None:
    recorded.check()
    goal._term, goal._is_used, goal._updates = recorded.term, False, getattr(goal, "_updates", 0) + 1
    put_off(goal)


def _is_worth_putting_off(term: Term) -> bool:
    size = math.prod(term.shape)
    most = at.MOST_ORPHANS - (size >= at.HUGE)
    return size >= DEFERRED and (size < at.LARGE or len(orphans(term.variables)) <= most)


def _may_wait(term: Term) -> bool:
    """Nothing would tell of a write to shared memory, and an op on what a task holds belongs to that task."""
    reads = [*filter(None, term.variables)]
    return bool(term.shape) and not any(map(_is_shared, reads)) and (are_idle(reads) or not in_task())


def _deferred(kind: type[Storage], recorded: Recorded) -> Storage:
    array = kind._of_term(recorded.term)
    put_off(array)
    recorded.check()  # only now: whoever stores one of those later finds this one too
    return array


def _pushed(kind: type[Storage], recorded: Recorded) -> Storage:
    term = recorded.term
    term.form.prepare()
    memory, work, is_brief = term.storing()
    array = kind._of_pending(memory)
    push(work, term.form.name, term.reads, [array._access], is_brief, check=recorded.check)
    return array


def for_numpy(operands: Sequence[Any], typing: Typing) -> tuple[list[Any], list[Access]]:
    """Return the operands as a task gives them to NumPy, and what it reads. Raise over too large a number."""
    contents, reads = [], list[Access]()
    for x, dtype in zip(operands, typing.operands, strict=True):
        if isinstance(x, Storage):
            number = x._number
            reads += [x._access] if number is None else []
            x = x._data if number is None else number
        contents.append(as_scalar(x, dtype) if type(x) in (int, float, complex) else x)
    return contents, reads


def _from_numpy(kind: type[Storage], method: Method, operands: Sequence[Any], found: Survey) -> Any:
    assert not isinstance(found.layout, Selection)  # none is small
    out: Any = allocate(found.shape, found.typing.dtype, found.layout)
    call, reads = (
        (method.call_numpy, out, *found.contents),
        (x._variable for x in operands if isinstance(x, Storage)),
    )
    try:
        if Term not in map(type, found.contents) and at_once(quietly, call, reads, None) is not BUSY:
            return kind._of_memory(out, None) if found.shape else kind._of_number(out[()])
        contents, arrays = for_numpy(operands, found.typing)
    except REFUSED:
        return None
    array = kind._of_pending(out)
    name = method.op.name if method.is_exact and out.dtype.kind != "c" else f"numpy.{method.op.name}"
    push(functools.partial(quietly, method.call_numpy, out, *contents), name, arrays, [array._access], True)
    return array
