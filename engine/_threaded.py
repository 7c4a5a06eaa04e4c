"""The engine with a pool of worker threads."""

import _thread
import array
import os
import sys
import threading
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from heapq import heappop, heappush
from queue import Empty, SimpleQueue

from treadle.host.cores import usable_cores
from treadle.host.handlers import covering_loops
from treadle.host.waiting import step_aside

from ._arguments import positive
from ._backlog import MAX_PENDING_BYTES
from ._engine import MAX_PENDING
from ._order import end, link_line, wake
from ._plain import QueueingEngine
from ._records import LOCK, NEW, READY, RUNNING, Action, BaseTask, TaskHeap, ThreadState, next_number
from ._running import execute, hand_over
from ._state import LOCAL
from ._waiting import deadline_of, sleep

# Seconds after which a parked worker ends. A task, or an error's traceback, may keep a dropped engine alive.
IDLE = 10.0
# This changes when a task is ready and a worker is in an invitation. One that only waits there should leave.
RECALLS = array.array("q", [0])
# Only speed depends on this, since an extension module can turn the GIL on later.
_HAS_GIL: bool = getattr(sys, "_is_gil_enabled", lambda: True)()
_ROOM_DELAY = 0.002  # seconds for which a pusher may wait for more room than it needs


def recall() -> None:
    """Change `RECALLS`. Adding one without a lock could bring an old value back."""
    RECALLS[0] = next_number()


Wakeups = SimpleQueue[object]


def default_workers() -> int:
    """Return TREADLE_NUM_THREADS, or else the number of cores that this process may use."""
    text = os.environ.get("TREADLE_NUM_THREADS", "").strip()
    if not text:
        return usable_cores()
    if not text.isdecimal() or len(text) > 6 or int(text) < 1:
        raise ValueError(f"TREADLE_NUM_THREADS must be a whole number from 1 to 999999, got {text!r}")
    return int(text)


