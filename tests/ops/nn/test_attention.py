"""attention against a plain loop over queries."""

import numpy as np
import pytest
from support import assert_close_to_scale, normal, run

from treadle import sym
from treadle.graph import apply


def by_loops(q, k, v, mask=None, causal=False, scale=None):
    """One query at a time, over the keys that it sees, in float64."""
    if q.ndim == 2:
        return by_loops(q[None], k[None], v[None], mask, causal, scale)[0]
    batch = np.broadcast_shapes(q.shape[:-3], k.shape[:-3], v.shape[:-3])
    q, k, v = (np.broadcast_to(x.astype(float), batch + x.shape[-3:]) for x in (q, k, v))
    (heads, queries, size), keys = q.shape[-3:], k.shape[-2]
    mask = np.broadcast_to(True if mask is None else mask, (*q.shape[:-1], keys))
    result = np.zeros((*q.shape[:-1], v.shape[-1]))
    for at in np.ndindex(q.shape[:-1]):
        shared = (*at[:-2], at[-2] * k.shape[-3] // heads)
        seen = mask[at].copy() if mask.dtype == bool else mask[at] != -np.inf
        if causal:
            seen[max(at[-1] + keys - queries + 1, 0) :] = False
        if seen.any():
            scores = k[shared][seen] @ q[at] * (size**-0.5 if scale is None else scale)
            scores += 0 if mask.dtype == bool else mask[at][seen]
            weights = np.exp(scores - scores.max())
            result[at] = weights @ v[shared][seen] / weights.sum()
    return result


def stored_sample_attention():
    q, k, v, bias = map(sym.Variable, ["q", "k", "v", "bias"])
    cases = [
        sym.attention(q, k, v),
        sym.attention(q, k, v, bias, scale=0.25),
        sym.attention(q, k, v, bias > 0, causal=True),
    ]
    shapes = {"q": (2, 4, 3, 6), "k": (2, 2, 5, 6), "v": (2, 2, 5, 7), "bias": (2, 1, 3, 5)}
    return sym.Group(cases), {name: normal(*shape) for name, shape in shapes.items()}


def stored_sample_attention_options():
    symbol, inputs = stored_sample_attention()
    operands, y = [*map(sym.Variable, inputs)], symbol[1]
    attrs = {"causal": True, "scale": 0.25}
    cases = [apply("attention", *operands, **attrs, undefined=rule) for rule in ("nan", "zero")]
    gradients = apply("attention_gradient", y, cases[1], *operands, **attrs, undefined="zero")
    return sym.Group([*cases, *gradients]), inputs


@pytest.mark.parametrize("causal", [False, True])
def test_grouped_heads_and_masks(causal):
    q, k, v, bias = stored_sample_attention()[1].values()
    for mask in (bias, bias > 0):
        result = run(lambda *x: sym.attention(*x, causal=causal), q, k, v, mask)
        assert_close_to_scale(result, by_loops(q, k, v, mask, causal))
