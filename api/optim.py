"""Optimisers that update an executor's arguments in place."""

from treadle.executor.optimizers import SGD, Adam

__all__ = ["SGD", "Adam"]
