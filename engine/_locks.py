"""A lock for the layers above that a fork cannot leave held."""

import os
import threading


class ProcessLock:
    """Gives each process a lock of its own: `with lock():`.

    A child would otherwise inherit a lock that a thread of its parent holds, and which nobody can release.
    What it guards must be sound at every moment, since the child may find it half way through an update.
    """

    def __init__(self) -> None:
        self._locks: dict[int, threading.RLock] = {}

    def __call__(self) -> "threading.RLock":
        return self._locks.get(os.getpid()) or self._locks.setdefault(os.getpid(), threading.RLock())
