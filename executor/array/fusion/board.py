"""The process's board, where workers wait for a share of the next formula, and how they are invited there."""

import functools
import time
from collections.abc import Callable

import numpy as np

from treadle import engine as engines
from treadle.engine.lowlevel import RECALLS, invite
from treadle.host.fork import after_fork
from treadle.host.placement import current_core, leave_core
from treadle.kernels import CORES
from treadle.kernels.arguments import eager as at
from treadle.lowering import aligned_empty

from ...program.tape import native
from ..memory.c_api import for_good

_ARRIVAL, _PAUSE = 300_000, 3_000_000  # nanoseconds before loops ask again; the second if no worker came

_words = for_good(aligned_empty(at.BOARD_BYTES).view(np.int64))
BOARD: int = _words.ctypes.data


def _clear() -> None:
    _words.fill(0)
    _words[at.MOST_HELPERS] = CORES - 1
    _words[at.RECALLS] = for_good(RECALLS).buffer_info()[0]


_clear()
after_fork(_clear)


def _attend(kernel: Callable[[int, int, int], int], recalls: int, callers_core: int) -> None:
    leave_core(callers_core)
    scratch = aligned_empty(at.SCRATCH_BYTES)
    kernel(BOARD, recalls, scratch.ctypes.data)


def _invite(cost: float) -> int:
    """Ask for as many idle workers as a loop of so many nanoseconds can use. Return how many will come."""
    engine, present = engines.get(), int(_words[at.WAITING])
    wanted = min(1 + int(cost) // at.PER_HELPER, engine.workers - 1, CORES - 1) - present
    if wanted <= 0:
        return 0
    attend = functools.partial(_attend, native("eager.board", "attend"), RECALLS[0], current_core())
    if count := invite(engine, attend, wanted, recalls=False):
        _words[at.INVITED] = present + count
    return count


def invite_for_long_loop(cost: float) -> None:
    """Invite workers, who join the loop while it runs, since it does so without the GIL."""
    _invite(cost)
    _words[at.NEXT_INVITATION] = time.perf_counter_ns() + _ARRIVAL


def invite_for_brief_loop(cost: float) -> None:
    """Invite workers, and give one a moment to get to the board."""
    if _invite(cost):
        native("eager.board", "await_helper")(BOARD, 0, 0)
    _words[at.NEXT_INVITATION] = time.perf_counter_ns() + (_ARRIVAL if _words[at.WAITING] else _PAUSE)
