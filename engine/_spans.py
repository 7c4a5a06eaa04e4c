"""Recording what each thread spends its time on, while a profile is open."""

import threading
from typing import ClassVar, NamedTuple


class Span(NamedTuple):
    """A stretch of one thread's time, in nanoseconds of `time.perf_counter_ns()`."""

    name: str
    start_ns: int
    end_ns: int
    thread_id: int
    category: str  # "task", "step" (inside a task) or "coroutine"
    op: str


class Recorder:
    """Collects one profile's spans. `Recorder.active` is that of the open profile, or None."""

    active: "ClassVar[Recorder | None]" = None

    def __init__(self) -> None:
        self.spans: list[Span] = []
        self.thread_names: dict[int, str] = {}

    def record(
        self, name: str, start_ns: int, end_ns: int, thread: int, category: str = "step", op: str = ""
    ) -> None:
        """Add a span for the thread with that `threading.get_ident()`. Safe from any thread."""
        if thread not in self.thread_names:
            names = {each.ident: each.name for each in threading.enumerate()}
            self.thread_names[thread] = names.get(thread, f"thread {thread}")
        self.spans.append(Span(name, int(start_ns), int(end_ns), int(thread), category, op or name))
