"""Making statements, within limits on the size of a window and on the memory that they keep alive."""

import weakref

from treadle.engine.lowlevel import LOCK, behind_gate
from treadle.kernels.arguments.eager import MOST_ORPHANS

from .deferral import store, store_all
from .layouts import Selection
from .leaves import Deferred, Statement
from .readers import put_off, unstored
from .terms import orphans, term_of_statement
from .windows import MOST_STEPS

_held: list[weakref.ref[Deferred]] = []  # the statements, and some that have gone or been stored
_next_count = [0]  # the length of that list beyond which they are counted again


def hold(array: Deferred) -> None:
    """Make an array's term a statement, so that formulas have it as one leaf."""
    with LOCK:
        is_held = behind_gate(_hold, array)
    if not is_held:
        store(array)
    elif len(_held) > _next_count[0]:
        store_all(_too_many())


def _hold(array: Deferred) -> bool:
    if (term := array._term) is None or isinstance(term.layout, Selection):
        return False
    put_off(statement := Statement(array))
    _held.append(weakref.ref(statement))
    array._term = term_of_statement(statement)
    put_off(array)
    return True


def _too_many() -> list[Deferred]:
    """Return the statements to store, latest first: all at the limit, or those that keep too much alive.

    Each that has a name may keep one array, since NumPy would have stored it.
    """
    with LOCK:
        live = unstored(_held)
        _held[:], _next_count[0] = [weakref.ref(x) for x, _ in live], 0
    if sum(term.form.steps for _, term in live) < MOST_STEPS * 2 // 3:
        kept_alive = orphans(set().union(*[term.variables for _, term in live]))
        named = sum(isinstance(x, Statement) and x.array is not None for x, _ in live)
        if len(kept_alive) <= max(MOST_ORPHANS, named):
            _next_count[0] = len(live) * 5 // 4
            return []
        live = [(x, term) for x, term in live if not kept_alive.isdisjoint(term.variables)]
    return [statement for statement, _ in reversed(live)]
