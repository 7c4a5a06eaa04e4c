"""The dependency engine: push functions with the variables that they read and write, and it orders them.

To read the source, start with `_order` (the graph), then `_engine` (the contract) and `_threaded` (the pool).
"""

from concurrent.futures import CancelledError

from . import _process
from ._backlog import MemoryVar as _MemoryVar  # noqa: F401
from ._default import get
from ._engine import Engine, Operator, Statistics
from ._errors import DeadlockError
from ._locks import ProcessLock as _ProcessLock  # noqa: F401
from ._naive import NaiveEngine
from ._profile import Profile, profile
from ._profile import profiling as _profiling  # noqa: F401
from ._recovery import Recovery as _Recovery  # noqa: F401
from ._state import current_task as _current_task  # noqa: F401
from ._state import held as _held  # noqa: F401
from ._state import holds as _holds  # noqa: F401
from ._state import is_inner as _is_inner  # noqa: F401
from ._task import Task
from ._threaded import ThreadedEngine
from ._var import Var
from ._waiting import aside as _aside  # noqa: F401

__all__ = [
    "CancelledError",
    "DeadlockError",
    "Engine",
    "NaiveEngine",
    "Operator",
    "Profile",
    "Statistics",
    "Task",
    "ThreadedEngine",
    "Var",
    "get",
    "profile",
]

_process.install()
