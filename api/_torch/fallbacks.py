"""The ops that `torch.compile` has left to torch."""

import collections
from collections.abc import Iterable

_counts: collections.Counter[str] = collections.Counter()


def record(ops: Iterable[str]) -> None:
    _counts.update(ops)


def torch_fallbacks(clear: bool = False) -> dict[str, int]:
    """Return the ops that torch runs in the graphs compiled so far, with the number of nodes of each.

    A backward graph is compiled when it first runs. With `clear`, the counts then start again.
    """
    counts = dict(_counts.most_common())
    if clear:
        _counts.clear()
    return counts