class ThreadedEngine(QueueingEngine):
    """Runs ready tasks on up to `workers` threads, which start on demand and sleep when idle."""

    _has_pool = True

    def __init__(
        self,
        workers: int | None = None,
        max_pending: int = MAX_PENDING,
        max_pending_bytes: int = MAX_PENDING_BYTES,
    ) -> None:
        self.workers = default_workers() if workers is None else positive("workers", workers)
        self._forget_workers()
        super().__init__(max_pending, max_pending_bytes)

    def _forget_workers(self) -> None:
        # The ready queue. It may hold tasks that were claimed or cancelled since; `_take` drops those.
        self._queue: deque[BaseTask] = deque()  # priority 0, the usual case, which needs no heap
        self._ranked: TaskHeap = []
        self._line: deque[BaseTask] = deque()
        self._invitations: deque[Action] = deque()
        self._threads: dict[threading.Thread, None] = {}
        # What wakes each parked worker. From one queue, each would wait for the one before it to wake.
        self._parked: dict[Wakeups, None] = {}
        self._launching = 0  # workers that are not yet in `_threads`
        self._awake = 0  # workers neither parked nor blocked in a task's wait
        self._seeking = 0  # of those, the ones about to look at the queue
        self._helping = 0  # and the ones in an invitation

    def _enqueue(self, task: BaseTask) -> None:
        if task._priority:
            heappush(self._ranked, (-task._priority, task._number, task))
        else:
            self._queue.append(task)
        if self._awake < self.workers or self._helping:
            self._call_workers()
        task._state = READY

    def _wanted(self) -> int:
        """Return how many workers the tasks call for.

        A line needs one to run it, and another that links it if the first lets go of the GIL.
        """
        ready, line = len(self._queue) + len(self._ranked), self._line
        return ready + min(len(line), 2) - (line[0]._state != NEW) if line else ready

    def _call_workers(self) -> None:
        # A worker that ends a task takes its follower itself, so its helpers may wait for the next replay.
        if self._wanted() > self._seeking:
            if self._helping:
                recall()
            self._wake_workers()
        elif self._invitations:
            self._wake_workers()

    def _wake_workers(self) -> None:
        """Wake a worker for each piece of work that no worker is on its way to, as far as there are any."""
        wanted = self._wanted() + len(self._invitations)
        while wanted > self._seeking and self._awake < self.workers:
            if self._parked:
                self._unpark()
                continue
            name = f"treadle-worker-{len(self._threads) + self._launching}"
            self._launching += 1
            self._awake += 1
            self._seeking += 1
            # Not Thread.start: that waits for the new thread, in which a finalizer may want the lock that is
            # held here, and Ctrl-C during that wait would leave it unknown whether the thread exists.
            try:
                _thread.start_new_thread(self._launch, (name,))
            except RuntimeError as error:
                self._launch_failed(error)
                return

    def _unpark(self) -> None:
        wakeups = next(reversed(self._parked))  # the last to park has the warmest caches
        del self._parked[wakeups]
        self._awake += 1
        self._seeking += 1
        wakeups.put(None)

    def _launch(self, name: str) -> None:
        try:
            threading.Thread(target=_work, args=([self],), name=name, daemon=True).start()
        except RuntimeError as error:
            self._launch_failed(error)

    def _launch_failed(self, error: RuntimeError) -> None:
        """Go on with the workers that there are. With none, the next push tries again."""
        with LOCK:
            self._launching -= 1
            self._awake -= 1
            self._seeking -= 1
            wake(self)
            if not self._awake:
                print(f"treadle: ready tasks have no worker: {error}", file=sys.stderr)

    def _withdraw(self, task: BaseTask) -> None:
        if self._queue and self._queue[-1] is task:
            self._queue.pop()

    def _take(self) -> BaseTask | None:
        """Claim the ready task of the highest priority."""
        queue, ranked, line = self._queue, self._ranked, self._line
        if line and not (queue or ranked) and line[0]._state == NEW:
            line[0]._state = RUNNING
            return line[0]
        if line:
            self._seeking += 1  # so that the first to be ready wakes nobody
            link_line()
            self._seeking -= 1
        while queue or ranked:
            task = heappop(ranked)[-1] if ranked and (not queue or ranked[0][0] < 0) else queue.popleft()
            if task._state == READY:
                task._state = RUNNING
                return task
        return None

    def _join_pool(self) -> None:
        with LOCK:
            self._threads[threading.current_thread()] = None
            self._launching -= 1
            wake(self)

    def _leave_pool(self, parked: Wakeups | None = None) -> bool:
        """Return whether this worker has left. A parked one cannot if it has just been sent a wake-up."""
        with LOCK:
            if parked is not None:
                if parked not in self._parked:
                    return False
                del self._parked[parked]
            self._threads.pop(threading.current_thread(), None)
            return True

    def _work_until_idle(self, me: ThreadState, wakeups: Wakeups) -> bool:
        """Run tasks and invitations while there are any. Return True to park, or False to end the thread."""
        task = invitation = None
        while True:
            # A thread that blocks on the lock gets it while it lacks the GIL. Whoever has the GIL then
            # blocks in turn, and so on at every task. Stepping aside keeps such a convoy from forming.
            while not LOCK.acquire(not _HAS_GIL):
                step_aside()
            try:
                if task is not None:
                    self._seeking += 1  # so that the first follower released wakes nobody
                    if self._line and self._line[0] is task:
                        self._leave_line()
                    end(task)
                elif invitation is not None:
                    self._seeking += 1
                    self._helping -= 1
                self._seeking -= 1
                surplus = self._awake > self.workers  # a replaced worker has come back
                task = None if surplus else self._take()
                is_in_line = bool(self._line)
                invitation = None
                if task is None and not me.deferred:
                    if surplus or not self._invitations:
                        self._awake -= 1
                        if self._closed or len(self._parked) >= self.workers:
                            return False
                        self._parked[wakeups] = None
                        return True
                    invitation = self._invitations.pop()  # the newest is the likeliest to be of use
                    self._helping += 1
            finally:
                LOCK.release()
            if me.deferred:
                hand_over(me)
            if invitation is not None:
                invitation()
            elif task is not None and is_in_line:
                task = self._run_line(task, me)
            elif task is None or not execute(task, me):
                task = None
                with LOCK:
                    self._seeking += 1

    @contextmanager
    def _replaced(self) -> Iterator[None]:
        """Let another thread take this worker's place while its task is blocked."""
        try:
            with LOCK:
                self._awake -= 1
                self._wake_workers()
            yield
        finally:
            with LOCK:
                self._awake += 1

    def _make_way(self) -> None:
        # Left alone, a pusher keeps the GIL for 5 ms. The workers idle that long, and the tasks that pile up
        # fall out of the cache and set off the garbage collector.
        if self._awake and _HAS_GIL:
            step_aside()

    def _wait_for_room(self) -> None:
        # If the pusher came back for each free place, every task would cost a worker a wake-up under LOCK.
        # So while the workers have plenty to do, it lets them do an eighth of that first.
        with LOCK:
            link_line()
            ahead = len(self._queue) // 8
            awaited = self._queue[ahead] if ahead > self.workers else None
        if awaited is not None:
            sleep(awaited, awaited._has_ended, deadline_of(_ROOM_DELAY))
        super()._wait_for_room()

    def _may_run_on(self, thread: ThreadState) -> bool:
        return thread.pool is self

    def _invite(self, fn: Action, count: int) -> int:
        with LOCK:
            # A worker still on its way out of the last invitation counts as free. It often is, between two
            # replays in a row, since it needs the GIL that the inviter holds.
            busy = self._awake - self._seeking - self._helping + len(self._calls)
            free = self.workers - busy - self._wanted()
            count = min(count, free, 2 * self.workers - len(self._invitations))
            if count <= 0 or self._closed:
                return 0
            self._invitations.extend([fn] * count)
            self._wake_workers()
        return count

    @covering_loops
    def _stop_workers(self) -> None:
        recall()
        sleep(self, lambda: not self._launching)
        with LOCK:
            threads = list(self._threads)
            while self._parked:
                self._unpark()
        for thread in threads:
            if thread is not threading.current_thread():
                thread.join()

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.workers, self.max_pending, self.max_pending_bytes)

    def __repr__(self) -> str:
        return f"ThreadedEngine(workers={self.workers}, max_pending={self.max_pending})"


def _work(handed: list[ThreadedEngine]) -> None:
    """Be a worker. A parked one refers to its engine only weakly, so an engine that is dropped goes away."""
    me, engine = LOCAL.me, handed.pop()
    wakeups: Wakeups = SimpleQueue()
    reference = weakref.ref(engine, wakeups.put)
    engine._join_pool()
    woken = True
    while True:
        me.pool = engine
        if woken and not engine._work_until_idle(me, wakeups):
            engine._leave_pool()
            return
        if not woken and engine._leave_pool(parked=wakeups):
            return
        me.pool = None
        del engine
        try:
            wakeups.get(timeout=IDLE)
            woken = True
        except Empty:
            woken = False
        if (alive := reference()) is None:
            return
        engine = alive
        del alive
