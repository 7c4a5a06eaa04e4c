"""The ops, by family. `register` adds one of your own; nothing else here is public."""

import importlib
import pathlib

from . import compat, control, functions  # noqa: F401 (importing them defines the ops)
from .user import register

for _path in sorted(pathlib.Path(__file__).parent.glob("gradients_*.py")):
    importlib.import_module(f"{__name__}.{_path.stem}")

__all__ = ["register"]
