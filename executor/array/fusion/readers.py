"""The lists of results that are put off, by which a write finds those that read its variables.

New results are only appended to a list, since most are gone by the next write. If many live on, they are
filed by the variables that they read, so that a write finds its own readers without a search.
"""

import weakref
from collections.abc import Collection, Iterable
from typing import Any

from treadle.engine.lowlevel import HELD_BACK, LOCK, Vars, behind_gate, whole_of
from treadle.kernels.arguments.eager import MOST_RECENT, SURVIVORS

from .leaves import Deferred
from .terms import Term

_recent: list[weakref.ref[Deferred]] = HELD_BACK.recent
_filed: dict[Any, dict[int, weakref.ref[Deferred]]] = HELD_BACK.by_variable
_SEARCHES = 64  # of a long list, after which it is filed
# A sweep comes after so many filings, and drops the arrays that have gone.
_until = {"filing": _SEARCHES, "sweep": 0}


def put_off(array: Deferred) -> None:
    """List an array that has a term."""
    _recent.append(weakref.ref(array))
    if len(_recent) > MOST_RECENT:
        readers(())


def unstored(references: Iterable[weakref.ref[Deferred]]) -> list[tuple[Deferred, Term]]:
    """Return the arrays that still live and have terms, each with its term."""
    return [(x, term) for each in references if (x := each()) is not None and (term := x._term) is not None]


def _sweep(variables: Iterable[Any]) -> list[tuple[Deferred, Term]]:
    """Return what is filed under some variables, and drop the rest of their entries."""
    found = []
    for var in variables:
        if live := unstored(_filed.get(var, {}).values()):
            _filed[var] = {id(array): weakref.ref(array) for array, _ in live}
            found += live
        else:
            _filed.pop(var, None)
    return found


def _file(wholes: Collection[object] | None) -> list[tuple[Deferred, Term]]:
    """Shorten the list. Return what is left of it, and what is filed under some variables or under any."""
    count = len(_recent)  # other threads may append meanwhile
    live = list({id(x): (x, term) for x, term in unstored(_recent[:count])}.values())
    _until["filing"] -= len(live) > SURVIVORS
    if _until["filing"] < 0 or len(live) > MOST_RECENT // 2:
        for array, term in live:
            for var in {*term.variables} - {None}:
                _filed.setdefault(var, {})[id(array)] = weakref.ref(array)
                _until["sweep"] -= 1
        live, _until["filing"] = [], _SEARCHES
    _recent[:count] = [weakref.ref(array) for array, _ in live]
    if _until["sweep"] < 0:
        _until["sweep"] = MOST_RECENT + len(_sweep(list(_filed)))
    return live + _sweep(list(_filed) if wholes is None else filter(_filed.__contains__, wholes))


def readers(writes: Vars | None, passes: Any = None) -> list[Deferred]:
    """Return the arrays whose terms read these variables, or any for None, except those among `passes`."""
    wholes, listed = None if writes is None else set(map(whole_of, writes)), _recent[:]
    if len(listed) > SURVIVORS or _filed:  # asked second, as an array is filed before it leaves the list
        with LOCK:
            live = behind_gate(_file, wholes)
    else:
        live = unstored(listed)
    found = [x for x, term in live if wholes is None or not wholes.isdisjoint(term.variables)]
    return [x for x in found if id(x) not in map(id, passes)] if found and passes else found
