"""The upper and lower triangles of matrices."""

from typing import Any

import numpy as np

from treadle.graph import apply
from treadle.graph.checks import integer

from ..composite import composite, counting, number

__all__ = ["tril", "triu"]


@composite
def triangle(x: Any, k: Any, upper: bool) -> Any:
    """Keep the part of each matrix on and above, or on and below, diagonal `k`."""
    if x.ndim < 2:
        raise ValueError(f"expected matrices, got shape {x.shape}")
    edge = counting(x, x.shape[-2], 1) + integer(max(-(2**62), min(number(k, "k"), 2**62)), "k")
    columns = counting(x, x.shape[-1])
    return apply("where", columns >= edge if upper else columns <= edge, x, np.zeros((), x.dtype))


def tril(x: Any, k: int = 0, *, name: str | None = None) -> Any:
    """Zero what lies above diagonal `k` of each matrix."""
    return apply("triangle", x, k=k, upper=False, name=name)


def triu(x: Any, k: int = 0, *, name: str | None = None) -> Any:
    """Zero what lies below diagonal `k` of each matrix."""
    return apply("triangle", x, k=k, upper=True, name=name)
