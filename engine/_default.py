"""Which engine is the default."""

import os

from ._engine import ENTERED, Engine
from ._naive import NaiveEngine
from ._state import LOCAL, LOCK
from ._threaded import ThreadedEngine

_KINDS: dict[str, type[Engine]] = {
    "threaded": ThreadedEngine,
    "naive": NaiveEngine,
    "NaiveEngine": NaiveEngine,
    "ThreadedEngine": ThreadedEngine,
    "ThreadedEnginePerDevice": ThreadedEngine,
}

_default: Engine | None = None


def get() -> Engine:
    """Return the default engine.

    That is the first of: this thread's innermost `with engine:` block, the running task's engine, another
    thread's latest block, and the engine that the environment asks for, made on first use.
    """
    global _default
    me = LOCAL.me
    if me.engines:
        return me.engines[-1]
    if me.task is not None:
        return me.task._engine
    if not ENTERED and _default is not None and not _default._closed:
        return _default
    with LOCK:
        if ENTERED:
            return ENTERED[-1][0]
        if _default is None or _default._closed:
            _default = _kind_from_environment()()
        return _default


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
