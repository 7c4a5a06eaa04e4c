"""The process's board, where workers wait for a share of the next formula, and how they are invited there."""

import functools
import os
import time

import numpy as np

from treadle.engine import Engine
from treadle.engine.lowlevel import RECALLS, invite
from treadle.kernels import CORES
from treadle.kernels.arguments import eager as at
from treadle.lowering import aligned_empty

from ...program.tape import native

_PAUSE = 5_000_000  # nanoseconds before brief loops ask again for workers that did not come

_words = aligned_empty(at.BOARD_BYTES).view(np.int64)
BOARD: int = _words.ctypes.data


def _clear() -> None:
    _words.fill(0)
    _words[at.CLOCK], _words[at.MOST_HELPERS] = time.CLOCK_MONOTONIC, CORES - 1
    _words[at.RECALLS] = RECALLS.buffer_info()[0]


_clear()
os.register_at_fork(after_in_child=_clear)


def invite_helpers(engine: Engine, wanted: int, waits: bool) -> None:
    """Ask for idle workers until so many are at the board. With `waits`, give one a moment to get there."""
    present = int(_words[at.WAITING])
    wanted = min(wanted, engine.workers - 1, CORES - 1) - present
    count = 0
    if wanted > 0:
        count = invite(
            engine, functools.partial(native("eager.board", "attend"), BOARD, RECALLS[0], 0), wanted, False
        )
    if count:
        _words[at.INVITED] = present + count
    if count and waits:
        native("eager.board", "await_helper")(BOARD, 0, 0)
    is_met = count and (not waits or _words[at.WAITING] > present)
    _words[at.BURST] = 0
    _words[at.NEXT_INVITATION] = 0 if is_met else time.clock_gettime_ns(time.CLOCK_MONOTONIC) + _PAUSE
