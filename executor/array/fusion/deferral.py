"""The results that are put off, and storing them before anything could tell.

Only reads are put off. A term is stored when its array's memory or variable is asked for, before any write to
what it reads, and at a wait for all tasks. One whose array has gone by then never is. Each task writes one
array and reads just what that depends on, so errors and versions are as if every op were a task.

New results are only appended to a list, since most are gone by the next write. If many live on, they are
filed by the variables that they read, so that a write finds its own readers without a search.
"""

import weakref
from collections.abc import Collection, Iterable
from typing import Any, Protocol

import numpy as np

from treadle.engine import Engine
from treadle.engine.lowlevel import (
    HELD_BACK,
    LOCK,
    MemoryVar,
    Vars,
    behind_gate,
    place_work,
    whole_of,
    writing_engines,
)
from treadle.kernels.arguments.eager import MOST_RECENT, SURVIVORS

from .. import compiled
from ..memory.access import push, variable_for
from .terms import Term


class Deferred(Protocol):
    """As much of an NDArray as this module needs."""

    _term: Term | None
    _memory: Any
    _variable: Any


_recent: list[weakref.ref[Deferred]] = HELD_BACK.recent
_filed: dict[Any, dict[int, weakref.ref[Deferred]]] = HELD_BACK.by_variable
_until_sweep = [0]  # filings, after which those of arrays that have gone are dropped


def put_off(array: Deferred) -> None:
    """List an array that has a term."""
    _recent.append(weakref.ref(array))
    if len(_recent) > MOST_RECENT // 2:
        readers(())


def _live(references: Iterable[weakref.ref[Deferred]]) -> list[tuple[Deferred, Term]]:
    return [(x, term) for each in references if (x := each()) is not None and (term := x._term) is not None]


def _sweep(variables: Iterable[Any]) -> list[tuple[Deferred, Term]]:
    """Return what is filed under some variables, and drop the rest of their entries."""
    found = []
    for var in variables:
        if live := _live(_filed.get(var, {}).values()):
            _filed[var] = {id(array): weakref.ref(array) for array, _ in live}
            found += live
        else:
            _filed.pop(var, None)
    return found


def _file(wholes: Collection[object] | None) -> list[tuple[Deferred, Term]]:
    """Shorten the list. Return what is left of it, and what is filed under some variables or under any."""
    count = len(_recent)  # other threads may append meanwhile
    live = _live(_recent[:count])
    if len(live) > SURVIVORS:
        for array, term in live:
            for var, _ in term.reads:
                _filed.setdefault(var, {})[id(array)] = weakref.ref(array)
                _until_sweep[0] -= 1
        live = []
    _recent[:count] = [weakref.ref(array) for array, _ in live]
    if _until_sweep[0] < 0:
        _until_sweep[0] = MOST_RECENT + len(_sweep(list(_filed)))
    return live + _sweep(list(_filed) if wholes is None else wholes)


def readers(writes: Vars | None, passes: Any = None) -> list[Deferred]:
    """Return the arrays whose terms read these variables, or any for None, except those among `passes`."""
    wholes, listed = None if writes is None else set(map(whole_of, writes)), _recent[:]
    if len(listed) > SURVIVORS or _filed:  # asked second, as an array is filed before it leaves the list
        with LOCK:
            live = behind_gate(_file, wholes)
    else:
        live = _live(listed)
    found = [x for x, term in live if wholes is None or not wholes.isdisjoint(term.variables)]
    return [x for x in found if id(x) not in map(id, passes)] if found and passes else found


def store(array: Deferred, engine: Engine | None = None) -> None:
    """Give memory to an array that has a term. Threads that do so together agree on one."""
    compiled.store(array)
    while (term := array._term) is not None:
        term.form.prepare()
        memory, work, is_brief = term.storing()
        var = MemoryVar(memory.nbytes)
        push(work, term.form.name, term.reads, [(var, memory)], is_brief, engine=engine, is_held_back=True)
        with LOCK:
            behind_gate(_publish, array, term, memory, var)


def _publish(array: Deferred, term: Term, memory: np.ndarray, var: MemoryVar) -> None:
    # While the term is the array's, no write to what it reads has come, so the task took its place in time.
    if array._term is term:
        var.owner = weakref.ref(array)
        array._variable, array._memory, array._term = var, memory, None


def release(engine: Engine, writes: Vars | None, passes: object = None) -> None:
    """Store what must come before some writes, or for None before a wait for all of an engine's tasks."""
    if LOCK._is_owned():  # by code that a finalizer broke in on. `_place_before` comes later.
        return
    for array in readers(writes, passes):
        term = array._term
        if term and (writes is not None or writing_engines(var for var, _ in term.reads) <= {engine}):
            store(array, engine)


def _place_before(engine: Engine, writes: Vars, passes: object) -> None:
    """As `release`, under LOCK. The next round finds a term that has taken in one of these meanwhile."""
    while arrays := readers(writes, passes):
        for array in arrays:
            if (term := array._term) is not None:
                memory, work, _ = term.storing()
                reads = tuple({variable_for(*access): None for access in term.reads})
                place_work(engine, work, reads, (var := MemoryVar(memory.nbytes),), term.form.name)
                behind_gate(_publish, array, term, memory, var)


HELD_BACK.release, HELD_BACK.place_before = release, _place_before
