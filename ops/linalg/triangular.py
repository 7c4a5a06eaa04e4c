"""The upper and lower triangles of matrices."""

import numpy as np

from treadle.graph import Plain, T, apply, constant_like
from treadle.graph.checks import integer
from treadle.graph.sizes import array_of_sizes

from ..composite import Number, composite, counting, number

__all__ = ["tril", "triu"]


@composite()
def triangle(x: T, k: Number, upper: bool) -> T:
    """Keep the part of each matrix on and above, or on and below, diagonal `k`."""
    if x.ndim < 2:
        raise ValueError(f"expected matrices, got shape {x.shape}")
    shift = integer(max(-(2**62), min(number(k, "k"), 2**62)), "k")
    edge = counting(x, x.shape[-2], 1) + constant_like(x, array_of_sizes([shift], ()))
    columns = counting(x, x.shape[-1])
    return apply("where", columns >= edge if upper else columns <= edge, x, np.zeros((), x.dtype))


def tril(x: T | Plain, k: int = 0, *, name: str | None = None) -> T:
    """Zero what lies above diagonal `k` of each matrix."""
    return apply("triangle", x, k=k, upper=False, name=name)


def triu(x: T | Plain, k: int = 0, *, name: str | None = None) -> T:
    """Zero what lies below diagonal `k` of each matrix."""
    return apply("triangle", x, k=k, upper=True, name=name)
