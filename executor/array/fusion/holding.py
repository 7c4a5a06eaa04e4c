"""Making statements, and the limits on what is put off: the size of a window, and the memory kept alive."""

import math
import weakref

from treadle.engine.lowlevel import BYTES_MADE, LOCK, behind_gate
from treadle.kernels.arguments.eager import MOST_ORPHANS

from .deferral import store, store_all
from .layouts import Selection
from .leaves import Deferred, Statement
from .readers import put_off, readers, unstored
from .terms import orphans, term_of_statement
from .windows import MOST_STEPS, terms_of

_held: list[weakref.ref[Deferred]] = []  # the statements, and some that have gone or been stored
_next_count = [0]  # the length of that list beyond which they are counted again
_SPARE = 2**24  # bytes that deferred results may keep alive, beyond what they would take if they were stored
_BETWEEN_LOOKS = 2**25  # bytes of new arrays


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


def let_go(unused: None = None) -> None:
    """Store the results that keep dead arrays alive, once those take much more memory than they would.

    So it goes with a list of one row, or one mask, from each step of a simulation.
    """
    BYTES_MADE[0] = -_BETWEEN_LOOKS
    if LOCK._is_owned():
        return
    live = [(x, term) for x in readers(None) if (term := x._term)]
    BYTES_MADE[0] -= 2**16 * len(live)  # so that looking takes a bounded share of the time
    dead = orphans(set().union(*[term.variables for _, term in live]))
    sizes = [var.nbytes for var in dead]
    excess = sum(sizes) - max(_SPARE, MOST_ORPHANS * max(sizes, default=0))
    if excess <= 0:
        return
    wasteful = []
    for array, term in live:
        if not isinstance(array, Statement):
            terms = terms_of(term)
            kept = sum(var.nbytes for var in dead.intersection(x for own in terms for x in own.variables))
            stored = math.prod(term.shape) * term.dtype.itemsize
            excess -= stored if kept else 0
            wasteful += [array] if kept > stored else []
    if excess > 0:
        store_all(wasteful)
