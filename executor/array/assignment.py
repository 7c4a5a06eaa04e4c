"""Writing a term into an array, in one pass where that is right."""

import threading

import numpy as np

from treadle.engine.lowlevel import MemoryVar, Recovery, is_readable, release, watch

from .deferred import Flat, Term
from .sharing import is_all_of, overlaps_elsewhere


def assign(data: np.ndarray, var: MemoryVar, term: Term, is_unnamed: bool) -> bool:
    """Push `data[...] = term` and return True, unless that overlaps what the term reads elsewhere.

    `is_unnamed` says that the term is a copy, of something that nothing else seems to refer to.
    """

    def met(flat: Flat) -> list[np.ndarray]:
        return [x for x in flat.reads.get(var, ()) if np.may_share_memory(x, data)]

    parts, flat, own = [x for x in term.operands if isinstance(x, Term)], Flat(term), (var,)
    if (overwritten := met(flat)) and any(overlaps_elsewhere(x, data) for x in overwritten):
        return False
    # The operands are still alive, so those that read what is overwritten must be stored first. But the
    # right side of an assignment can stand for the goal afterwards, if no error can set them apart.
    is_moved = is_unnamed and parts and overwritten and not var.shared and all(map(is_readable, flat.reads))
    spared = parts if is_moved or not overwritten else [x for x in parts if not met(Flat(x))]
    try:
        for part in spared:
            part.spared_by = threading.get_ident()
        if len(spared) < len(parts):
            release(own)
        while True:
            flat = Flat(term) if flat.is_stale() else flat
            replaced = own if var not in flat.reads and is_all_of(data) else ()
            if flat.push(term.engine, data, var, overwrites=replaced, recovery=Recovery(own)):
                break
        if is_moved:
            parts[0].typing, parts[0].operands, parts[0].steps = term.typing, [(data, var, None)], 1
        return True
    finally:
        watch(var)
        for part in spared:
            part.spared_by = 0
