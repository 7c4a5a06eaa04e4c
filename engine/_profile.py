"""The profiler: spans of work by thread, as a Chrome trace and as a table by op."""

import json
import os
from collections import defaultdict
from dataclasses import dataclass
from time import perf_counter_ns
from typing import Any, Self

from ._default import get
from ._spans import Recorder
from ._state import LOCAL, is_free


@dataclass(frozen=True)
class Row:
    """One op's line of the table, in seconds."""

    op: str
    category: str
    calls: int
    total: float
    longest: float


class Profile:
    """Records every task of every engine that starts inside its `with` block."""

    def __init__(self) -> None:
        self._recorder = Recorder()
        self._spans = self._recorder.spans
        self._origin = perf_counter_ns()

    def __enter__(self) -> Self:
        if Recorder.active is not None:
            raise RuntimeError("a profile is already recording; only one can at a time")
        Recorder.active = self._recorder
        return self

    def __exit__(self, kind: object, *details: object) -> None:
        try:
            if kind is None and is_free(LOCAL.me):
                get()._drain()  # so that what the block pushed is recorded; errors stay unseen
        finally:
            Recorder.active = None

    def rows(self) -> list[Row]:
        """Return the time by op, the most costly first. A task's time includes that of its steps."""
        groups: dict[tuple[str, str], list[float]] = defaultdict(list)
        for span in self._spans[:]:
            groups[span.op, span.category].append((span.end_ns - span.start_ns) / 1e9)
        rows = [Row(*key, len(times), sum(times), max(times)) for key, times in groups.items()]
        return sorted(rows, key=lambda row: -row.total)

    def trace(self) -> dict[str, Any]:
        """Return the spans in the Trace Event Format, which Perfetto and chrome://tracing open."""
        # Of two spans that start together the outer must come first, or viewers do not nest them.
        spans = sorted(self._spans, key=lambda span: (span.start_ns, -span.end_ns, span.category != "task"))
        names = self._recorder.thread_names
        tracks = {thread: track for track, thread in enumerate(sorted(names, key=names.__getitem__), 1)}
        pid = os.getpid()
        events: list[dict[str, Any]] = [
            {"ph": "M", "name": "thread_name", "pid": pid, "tid": track, "args": {"name": names[thread]}}
            for thread, track in tracks.items()
        ]
        for index, span in enumerate(spans):
            start, stop = (span.start_ns - self._origin) / 1e3, (span.end_ns - self._origin) / 1e3
            event = {"name": span.name, "cat": span.category, "pid": pid, "tid": tracks[span.thread_id]}
            if span.category == "coroutine":
                # Coroutines overlap on their thread without nesting, which only async events may do.
                events.append({**event, "ph": "b", "id": index, "ts": start})
                events.append({**event, "ph": "e", "id": index, "ts": stop})
            else:
                length = (span.end_ns - span.start_ns) / 1e3
                events.append({**event, "ph": "X", "ts": start, "dur": length, "args": {"op": span.op}})
        return {"traceEvents": events, "displayTimeUnit": "ns"}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the trace as JSON."""
        with open(path, "w", encoding="utf-8") as file:
            json.dump(self.trace(), file)

    def __str__(self) -> str:
        rows = self.rows()
        width = max([2, *(len(row.op) for row in rows)])
        lines = [f"{'op':<{width}}  {'kind':<9} {'calls':>8} {'total ms':>11} {'mean us':>11} {'max us':>11}"]
        for row in rows:
            times = f"{row.total * 1e3:11.3f} {row.total / row.calls * 1e6:11.1f} {row.longest * 1e6:11.1f}"
            lines.append(f"{row.op:<{width}}  {row.category:<9} {row.calls:8} {times}")
        return "\n".join(lines)


def profile() -> Profile:
    """Return a profile to use in a `with` block, at whose end the default engine's tasks are waited for."""
    return Profile()
