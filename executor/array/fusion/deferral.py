"""Storing the results that are put off, before anything could tell.

Only reads are put off. A term is stored when its array's memory or variable is asked for, before any write to
what it reads, and at a wait for all tasks. One whose array has gone by then never is. The same goes for the
statements that it reads: its task computes them, and stores those that something else needs.

A task reads just what its results depend on, and has several results only if none of that is pending or has
failed. So waits, errors and versions are as if every op were a task.
"""

import weakref
from collections.abc import Collection, Iterable, Sequence

import numpy as np

from treadle.engine import Engine
from treadle.engine.lowlevel import (
    HELD_BACK,
    LOCK,
    MemoryVar,
    Vars,
    behind_gate,
    place_work,
    wait_for_writes,
    writing_engines,
)

from .. import compiled
from ..memory.access import StaleError, push, variable_for
from .layouts import allocate
from .leaves import Deferred, Statement
from .readers import put_off, readers
from .terms import Term
from .windows import joined, statements_of, terms_of

Taken = list[tuple[Deferred, Term]]  # what a term has been made of, each with the term that it had then


def store_all(arrays: list[Deferred], engine: Engine | None = None) -> None:
    """Store in turn what a list has. It is emptied first, so that a statement goes once nothing reads it."""
    references = [*map(weakref.ref, arrays)]
    arrays.clear()
    for each in references:
        if (array := each()) is not None:
            store(array, engine)


def _statements(term: Term) -> list[tuple[Statement, Term]]:
    """As `statements_of`. Raise StaleError if one has been stored, after which no listed term has it."""
    found = statements_of(term)
    if stored := [statement for statement, own in found if own is None]:
        with LOCK:
            behind_gate(_hand_over, stored)
        raise StaleError
    return found  # type: ignore[return-value]


def _to_keep(statements: Sequence[tuple[Statement, Term]], inside: Iterable[Deferred]) -> list[Statement]:
    """Return the statements to store, when they are computed for some arrays.

    Most that still have a name, or another reader, are never needed again. One that turns out to be is stored
    the second time, and later ones of its form the first.
    """
    for statement, term in statements:
        term.form.is_kept |= statement.was_computed
    likely = [statement for statement, term in statements if term.form.is_kept]
    if unnamed := tuple([x.token for x in likely if x.array is None]):
        known = {*map(id, inside), *[id(statement) for statement, _ in statements]}
        outside = [x._term for x in readers(unnamed) if id(x) not in known]
        read = set().union(*[term.variables for term in outside if term])
        likely = [x for x in likely if x.token in read or x.token not in unnamed]
    return likely


def _note_computed(statements: Sequence[tuple[Statement, Term]]) -> None:
    for statement, _ in statements:
        statement.was_computed = True


def alone(term: Term, taken: Collection[Deferred]) -> tuple[Term, Taken]:
    """Return a term that computes its own statements, and those, for a task that has no other result.

    If one of them has to be stored first, do so and raise StaleError. `taken` gave the term its parts.
    """
    if not (statements := _statements(term)):
        return term, []
    kept = _to_keep(statements, taken)
    if not kept and (whole := joined(statements, (), term)):
        _note_computed(statements)
        return whole, [*statements]
    store(kept[-1] if kept else statements[len(statements) // 2][0])
    raise StaleError


def store(array: Deferred, engine: Engine | None = None) -> None:
    """Give memory to what has a term. Threads that do so together agree on one."""
    compiled.store(array)
    while (term := array._term) is not None:
        try:
            if first := _try_to_store(array, term, engine):
                store(first, engine)
        except StaleError:
            continue


def _try_to_store(array: Deferred, term: Term, engine: Engine | None) -> Statement | None:
    """Push the task that fills an array, or return a statement that is to be stored first."""
    statements, kept, whole = _statements(term), list[Statement](), term
    if isinstance(array, Statement):
        term.form.is_kept |= array.was_computed
    if statements:
        if statements[-1][0].array is array:
            return statements[-1][0]
        kept = _to_keep(statements, [array])
        if (found := joined(statements, kept, term)) is None:
            return statements[len(statements) // 2][0]
        if kept and not wait_for_writes([var for var, _ in found.reads]):
            return kept[0]
        whole = found
        _note_computed(statements)
    whole.form.prepare()
    others = [allocate(own.shape, own.dtype, own.layout) for x, own in statements if x in kept]  # type: ignore[arg-type]
    memory, work, is_brief = whole.storing(*others)
    results = [(MemoryVar(each.nbytes), each) for each in (*others, memory)]
    push(work, whole.form.name, whole.reads, results, is_brief, engine=engine, is_held_back=True)
    with LOCK:
        behind_gate(_publish, [*statements, (array, term)], [*kept, array], results)
    return None


def _publish(
    taken: Taken, arrays: Sequence[Deferred], results: Sequence[tuple[MemoryVar, np.ndarray]]
) -> None:
    # While the terms are the same, no write to what they read has come, so the task took its place in time.
    if all(x._term is term for x, term in taken):
        for array, (var, memory) in zip(arrays, results, strict=True):
            owner = array.array if isinstance(array, Statement) else None
            owner = array if owner is None else owner
            var.owner = weakref.ref(owner)
            var.count_writes(getattr(owner, "_updates", 0))
            array._variable, array._memory, array._term = var, memory, None
        if stored := [x for x in arrays if isinstance(x, Statement)]:
            _hand_over(stored)


def _hand_over(stored: Sequence[Statement]) -> None:
    """Give the memory of stored statements to the terms that read them, and only then to their own arrays."""
    owners = [(owner, x) for x in stored if (owner := x.array) is not None]
    tokens, passes = tuple([x.token for x in stored]), [owner for owner, _ in owners]
    while found := readers(tokens, passes):  # another thread may have taken in one of these meanwhile
        for array in found:
            array._term = array._term.with_stored_statements()
            put_off(array)
    for owner, statement in owners:
        owner._variable, owner._memory, owner._term = statement._variable, statement._memory, None


def release(engine: Engine, writes: Vars | None, passes: object = None) -> None:
    """Store what must come before some writes, or for None before a wait for all of an engine's tasks."""
    if LOCK._is_owned():  # by code that a finalizer broke in on. `_place_before` comes later.
        return
    if found := readers(writes, passes):
        if writes is None:
            found = [x for x in found if not isinstance(x, Statement) and _writing_engines(x) <= {engine}]
        found.reverse()
        # Final results come first, since the statements that only they read are then gone.
        found.sort(key=lambda x: x._is_used)
        store_all(found, engine)


def _writing_engines(array: Deferred) -> set[object]:
    terms = terms_of(term) if (term := array._term) else []
    return writing_engines(var for own in terms for var, _ in own.reads)


def _place_before(engine: Engine, writes: Vars, passes: object) -> None:
    """As `release`, under LOCK. The next round finds a term that has taken in one of these meanwhile."""
    while arrays := readers(writes, passes):
        for array in arrays:
            for each in [*[x for x, _ in statements_of(array._term)], array] if array._term else ():
                _place(engine, each)


def _place(engine: Engine, array: Deferred) -> None:
    """Under LOCK, store what has a term whose statements are all stored."""
    if (term := array._term) is not None:
        whole = term.with_stored_statements()
        memory, work, _ = whole.storing()
        reads = tuple({variable_for(*access): None for access in whole.reads})
        place_work(engine, work, reads, (var := MemoryVar(memory.nbytes),), term.form.name)
        behind_gate(_publish, [(array, term)], [array], [(var, memory)])


HELD_BACK.release, HELD_BACK.place_before = release, _place_before
