"""A cache that keeps what was used lately."""

from collections import deque
from collections.abc import Hashable
from typing import Any, Generic, TypeVar

from treadle.host.handlers import covering_loops

T = TypeVar("T")


class Recent(Generic[T]):
    """At most `size` items. Threads may share it, and it has no lock for a fork to copy.

    The oldest goes first, but one that has been used since it last came up gets a second chance. This is no
    OrderedDict, since moving a key of that is several steps, between which another thread may come.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self._entries: dict[Hashable, list[Any]] = {}  # the item, and whether it has been used
        self._keys: deque[Hashable] = deque()  # the oldest first

    def get(self, key: Hashable) -> T | None:
        """Return the item, which counts as a use, or None."""
        if (entry := self._entries.get(key)) is None:
            return None
        entry[1] = True
        return entry[0]

    @covering_loops
    def put(self, key: Hashable, item: T) -> None:
        """Keep an item, in the place of one that has gone unused."""
        entries, keys = self._entries, self._keys
        if (entry := entries.get(key)) is not None:
            entry[:] = item, True
            return
        try:
            entries[key] = [item, False]
            while len(entries) > self.size:
                if (entry := entries.get(oldest := keys.popleft())) is not None and entry[1]:
                    entry[1] = False
                    keys.append(oldest)
                else:
                    entries.pop(oldest, None)
        except IndexError:  # other threads are dropping items too
            pass
        finally:
            keys.append(key)

    def __len__(self) -> int:
        return len(self._entries)
