"""What an executor has done so far, and the profiler's spans for planning and compiling."""

import collections
import contextlib
import itertools
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass

from treadle.engine.lowlevel import Recorder
from treadle.host.fork import ProcessLock

_REASONS = 1000  # the latest that are kept


@dataclass(frozen=True)
class Statistics:
    """Counts since the bind.

    Attributes:
        runs: The runs and forward passes that were started.
        lowerings: How often the graph was planned. Each plan serves a whole range of sizes.
        reasons: Why each lowering happened, oldest first: as a rule, the guard that the new sizes failed.
        lowering_seconds: The time that the lowerings took, with that of loading and compiling their kernels.
        arena_bytes: The memory for intermediates that is kept between runs.
    """

    runs: int = 0
    lowerings: int = 0
    reasons: tuple[str, ...] = ()
    lowering_seconds: float = 0.0
    arena_bytes: int = 0

    def __str__(self) -> str:
        head = f"{self.runs} runs, {self.lowerings} lowerings in {self.lowering_seconds:.3g} s"
        return "\n  ".join([head, *self.reasons])


class Tally:
    """Counts for an executor, or for a model's. `next(tally.runs)` counts a run, with no lock."""

    def __init__(self) -> None:
        self.runs = itertools.count()
        self._readings = self._lowerings = 0
        self._seconds = 0.0
        self._reasons: collections.deque[str] = collections.deque(maxlen=_REASONS)
        self._lock = ProcessLock()

    def lowered(self, reason: str, seconds: float) -> None:
        """Count a lowering."""
        with self._lock():
            self._lowerings, self._seconds = self._lowerings + 1, self._seconds + seconds
            self._reasons.append(reason)

    def read(self, arena_bytes: int) -> Statistics:
        """Return the counts."""
        with self._lock():
            runs, self._readings = next(self.runs) - self._readings, self._readings + 1  # reading counts too
            return Statistics(runs, self._lowerings, tuple(self._reasons), self._seconds, arena_bytes)


@contextlib.contextmanager
def span(op: str, name: str) -> Iterator[None]:
    """Show the block in the profile, if one is being recorded."""
    start = time.perf_counter_ns()
    yield
    if recorder := Recorder.active:
        recorder.record(name, start, time.perf_counter_ns(), threading.get_ident(), "setup", op)
