"""Errors that skip an update without ruining what it was to update.

A failed variable normally fails everything that is done with it afterwards. That is right for a result which
was never made, but a bad batch would then leave a model's weights failed for good, although nothing touched
them. So a task may name variables that it only updates. If it does not run they stay valid, and carry a
notice of the error in its place. Notices travel with the data as errors do, but stop no task. The first
blocking read that meets one raises its error, unless somebody has seen that already.
"""

from collections.abc import Iterable

from treadle.host.handlers import covering_loops

from ._errors import MAX_LISTED, raise_together
from ._parts import Part
from ._records import LOCK, NOTICED, UNSEEN, BaseTask, Failure, Recovery, Var, Vars


class Contained(Failure):
    """An error as it is passed on by a task that contains it."""

    __slots__ = ("cause",)

    def __init__(self, cause: Failure) -> None:
        self.error, self.cause = cause.error, cause

    def see(self) -> BaseException:
        return self.cause.see()


def after_raising(recovery: Recovery) -> Recovery:
    """Return what still holds once a task's own function has raised."""
    return recovery if recovery.rolls_back else recovery._replace(updates=())


def drop_recovery(task: BaseTask) -> None:
    """Let nothing survive of what a task writes, which may be half done."""
    if task._recovery is not None:
        task._recovery = None


def recover(recovery: Recovery | None, failure: Failure) -> tuple[Failure, Vars]:
    """Under LOCK, return the failure that a task leaves on its writes, and those of them that are spared."""
    if recovery is None or not (recovery.contains or isinstance(failure, Contained)):
        return failure, ()
    if not isinstance(failure, Contained):
        failure = Contained(failure)
    if failure.cause in UNSEEN:
        NOTICED[failure.cause] = None
        _add_notices(recovery.updates, [failure.cause])
    return failure, recovery.updates


def pass_on_errors(task: BaseTask) -> None:
    """Under LOCK, give what a task wrote its failure, and the notices of what it was made from."""
    if task._failure is not None:
        failure, spared = recover(task._recovery, task._failure)
        for var in task._writes:
            if var not in spared:
                var._is_plain, var._failure = False, failure
    if not NOTICED:
        return
    for var in task._overwrites:
        if task._failure is None and var not in task._reads and type(var) is not Part:
            var._notices = ()
    if notices := [notice for var in task._reads + task._writes for notice in var._notices]:
        _add_notices(task._writes, notices)


def _add_notices(variables: Iterable[Var], notices: list[Failure]) -> None:
    for var in variables:
        unseen = {notice: None for notice in (*var._notices, *notices) if notice in NOTICED}
        var._notices = tuple(unseen)[:MAX_LISTED]


@covering_loops
def raise_notices(variables: Iterable[Var]) -> None:
    """Raise the error that made these variables miss an update, if nobody has seen it."""
    with LOCK:
        unseen = {notice: None for var in variables for notice in var._notices if notice in NOTICED}
        errors = [notice.see() for notice in unseen]
    raise_together(errors)
