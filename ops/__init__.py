"""`register` adds an op of your own. The layers above import the rest from `treadle.ops._internal`."""

from . import _internal  # noqa: F401 (it defines the built-in ops)
from ._user import register

__all__ = ["register"]
