"""What every benchmark shares: how contestants are timed and how ratios are printed."""

import os
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence

THREADS = int(os.environ.get("TREADLE_NUM_THREADS") or len(os.sched_getaffinity(0)))
PAUSE = 0.3  # seconds for an idle pool to stop spinning before the next contestant starts


def race(
    contestants: Mapping[str, Callable[[], object]], rounds: int = 3, seconds: float = 0.3
) -> dict[str, float]:
    """Return each contestant's median seconds a call.

    Contestants take turns, so that a slow spell of the machine hits all of them. A turn is a pause, one
    untimed call, then timed calls for `seconds` (at least one). Check results before calling this.
    """
    times: dict[str, list[float]] = {name: [] for name in contestants}
    for _ in range(rounds):
        for name, call in contestants.items():
            time.sleep(PAUSE)
            call()
            end = time.perf_counter() + seconds
            while True:
                start = time.perf_counter()
                call()
                stop = time.perf_counter()
                times[name].append(stop - start)
                if stop >= end:
                    break
    return {name: statistics.median(values) for name, values in times.items()}


def duration(seconds: float) -> str:
    """Format a time with three significant digits."""
    for unit, size in (("s", 1.0), ("ms", 1e-3), ("µs", 1e-6)):
        if seconds >= size:
            value = seconds / size
            return f"{value:.0f} {unit}" if value >= 100 else f"{value:.3g} {unit}"
    return f"{seconds * 1e9:.0f} ns"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a Markdown table, each row as soon as it is measured."""
    print("\n| " + " | ".join(header) + " |\n|" + "---|" * len(header))
    for row in rows:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
