"""Batches of tiny products, such as a 3 x 3 matrix at each point of a grid, as one elementwise loop.

The matmul kernel has a task for each matrix, which would take many times longer than its arithmetic.
"""

import math

from treadle.graph import get
from treadle.graph.checks import broadcast

from ..formula import Formula
from ..lowering import Lowering
from ..view import View

_SIDE, _MANY = 4, 64


def are_tiny(a: View, b: View) -> bool:
    """Return whether a product has many right operands, and all its matrices are tiny."""
    # Plain sizes come first, since a large one settles it with no guard.
    sides = sorted([*a.shape[-2:], b.shape[-1]], key=lambda size: type(size) is not int)
    return b.ndim > 2 and all(size <= _SIDE for size in sides) and math.prod(b.shape[:-2]) >= _MANY


def multiply_tiny(lowering: Lowering, a: View, b: View) -> View:
    """Emit `a @ b` as the sum of each column's product with its row."""
    depth = range(a.shape[-1])
    formula = Formula([x for k in depth for x in (a[..., k : k + 1], b[..., k : k + 1, :])])
    total = None
    for k in depth:
        term = formula.add(get("multiply"), (2 * k, 2 * k + 1), {}, a.dtype)
        total = term if total is None or term is None else formula.add(get("add"), (total, term), {}, a.dtype)
    assert total is not None
    y = lowering.empty(broadcast(*[x.shape for x in formula.inputs]), a.dtype)
    formula.run(lowering, [(total, y)])
    return y
