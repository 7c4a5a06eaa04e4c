"""Run ops one at a time. Each pushes a task and returns an NDArray at once."""

from typing import Any as _Any

from treadle.executor import NDArray, array, asarray, from_dlpack, full, ones, zeros  # noqa: F401
from treadle.ops import registered as _registered
from treadle.ops.functions import *  # noqa: F403


def __getattr__(name: str) -> _Any:
    if name not in _registered:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _registered[name]
