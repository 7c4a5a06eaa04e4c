"""Determinants, through NumPy."""

from typing import Any

import numpy as np

from treadle.graph import Shape, apply, define
from treadle.graph.checks import floating

__all__ = ["det"]


def _det_shape(x: Shape) -> Shape:
    if len(x) < 2 or x[-1] != x[-2]:
        raise ValueError(f"expected square matrices, got shape {x}")
    return x[:-2]


@define(shape=_det_shape, dtype=floating, reference=lambda x: np.linalg.det(x.astype(np.float64)))
def det(x: Any, *, name: str | None = None) -> Any:
    """As `numpy.linalg.det`."""
    return apply("det", x, name=name)
