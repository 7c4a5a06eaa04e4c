"""Importing Treadle's own modules when they are first needed, since imports are most of a short process."""

import importlib
from types import ModuleType
from typing import Any

from .collector import collector_paused
from .interrupts import interrupts_deferred


def import_module(name: str, package: str | None = None) -> ModuleType:
    """As `importlib`'s. Ctrl-C waits, since NumPy cannot be imported again after it was cut short."""
    with interrupts_deferred(), collector_paused():
        return importlib.import_module(name, package)


class LateModule:
    """Stands for a module that is imported when one of its names is first read. Those must never change.

    Put the import itself under `if TYPE_CHECKING`, where the type checker and the import rules see it.
    """

    def __init__(self, name: str, package: str | None = None) -> None:
        self._place = name, package

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # as tools ask, which look through a module's globals
            raise AttributeError(name)
        setattr(self, name, value := getattr(import_module(*self._place), name))
        return value
