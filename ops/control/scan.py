"""Loops along an axis."""

from collections.abc import Mapping, Sequence

import numpy as np

from treadle.graph import Expression, Value, constant, value_of
from treadle.graph.bodies import ENDLESS, Trace

from ..shapes import flip, moveaxis
from .loop import make_loop

Walk = tuple[int, bool]  # an axis, and whether it is walked backwards


def make_scan(
    carried: Sequence[Expression],
    scanned: Sequence[Expression],
    body: Trace,
    reads: Sequence[Walk],
    writes: Sequence[Walk],
    outside: Mapping[Value, Value] | None = None,
    name: str | None = None,
    rounds: Expression | None = None,
) -> list[Expression]:
    """Return the last carried values, then the body's other outputs stacked. It gives no condition."""
    kind, count = type(scanned[0] if rounds is None else rounds), len(carried)
    rows = [moveaxis(x, axis, 0) if axis else x for x, (axis, _) in zip(scanned, reads, strict=True)]
    rows = [flip(x, 0) if back else x for x, (_, back) in zip(rows, reads, strict=True)]
    pieces = [value_of(kind([value])[None]) for value in body.outputs[count:]]
    body.outputs = [body.formals[1], *body.outputs[:count], *pieces]
    most = kind([constant(np.int64(ENDLESS))]) if rounds is None else rounds
    results = make_loop(most, kind([constant(np.True_)]), carried, rows, body, outside, name)
    stacked = [flip(y, 0) if back else y for y, (_, back) in zip(results[count:], writes, strict=True)]
    return [
        *results[:count],
        *[moveaxis(y, 0, n) if n else y for y, (n, _) in zip(stacked, writes, strict=True)],
    ]
