"""Seeded random numbers. The functions that draw are those of `td.nd`."""

from treadle.executor.random import seed
from treadle.nd import multinomial, normal, uniform

__all__ = ["multinomial", "normal", "seed", "uniform"]
