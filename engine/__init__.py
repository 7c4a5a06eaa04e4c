"""The dependency engine: push functions with the variables that they read and write, and it orders them.

To read the source, start with `_records` (the data) and `_order` (the graph), then `_engine` (the contract)
and `_threaded` (the pool). Treadle's other layers use only the names here, `aio` and `lowlevel`.
"""

from concurrent.futures import CancelledError

from . import _process
from ._default import get
from ._engine import Engine, Operator, Statistics
from ._errors import DeadlockError
from ._naive import NaiveEngine
from ._profile import Profile, profile
from ._records import Var
from ._task import Task
from ._threaded import ThreadedEngine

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
