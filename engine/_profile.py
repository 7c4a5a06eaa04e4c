"""The profiler: spans of work by thread, as a Chrome trace and as a table by op or by node."""

import json
import os
from collections import defaultdict
from dataclasses import dataclass
from time import perf_counter_ns
from typing import Any, Literal, Self

from ._default import get
from ._order import link_line
from ._records import GATE, IN_PROFILE, LOCK, Recorder, Span
from ._state import LOCAL, is_free


@dataclass(frozen=True)
class Row:
    """One line of the table: the `calls` of an `op`, their `total` time and the `longest`, in seconds.

    `category` is the kind of work, such as "task" or "setup". `node` is empty in a table by op.
    """

    op: str
    category: str
    calls: int
    total: float
    longest: float
    node: str = ""


class Profile:
    """Records every task of every engine that starts inside its `with` block."""

    def __init__(self) -> None:
        self._recorder = Recorder()
        self._spans = self._recorder.spans
        self._origin = perf_counter_ns()

    def __enter__(self) -> Self:
        with LOCK:
            if Recorder.active is not None:
                raise RuntimeError("a profile is already recording; only one can at a time")
            link_line()
            Recorder.active, GATE[IN_PROFILE] = self._recorder, 1
        return self

    def __exit__(self, kind: object, *details: object) -> None:
        try:
            if kind is None and is_free(LOCAL.me):
                get()._drain()  # so that what the block pushed is recorded; errors stay unseen
        finally:
            GATE[IN_PROFILE], Recorder.active = 0, None

    def rows(self, by: Literal["op", "node"] = "op") -> list[Row]:
        """Return the time by op or by node, the most costly first. A task's time includes that of its steps.

        Planning and compiling have the category "setup".
        """
        if by not in ("op", "node"):
            raise ValueError(f"expected by to be 'op' or 'node', got {by!r}")
        groups: dict[tuple[str, str, str], list[float]] = defaultdict(list)
        for span in self._spans[:]:
            key = span.op, span.category, span.name if by == "node" else ""
            groups[key].append((span.end_ns - span.start_ns) / 1e9)
        rows = [
            Row(op, category, len(times), sum(times), max(times), node)
            for (op, category, node), times in groups.items()
        ]
        return sorted(rows, key=lambda row: -row.total)

    def trace(self) -> dict[str, Any]:
        """Return the spans in the Trace Event Format, which Perfetto and chrome://tracing open.

        A task that had to wait has the names of those that it waited for, and arrows from them.
        """
        # Of two spans that start together the outer must come first, or viewers do not nest them.
        spans = sorted(self._spans, key=lambda span: (span.start_ns, -span.end_ns, span.category != "task"))
        names = self._recorder.thread_names
        tracks = {thread: track for track, thread in enumerate(sorted(names, key=names.__getitem__), 1)}
        pid = os.getpid()
        events: list[dict[str, Any]] = [
            {"ph": "M", "name": "thread_name", "pid": pid, "tid": track, "args": {"name": names[thread]}}
            for thread, track in tracks.items()
        ]
        tasks = {span.task: span for span in spans}

        def at(span: Span, time_ns: int) -> dict[str, Any]:
            return {"pid": pid, "tid": tracks[span.thread_id], "ts": (time_ns - self._origin) / 1e3}

        for index, span in enumerate(spans):
            event = {"name": span.name, "cat": span.category, **at(span, span.start_ns)}
            args: dict[str, Any] = {"op": span.op}
            if waits := self._recorder.waits.get(span.task, {}):
                args["waited_for"] = list(waits.values())
            if span.category == "coroutine":
                # Coroutines overlap on their thread without nesting, which only async events may do.
                events.append({**event, "ph": "b", "id": index, "args": args})
                events.append({**event, "ph": "e", "id": index, **at(span, span.end_ns)})
            else:
                events.append({**event, "ph": "X", "dur": (span.end_ns - span.start_ns) / 1e3, "args": args})
            for earlier in filter(None, map(tasks.get, waits)):
                if "coroutine" in (earlier.category, span.category):
                    continue  # Perfetto would attach that end to some task on the coroutine's thread
                # An arrow's ends attach to the spans that they lie in, so it starts just inside the earlier.
                arrow = {"name": "waited for", "cat": "dependency", "id": len(spans) + len(events)}
                events.append({**arrow, "ph": "s", **at(earlier, max(earlier.start_ns, earlier.end_ns - 1))})
                events.append({**arrow, "ph": "f", "bp": "e", **at(span, span.start_ns)})
        return {"traceEvents": events, "displayTimeUnit": "ns"}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the trace as JSON."""
        with open(path, "w", encoding="utf-8") as file:
            json.dump(self.trace(), file)

    def table(self, by: Literal["op", "node"] = "op") -> str:
        """Return `rows(by)` as text."""
        rows = self.rows(by)
        titles = ["node", *(row.node for row in rows)], ["op", *(row.op for row in rows)]
        columns = [_padded(column) for column in titles[by == "op" :]]
        head, *labels = map("  ".join, zip(*columns, strict=True))
        lines = [f"{head}  {'kind':<9} {'calls':>8} {'total ms':>11} {'mean us':>11} {'max us':>11}"]
        for label, row in zip(labels, rows, strict=True):
            times = f"{row.total * 1e3:11.3f} {row.total / row.calls * 1e6:11.1f} {row.longest * 1e6:11.1f}"
            lines.append(f"{label}  {row.category:<9} {row.calls:8} {times}")
        return "\n".join(lines)

    def __str__(self) -> str:
        return self.table()


def _padded(names: list[str]) -> list[str]:
    """Return names at one width. One from a model's file may hold a line break, or a terminal's escape."""
    shown = [name if name.isprintable() else repr(name) for name in names]
    width = max(map(len, shown))
    return [name.ljust(width) for name in shown]


def profile() -> Profile:
    """Return a profile to use in a `with` block, at whose end the default engine's tasks are waited for."""
    return Profile()
