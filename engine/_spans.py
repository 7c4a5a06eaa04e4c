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
    task: int  # its number, if the span is a whole task or coroutine, and otherwise -1


class Recorder:
    """Collects one profile's spans. `Recorder.active` is that of the open profile, or None."""

    active: "ClassVar[Recorder | None]" = None

    def __init__(self) -> None:
        self.spans: list[Span] = []
        self.thread_names: dict[int, str] = {}
        self.waits: dict[int, dict[int, str]] = {}  # by task, the numbers and names of those that it followed

    def record(
        self, name: str, start_ns: int, end_ns: int, thread: int, category: str = "step", op: str = "",
        task: int = -1,
    ) -> None:  # fmt: skip
        """Add a span for the thread with that `threading.get_ident()`. Safe from any thread."""
        if thread not in self.thread_names:
            names = {each.ident: each.name for each in threading.enumerate()}
            self.thread_names[thread] = names.get(thread, f"thread {thread}")
        self.spans.append(Span(name, int(start_ns), int(end_ns), int(thread), category, op or name, task))
