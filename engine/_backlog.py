"""The bound on the memory that pending tasks keep alive.

A variable may stand for so many bytes. They count against an engine while the variable has a pending task and
was made after the engine's oldest pending task was pushed. Older memory, such as a model's weights, would be
there however far the pusher ran ahead, so updating it in place never waits.

Only pushers keep this account, so ending a task costs nothing. The total is therefore too high until it is
counted again, which happens when it reaches the bound.
"""

import array
import weakref
from collections.abc import Iterator

from treadle.host.handlers import covering_loops

from ._errors import DeadlockError
from ._order import readers_of, upstream, writers_of
from ._parts import whole_of
from ._records import ENDED, LOCK, RUNNING, BaseTask, ThreadState, Var, Vars, next_number
from ._state import LOCAL
from ._task import Work
from ._waiting import deadline_of, wait, wait_async

MAX_PENDING_BYTES = 64 * 2**20
SMALLEST = 4096  # bytes: `max_pending` is bound enough for less
_MOST_COUNTED = 2**30
_PATIENCE = 0.5  # seconds between looks at work that a pusher is waiting for

# When the latest variable that counts was made, on the clock that numbers tasks
LAST_MADE = array.array("q", [-1])
# This grows by the bytes of each such variable, and the layer above winds it back.
BYTES_MADE = array.array("q", [0])


class MemoryVar(Var):
    """A variable that stands for a block of memory."""

    __slots__ = ("made", "nbytes", "owner", "shared")
    # The same slots, for the layers above
    idle: bool = vars(Var)["_idle"]
    writes: int = vars(Var)["_version"]
    last_write: int = vars(Var)["_ended_by"]
    readers: object = vars(Var)["_readers"]

    def __init__(self, nbytes: int) -> None:
        Var.__init__(self)
        self.nbytes = nbytes
        self.shared = False  # whether code that holds no variable can write the memory
        self.owner: weakref.ref[object] | None = None  # the array that the memory was made for
        if nbytes < SMALLEST:
            self.made = -1
        else:
            self.made = LAST_MADE[0] = next_number()
            BYTES_MADE[0] += min(nbytes, _MOST_COUNTED)

    def count_writes(self, count: int) -> None:
        """Move the version on for writes that took no task. Hold LOCK if a task may have the variable."""
        self._version += count


def _last_task(var: Var) -> BaseTask | None:
    if var._parts is None:
        return next(reversed(var._readers), var._writer)
    return max(writers_of(var) + readers_of(var), key=lambda task: task._number, default=None)


class Backlog:
    """One engine's account. A thread waits only for work that it pushed itself, so it cannot be starved."""

    def __init__(self, pending: dict[BaseTask, None]) -> None:
        self._pending = pending
        self._pushers: dict[MemoryVar, ThreadState] = {}  # the variables that count, oldest first
        self._total = 0
        self.horizon = -1  # no variable that was made before this counts
        # While a user's task holds everything up, the bound is raised by `_allowance`.
        self._holdup: BaseTask | None = None
        self._allowance = 0

    def admit(self, variables: Vars, limit: int) -> None:
        """Wait until there is room for a task on these variables, and count them."""
        if new := self._uncounted(variables):
            for task in self._awaited(variables, limit):
                try:
                    wait(task, task._has_ended, deadline_of(_PATIENCE))
                except DeadlockError:
                    self._allow_more(task, limit)
            self._count(new)

    async def admit_async(self, variables: Vars, limit: int) -> None:
        """As `admit`, without blocking the event loop."""
        if new := self._uncounted(variables):
            for task in self._awaited(variables, limit):
                try:
                    await wait_async(task, task._has_ended, deadline_of(_PATIENCE))
                except DeadlockError:
                    self._allow_more(task, limit)
            self._count(new)

    @covering_loops
    def _uncounted(self, variables: Vars) -> list[MemoryVar]:
        with LOCK:
            if not self._pending:
                self._pushers, self._total, self._holdup, self._allowance = {}, 0, None, 0
                self.horizon = next_number()
                return []
            self.horizon = horizon = next(iter(self._pending))._number
            wholes = map(whole_of, variables)
            young = [var for var in wholes if isinstance(var, MemoryVar) and var.made > horizon]
            return [var for var in young if var not in self._pushers]

    def _count(self, variables: list[MemoryVar]) -> None:
        with LOCK:
            self._pushers.update(dict.fromkeys(variables, LOCAL.me))
            self._total += sum(var.nbytes for var in set(variables))

    def _recount(self) -> None:
        self.horizon = next(iter(self._pending))._number if self._pending else next_number()
        self._pushers = {
            var: pusher
            for var, pusher in self._pushers.items()
            if var.made > self.horizon and _last_task(var) is not None
        }
        self._total = sum(var.nbytes for var in self._pushers)
        if self._holdup is not None and self._holdup._state == ENDED:
            self._holdup, self._allowance = None, 0

    @covering_loops
    def _awaited(self, variables: Vars, limit: int) -> Iterator[BaseTask]:
        """Yield tasks to wait a while for, until there is room."""
        if self._total < limit:
            return
        me, last_look, operands = LOCAL.me, None, set(map(whole_of, variables))
        while True:
            with LOCK:
                self._recount()
                # The new task's own operands stay alive whether or not it waits.
                others = [var for var in self._pushers if var not in operands]
                own = [var for var in others if self._pushers[var] is me]
                # Stopping well short of the bound keeps recounts, and wake-ups, rare.
                if not own or 4 * sum(var.nbytes for var in others) < 3 * (limit + self._allowance):
                    return
                task = _last_task(own[(len(own) - 1) // 2])
                assert task is not None
            yield task
            with LOCK:
                look = None if task._state == ENDED else self._stall(task)
                if look is not None and look == last_look:
                    self._allow_more(task, limit)
                    look = None
                last_look = look

    def _stall(self, task: BaseTask) -> list[BaseTask] | None:
        """Return what must end before `task` does, unless an op is working towards that."""
        needed = upstream(task)
        running = [each for each in needed if each._state == RUNNING]
        running = running or [each for each in self._pending if each._state == RUNNING]
        return None if any(isinstance(each, Work) and each._host is None for each in running) else needed

    def _allow_more(self, task: BaseTask, limit: int) -> None:
        """Let the pusher go on a little: the user's task that holds this one up may be waiting for it."""
        with LOCK:
            self._holdup = next((each for each in upstream(task) if each._state == RUNNING), task)
            self._allowance += max([limit, SMALLEST, *(var.nbytes for var in self._pushers)])
