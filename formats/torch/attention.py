"""ATen's scaled dot-product attention."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.fx import Node

from treadle.graph import Expression
from treadle.ops import functions as f

from .products import RESHAPES
from .table import Call, Unsupported, translates
from .values import Slot, are_same, cast, counting, example, fixed, size_of, wide

_aten = torch.ops.aten


def _before_repeats(heads: Node) -> Node | None:
    """Return the heads of which these are each several copies in a row, as transformers writes that."""
    if heads.target not in RESHAPES:
        return None
    repeated = heads.args[0].args[0] if heads.args[0].target is _aten.clone.default else heads.args[0]
    if repeated.target is not _aten.expand.default:
        return None
    source = repeated.args[0]
    while source.target is _aten.slice.Tensor and are_same(
        example(source).shape, example(source.args[0]).shape
    ):
        source = source.args[0]
    if source.target is not _aten.unsqueeze.default or source.args[1] != 2 or example(repeated).ndim != 5:
        return None
    batch, count, copies, *rest = example(repeated).shape
    fits = are_same(example(heads).shape, (batch, count * copies, *rest))
    return source.args[0] if fits and are_same(example(source.args[0]).shape, (batch, count, *rest)) else None


def _ungrouped(call: Call, k: Expression, v: Expression) -> Sequence[Expression]:
    """Return keys and values with each head once, since our op shares heads itself."""
    keys, values = map(_before_repeats, call.node.args[1:3])
    if keys is None or values is None or not are_same(example(keys).shape[:2], example(values).shape[:2]):
        return k, v
    return call.value(keys), call.value(values)


def _with_triangle(q: Expression, k: Expression, mask: Slot) -> Expression:
    """Return a mask that also hides from each query the keys after its own position."""
    seen = counting(size_of(k, -2)) <= counting(size_of(q, -2))[:, None]
    return seen if mask is None else seen & mask if mask.dtype.kind == "b" else f.where(seen, mask, -np.inf)


def masking(
    q: Expression, k: Expression, mask: Slot, causal: bool, scale: float | None, nodes: Sequence[Node]
) -> tuple[Slot, dict[str, Any]]:
    """Return our op's mask and attributes. `nodes` are those of `q` and `k`.

    torch lines up the first query with the first key, and we the last with the last.
    """
    if causal and not are_same(*[example(node).shape[-2:-1] for node in nodes]):
        mask, causal = _with_triangle(q, k, mask), False
    return mask, {"causal": causal, "scale": fixed([scale], "a scale")[0]}  # type: ignore[list-item]


@translates("scaled_dot_product_attention")
def _attention(
    q: Expression, k: Expression, v: Expression, mask: Slot, dropout: float, causal: bool, *,
    scale: float | None, call: Call,
) -> Expression:  # fmt: skip
    if dropout:
        raise Unsupported("dropout of the weights")
    mask, attrs = masking(q, k, mask, causal, scale, call.node.args[:2])
    rank = max(q.ndim, k.ndim, v.ndim)
    operands = q, *_ungrouped(call, k, v)
    q, k, v = (x if x.ndim == rank else f.expand_dims(x, range(rank - x.ndim)) for x in operands)
    return f.attention(q, k, v, mask, **attrs)


@translates("_scaled_dot_product_flash_attention_for_cpu")
def _attention_and_totals(
    q: Expression, k: Expression, v: Expression, dropout: float, causal: bool, *, attn_mask: Slot,
    scale: float | None, call: Call,
) -> list[Expression]:  # fmt: skip
    """The second result is for torch's own backward pass. Ours does not read it, so it is not computed."""
    y = _attention(q, k, v, attn_mask, dropout, causal, scale=scale, call=call)
    dtype, heads = wide(q.dtype), size_of(q, 1)
    keys = f.take(cast(k, dtype), counting(heads) // (heads // size_of(k, 1)), 1)
    factor = 1 / f.sqrt(cast(size_of(q, -1), dtype)) if scale is None else scale
    scores = cast(q, dtype) @ keys.mT * factor
    mask = _with_triangle(q, k, attn_mask) if causal else attn_mask
    if mask is not None:
        scores = f.where(mask, scores, -np.inf) if mask.dtype.kind == "b" else scores + cast(mask, dtype)
    totals = f.logsumexp(scores, -1)
    return [y, f.where(totals == -np.inf, 0, totals)]
