"""Optimisers that update an executor's arguments in place."""

from treadle.executor.optimizers import SGD, Adam, AdamW

__all__ = ["SGD", "Adam", "AdamW"]
