"""Writing the result of an elementwise op into an array, in one pass where that is right."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from treadle import engine as engines
from treadle.engine.lowlevel import BUSY, HELD_BACK, Indivisible, MemoryVar, at_once
from treadle.graph import TensorType, get

from ..eager import REFUSED, check_fit, quietly
from ..fusion.deferral import release
from ..fusion.forms import form_of
from ..fusion.layouts import Selection
from ..fusion.leaves import Rolled, memory_of
from ..fusion.methods import Method, method_of
from ..fusion.readers import readers
from ..fusion.terms import Term, evaluate, evaluate_on_copies, term_of_memory
from ..memory.access import StaleError, push
from ..memory.sharing import overlaps, same_elements
from ..storage import Storage
from . import recording
from .recording import Recorded, Survey, for_numpy, record, survey


def write_at_once(call: Sequence[Any], reads: Sequence[Storage], goal: Storage) -> bool:
    """Make a brief call of NumPy's that writes to an array, if nothing is in its way. Return whether."""
    own = (goal._block,)
    if HELD_BACK.recent or HELD_BACK.by_variable:
        release(engines.get(), own)

    def attempt() -> object:
        return BUSY if (HELD_BACK.recent or HELD_BACK.by_variable) and readers(own) else quietly(*call)

    return at_once(attempt, (), (x._variable for x in reads), *own) is not BUSY


def written(goal: Storage, method: Method, operands: Sequence[Any], is_unnamed: bool = False) -> bool:
    """Do or push `goal[...] = op(*operands)`, where the op may be `copy`. Return False to leave it.

    `is_unnamed` says that nothing else seems to refer to the operand of a copy.
    """
    data = goal._data
    if (found := survey(method, operands)) is None:
        return False
    if found.typing.dtype.kind == "c" and data.dtype.kind != "c":  # which takes a warning
        return False
    try:
        check_fit(
            TensorType(found.typing.dtype, found.shape), data, "unsafe" if method.is_copy else "same_kind"
        )
        if data.size < recording.DEFERRED and method.is_for_numpy(found.typing):
            _by_numpy(goal, method, operands, found)
            return True
    except REFUSED:
        return False
    own = found.contents[0]
    is_alike = type(own) is Term and (own.shape, own.dtype) == (data.shape, data.dtype)
    is_replaced = is_unnamed and is_alike and not isinstance(own.layout, Selection)
    while True:
        try:
            return assign(goal, operands, is_replaced, lambda: _as_stored(method, operands, data))
        except StaleError:
            continue


def _by_numpy(goal: Storage, method: Method, operands: Sequence[Any], found: Survey) -> None:
    arrays = [x for x in operands if isinstance(x, Storage)]
    call: list[Any] = [method.call_numpy, goal._data]
    if Term in map(type, found.contents) or not write_at_once([*call, *found.contents], arrays, goal):
        contents, reads = for_numpy(operands, found.typing)
        push(Indivisible(quietly, *call, *contents), method.op.name, reads, [], True, goal=goal._access)


def _overlapping(term: Term, var: MemoryVar, data: np.ndarray) -> list[int]:
    """Return the numbers of the leaves that have any of the goal's memory."""
    return [
        i
        for i, each in enumerate(term.variables)
        if each is var and overlaps(memory_of(term.leaves[i]), data)
    ]


def assign(
    goal: Storage, operands: Sequence[Any], is_replaced: bool, make: Callable[[], Recorded | None]
) -> bool:
    """Push the write of the term that `make` gives for some operands. Return False if it gives none.

    `is_replaced` says that the one operand seems to have no name, and that the goal will hold its values.
    """
    var, data = goal._access
    # The operands are still alive, so those that read what is overwritten must be stored first. But the right
    # side of an assignment can stand for the goal afterwards.
    passes, moved = [], None
    for x in operands:
        if isinstance(x, Storage) and (own := x._term) is not None:
            if not _overlapping(own, var, data):
                passes.append(x)
            elif is_replaced:
                passes.append(moved := x)
    release(engines.get(), (var,), passes)
    if (recorded := make()) is None:
        return False
    term, _ = recorded = recorded.alone()
    term.form.prepare()
    leaves = {i: term.leaves[i] for i in _overlapping(term, var, data)}
    elsewhere = [i for i, leaf in leaves.items() if type(leaf) is Rolled or not same_elements(leaf, data)]
    work = Indivisible(evaluate, term.form, term.leaves, data)
    if elsewhere:
        # Compiled code detaches such a leaf with this form.
        term_of_memory(memory_of(leaves[elsewhere[0]]), var).form.prepare()
        work = Indivisible(evaluate_on_copies, term.form, term.leaves, data, elsewhere)
    before = None if moved is None else moved._term
    push(
        work,
        term.form.name,
        term.reads,
        [],
        term.is_brief(data.size),
        goal=(var, data),
        check=recorded.check,
        passes=passes,
    )
    if moved is not None and before is not None and moved._term is before:
        moved._term = term_of_memory(data, var)._replace(shape=before.shape, layout=before.layout)
    return True


def _as_stored(method: Method, operands: Sequence[Any], data: np.ndarray) -> Recorded | None:
    """Return the term of an op, converted to the goal's dtype."""
    own = operands[0]._term if method.is_copy else None
    if own is not None and own.shape == data.shape and not isinstance(own.layout, Selection):
        recorded: Recorded | None = Recorded(own, [(operands[0], own)])
    else:
        recorded = record(method, operands, data.shape, None)
    if recorded is None or recorded.term.dtype == data.dtype:
        return recorded
    form = form_of(method_of(get("astype"), {"dtype": data.dtype.name}), (recorded.term.form,))
    return (
        None if form is None or not form.fits else recorded._replace(term=recorded.term._replace(form=form))
    )
