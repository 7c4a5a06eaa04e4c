"""Errors: how one travels with the data, and how it names the line that pushed its task."""

from __future__ import annotations

from types import CodeType
from typing import TYPE_CHECKING

from ._state import LOCK

if TYPE_CHECKING:
    from ._engine import Engine
    from ._task import Task


class DeadlockError(RuntimeError):
    """A wait could never end, because what it waits for is waiting for the waiter."""


class Failure:
    """One error, shared by the task that raised it and by every variable and task that it reaches."""

    __slots__ = ("_engine", "_traceback", "error")

    def __init__(self, error: BaseException, engine: Engine | None = None) -> None:
        self.error = error
        self._traceback = error.__traceback__
        self._engine = engine  # the engine that lists it as unseen

    def see(self) -> BaseException:
        """Return the error for raising; from now on it counts as seen."""
        with LOCK:
            if self._engine is not None:
                self._engine._unseen.pop(self, None)
                self._engine = None
        # Each raise lengthens an exception's traceback, so each starts from the original one.
        return self.error.with_traceback(self._traceback)


def record(task: Task, error: BaseException) -> Failure:
    """Note on `error` where `task` was pushed, and list it as unseen."""
    if task._code is not None:
        note = f"in task {task._describe()}"
        notes = vars(error).setdefault("__notes__", [])  # add_note fails on a frozen dataclass
        if isinstance(notes, list) and note not in notes:
            notes.append(note)
    failure = Failure(error, task._engine)
    with LOCK:
        task._engine._unseen[failure] = task._number
    return failure


def take_unseen(engine: Engine) -> list[BaseException]:
    """Return the errors that nobody has seen, in the order their tasks were pushed, and mark them seen."""
    with LOCK:
        failures = sorted(engine._unseen, key=engine._unseen.__getitem__)
        return [failure.see() for failure in failures]


class _Inside(dict[object, bool]):
    def __missing__(self, module: object) -> bool:
        self[module] = inside = str(module).partition(".")[0] == "treadle"
        return inside


INSIDE_TREADLE = _Inside()  # by module name: the source folders do not share a path


def locate(code: CodeType, offset: int) -> str:
    """Format the place of a bytecode offset. A push keeps only these two, since finding the line is slow."""
    lines = (line for start, end, line in code.co_lines() if start <= offset < end)
    return f"{code.co_filename}:{next(lines, None) or code.co_firstlineno} in {code.co_name}"
