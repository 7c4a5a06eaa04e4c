"""The ops, by family. `register` adds one of your own; nothing else here is public."""

from . import compat, functions  # noqa: F401 (importing them defines the ops)
from .user import register

__all__ = ["register"]
