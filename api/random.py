"""Seeded random numbers."""

from treadle.executor import seed

__all__ = ["seed"]
