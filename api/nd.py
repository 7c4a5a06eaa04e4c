"""Run ops one at a time. Each pushes a task and returns an NDArray at once."""

import typing as _typing
from typing import Any as _Any

from treadle.executor import NDArray as NDArray
from treadle.executor import array as array
from treadle.executor import asarray as asarray
from treadle.executor import from_dlpack as from_dlpack
from treadle.executor import full as full
from treadle.executor import ones as ones
from treadle.executor import zeros as zeros
from treadle.ops._functions import *  # noqa: F403
from treadle.ops._internal import registered as _registered

if not _typing.TYPE_CHECKING:  # a checker would let any misspelt name through

    def __getattr__(name: str) -> _Any:
        if name not in _registered:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return _registered[name]
