"""Errors: how one travels with the data, and how it names the line that pushed its task."""

from __future__ import annotations

from collections.abc import Callable
from types import CodeType
from typing import TYPE_CHECKING

from ._state import LOCK

if TYPE_CHECKING:
    from ._task import Task


MAX_LISTED = 10  # tasks or errors that one message names


class DeadlockError(RuntimeError):
    """A wait could never end, because what it waits for is waiting for the waiter."""


class Failure:
    """One error, shared by the task that raised it and by every variable and task that it reaches."""

    __slots__ = ("_traceback", "error")

    def __init__(self, error: BaseException) -> None:
        self.error = error
        self._traceback = error.__traceback__

    def see(self) -> BaseException:
        """Return the error for raising; from now on it counts as seen."""
        with LOCK:
            NOTICED.pop(self, None)
            UNSEEN.pop(self, None)
        # Each raise lengthens an exception's traceback, so each starts from the original one.
        return self.error.with_traceback(self._traceback)


# The errors that nobody has been given yet, each with its task. The engine does not keep them itself, or they
# would be lost with one that is dropped before exit.
UNSEEN: dict[Failure, Task] = {}
NOTICED: dict[Failure, None] = {}  # those of them that made a variable miss an update: see `_recovery`


def record(task: Task, error: BaseException) -> Failure:
    """Note on `error` where `task` was pushed, and list it as unseen."""
    if task._code is not None:
        note = f"in task {task._describe()}"
        notes = vars(error).setdefault("__notes__", [])  # add_note fails on a frozen dataclass
        if isinstance(notes, list) and note not in notes:
            notes.append(note)
    failure = Failure(error)
    with LOCK:
        UNSEEN[failure] = task
    return failure


def take_unseen(wanted: Callable[[Task], bool]) -> list[BaseException]:
    """Return the wanted tasks' errors that nobody has seen, in push order, and mark them seen."""
    with LOCK:
        numbers = {failure: task._number for failure, task in UNSEEN.items() if wanted(task)}
        return [failure.see() for failure in sorted(numbers, key=numbers.__getitem__)]


def raise_together(errors: list[BaseException]) -> None:
    """Raise the first error, if there is any, with the others in its notes."""
    if not errors:
        return
    first, *others = errors
    for error in others[:MAX_LISTED]:
        where = "".join(f" ({note})" for note in getattr(error, "__notes__", [])[-1:])
        first.add_note(f"also failed: {error!r}{where}")
    if len(others) > MAX_LISTED:
        first.add_note(f"and {len(others) - MAX_LISTED} more tasks failed")
    raise first


class _Inside(dict[object, bool]):
    def __missing__(self, module: object) -> bool:
        self[module] = inside = str(module).partition(".")[0] == "treadle"
        return inside


INSIDE_TREADLE = _Inside()  # by module name: the source folders do not share a path


def locate(code: CodeType, offset: int) -> str:
    """Format the place of a bytecode offset. A push keeps only these two, since finding the line is slow."""
    lines = (line for start, end, line in code.co_lines() if start <= offset < end)
    return f"{code.co_filename}:{next(lines, None) or code.co_firstlineno} in {code.co_name}"
