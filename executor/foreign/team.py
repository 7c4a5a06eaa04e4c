"""Replays on another library's OpenMP threads.

Those spin for milliseconds after each of their own loops, and would take a core from a worker of ours. So
they do the helping, and the process has one busy pool.
"""

import ctypes
import functools

from treadle import engine as engines
from treadle.engine import Engine, NaiveEngine
from treadle.kernels import Kernel
from treadle.kernels.arguments.sizing import StageRow

from ..program.frame import Arrays, Frame


class Team(NaiveEngine):
    """Stands for an OpenMP team where a run asks for an engine. Python steps stay on the calling thread.

    The two calls are GNU's, which LLVM's and Intel's runtimes have too. Between them, the caller is free.
    """

    def __init__(self, library: ctypes.CDLL, threads: int) -> None:
        super().__init__()
        self.workers = threads
        self.start, self.end = library.GOMP_parallel_start, library.GOMP_parallel_end
        self.start.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint
        self.start.restype = self.end.restype = None


@functools.cache
def _team(library_path: str, threads: int) -> Team | None:
    try:
        return Team(ctypes.CDLL(library_path), threads)
    except (OSError, AttributeError):
        return None


def threads_of(library_path: str, threads: int) -> Engine:
    """Return the OpenMP team of a loaded library, or the default engine if it uses no OpenMP."""
    return _team(library_path, threads) or engines.get()


class TeamFrame(Frame):
    """A frame that takes its helpers from a `Team`, if it is run with one."""

    _is_joined = False

    def _invite(self, engine: Engine, count: int, recalls: bool) -> None:
        if not isinstance(engine, Team):
            super()._invite(engine, count, recalls)
            return
        # The whole team comes, since OpenMP ends the threads that a smaller one leaves out.
        start, arguments = engine.start, (_guest(), self._address, engine.workers)
        self._is_joined = True  # no signal handler runs between here and the call
        start(*arguments)

    def _replay_shared(self, engine: Engine, stage: StageRow, arrays: Arrays) -> None:
        try:
            super()._replay_shared(engine, stage, arrays)
        finally:
            if self._is_joined:
                self._is_joined = False
                engine.end()  # type: ignore[attr-defined]


@functools.cache
def _guest() -> int:
    return Kernel("replay", "guest").address
