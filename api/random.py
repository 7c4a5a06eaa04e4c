"""Seeded random numbers. The functions that draw are those of `td.nd`."""

from treadle.executor.random import get_state, seed, set_state
from treadle.nd import multinomial, normal, uniform

__all__ = ["get_state", "multinomial", "normal", "seed", "set_state", "uniform"]
