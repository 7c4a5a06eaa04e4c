"""The engine without workers."""

from heapq import heappush

from ._engine import Engine
from ._records import LOCK, READY, BaseTask
from ._running import hand_over, run_deferred
from ._state import LOCAL
from ._task import Task


class NaiveEngine(Engine):
    """Runs each task on the thread that pushes it, before `push` returns.

    A task that cannot run yet, because it was pushed from inside another or follows an unfinished one, is
    deferred: the thread that ends that other task runs it.
    """

    def _admit(self, task: Task) -> Task:
        me = LOCAL.me
        try:
            Engine._admit(self, task)
            if not LOCK._is_owned():
                run_deferred(me)
        except BaseException:
            if me.task is None:
                hand_over(me)
            raise
        return task

    def _enqueue(self, task: BaseTask) -> None:
        heappush(LOCAL.me.deferred, (-task._priority, task._number, task))
        task._state = READY

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.max_pending, self.max_pending_bytes)

    def __repr__(self) -> str:
        return "NaiveEngine()"
