"""Optimisers that update an executor's arguments in place."""

from treadle.executor import SGD, Adam

__all__ = ["SGD", "Adam"]
