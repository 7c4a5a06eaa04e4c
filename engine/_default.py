"""Which engine is the default."""

# Threads and tasks name their engine as a BaseEngine, which is always an Engine.
# mypy: disable-error-code=return-value

import os

from . import _blocks
from ._blocks import OPEN
from ._engine import Engine
from ._naive import NaiveEngine
from ._records import LOCK
from ._state import LOCAL
from ._threaded import ThreadedEngine

_KINDS: dict[str, type[Engine]] = {
    "threaded": ThreadedEngine,
    "naive": NaiveEngine,
    "NaiveEngine": NaiveEngine,
    "ThreadedEngine": ThreadedEngine,
    "ThreadedEnginePerDevice": ThreadedEngine,
}


def get() -> Engine:
    """Return the default engine.

    That is the first of: this thread's innermost `with engine:` block, the running task's engine, another
    thread's latest block, and the engine that the environment asks for, made on first use.
    """
    me = LOCAL.me
    if me.engines:
        return me.engines[-1]
    if me.task is not None:
        return me.task._engine
    default = _blocks.default
    if not OPEN and default is not None and not default._closed:
        return default
    with LOCK:
        if (engine := _blocks.borrow()) is None:
            if _blocks.default is None or _blocks.default._closed:
                _blocks.default = _kind_from_environment()()
            engine = _blocks.default
        assert isinstance(engine, Engine)
        engine._next_default = get
        return engine


def _kind_from_environment() -> type[Engine]:
    for variable in ("TREADLE_ENGINE", "MXNET_ENGINE_TYPE"):
        value = os.environ.get(variable, "").strip()
        if not value:
            continue
        for name, kind in _KINDS.items():
            if name.lower() == value.lower():
                return kind
        raise ValueError(f"{variable} must be one of {', '.join(_KINDS)}; got {value!r}")
    return ThreadedEngine
