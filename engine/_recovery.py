"""Errors that skip an update without ruining what it was to update.

A failed variable normally fails everything that is done with it afterwards. That is right for a result which
was never made, but a bad batch would then leave a model's weights failed for good, although nothing touched
them. So a task may name variables that it only updates. If it does not run they stay valid, and carry a
notice of the error in its place. Notices travel with the data as errors do, but stop no task. The first
blocking read that meets one raises its error, unless somebody has seen that already.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

from ._errors import MAX_LISTED, NOTICED, UNSEEN, Failure, raise_together
from ._state import LOCK

if TYPE_CHECKING:
    from ._task import Task
    from ._var import Var


class Recovery(NamedTuple):
    """What survives when a task does not run to its end.

    Attributes:
        updates: The writes that hold valid values before the task, as opposed to its new results.
        contains: They survive whichever error skips the task, and so do the `updates` of the tasks that the
            error goes on to skip. Without this they survive only an error that another task has contained.
        rolls_back: The task's function leaves them as they were if it raises.
    """

    updates: tuple[Var, ...]
    contains: bool = False
    rolls_back: bool = False


class Contained(Failure):
    """An error as it is passed on by a task that contains it."""

    __slots__ = ("cause",)

    def __init__(self, cause: Failure) -> None:
        self.error, self.cause = cause.error, cause

    def see(self) -> BaseException:
        return self.cause.see()


def after_raising(recovery: Recovery | None) -> Recovery | None:
    """Return what still holds once a task's own function has raised."""
    return recovery if recovery is None or recovery.rolls_back else recovery._replace(updates=())


def recover(recovery: Recovery, failure: Failure) -> tuple[Failure, tuple[Var, ...]]:
    """Under LOCK, return the failure that a task leaves on its writes, and those of them that are spared."""
    if not isinstance(failure, Contained):
        if not recovery.contains:
            return failure, ()
        failure = Contained(failure)
    if failure.cause in UNSEEN:
        NOTICED[failure.cause] = None
        _add_notices(recovery.updates, [failure.cause])
    return failure, recovery.updates


def pass_on_notices(task: Task) -> None:
    """Under LOCK, give what a task wrote the notices of what it was made from."""
    for var in task._overwrites:
        if task._failure is None and var not in task._reads:
            var._notices = ()
    if notices := [notice for var in task._reads + task._writes for notice in var._notices]:
        _add_notices(task._writes, notices)


def _add_notices(variables: Iterable[Var], notices: list[Failure]) -> None:
    for var in variables:
        unseen = {notice: None for notice in (*var._notices, *notices) if notice in NOTICED}
        var._notices = tuple(unseen)[:MAX_LISTED]


def raise_notices(variables: Iterable[Var]) -> None:
    """Raise the error that made these variables miss an update, if nobody has seen it."""
    with LOCK:
        unseen = {notice: None for var in variables for notice in var._notices if notice in NOTICED}
        errors = [notice.see() for notice in unseen]
    raise_together(errors)
