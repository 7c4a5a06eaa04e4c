"""The generator's state: a seed, and a count of the runs that drew from it."""

import contextlib
import itertools
import operator
import os
from collections.abc import Iterator
from contextvars import ContextVar

import numpy as np


class _Stream:
    def __init__(self, seed: int | None) -> None:
        self.seeded = seed is not None
        self.key = int(np.random.SeedSequence(seed).generate_state(1, np.uint64)[0])
        self.runs = itertools.count()


_current: list[_Stream] = []
_given: ContextVar[np.ndarray | None] = ContextVar("key", default=None)


def seed(seed: int | None = None) -> None:
    """Start the generator afresh. Work already pushed keeps its numbers.

    The same seed and the same order of calls give the same numbers on either engine and any threads.
    """
    if seed is not None and operator.index(seed) < 0:
        raise ValueError(f"expected a seed that is not negative, got {seed}")
    _current[:] = [_Stream(seed)]


def next_key() -> np.ndarray:
    """Return the two words that set one run's numbers apart from all others'."""
    if (key := _given.get()) is not None:
        return key
    if not _current:
        seed()
    stream = _current[0]
    return np.array([stream.key, next(stream.runs)], np.uint64)


@contextlib.contextmanager
def drawing_with(key: np.ndarray | None) -> Iterator[None]:
    """Have the run that is pushed inside draw with a key that another process took from `next_key`."""
    token = _given.set(key)
    try:
        yield
    finally:
        _given.reset(token)


def _after_fork() -> None:
    if _current and not _current[0].seeded:
        _current.clear()


os.register_at_fork(after_in_child=_after_fork)
