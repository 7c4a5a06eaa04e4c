"""Variables: the tokens by which tasks are ordered."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from ._state import holds

if TYPE_CHECKING:
    from ._errors import Failure
    from ._task import Task


class Var:
    """Stands for something that tasks read and write. It holds no data and belongs to no engine."""

    __slots__ = (
        "__weakref__",
        "_deleted",
        "_ended_by",
        "_failure",
        "_notices",
        "_readers",
        "_version",
        "_writer",
        "name",
    )

    def __init__(self, name: str | None = None) -> None:
        self.name = name
        self._version = 0
        self._writer: Task | None = None  # the last write pushed, until it ends
        self._readers: dict[Task, None] = {}  # the reads pushed after that write, until each ends
        self._ended_by = -1  # the number of the last write that ended
        self._failure: Failure | None = None
        self._notices: tuple[Failure, ...] = ()  # errors that made it miss an update
        self._deleted = False

    @property
    def version(self) -> int:
        """The number of writes that have ended, however they ended."""
        return self._version

    @property
    def _last_write(self) -> int:
        """The number of the last write that comes before the running code, whether or not it has ended."""
        writer = self._writer
        return self._ended_by if writer is None or holds(self) else writer._number

    def __reduce__(self) -> tuple[Any, ...]:
        return Var, (self.name,), (None, {"_version": self._version})  # a copy has none of the tasks

    def __repr__(self) -> str:
        name = "" if self.name is None else f" {self.name!r}"
        failed = "" if self._failure is None else ", failed"
        return f"<Var{name}, version {self._version}{failed}>"


def as_var(item: Any) -> Var:
    """Return `item` if it is a variable, or else the variable that it stands for."""
    var = item if type(item) is Var else getattr(item, "_var", item)
    if not isinstance(var, Var):
        raise TypeError(
            f"expected a variable from new_var() or an NDArray, got {type(item).__name__}"
            + ("; wrap a NumPy array with treadle.asarray" if hasattr(item, "__array_interface__") else "")
        )
    return var


def _variables(items: Iterable[Any], argument: str) -> tuple[Var, ...]:
    # An array is iterable too, but its rows are not what the caller meant.
    if type(items) not in (list, tuple) and (hasattr(items, "_var") or not isinstance(items, Iterable)):
        raise TypeError(f"{argument} must be a list of variables or arrays, got {type(items).__name__}")
    found = tuple(map(as_var, items))
    for var in found:
        if var._deleted:
            raise ValueError(f"{argument} lists {var!r}, which has been deleted")
    return found


def accesses(reads: Iterable[Any], writes: Iterable[Any]) -> tuple[tuple[Var, ...], tuple[Var, ...]]:
    """Check a task's lists and return them as variables. Repeats can stay: the graph counts each once."""
    if (type(reads) is list or type(reads) is tuple) and (type(writes) is list or type(writes) is tuple):
        read, written = tuple(reads), tuple(writes)
        for item in read + written:
            if type(item) is not Var or item._deleted:
                break
        else:
            return read, written
    return _variables(reads, "reads"), _variables(writes, "writes")
