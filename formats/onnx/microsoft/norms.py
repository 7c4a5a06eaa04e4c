"""ONNX Runtime's layer norms, with the sums and look-ups that it fuses in front of them."""

import functools
from collections.abc import Sequence

import numpy as np

from treadle.graph import Expression, apply
from treadle.ops import functions as f

from ...expressions import Slot, Unary, cast, typed
from ...loaded import ModelFileError
from ..layers import rms_normalization
from ..table import dtype_of
from .declaring import FLOATS, operator
from .qlinear import BYTES, as_floats


def _inverse_root(x: Expression, epsilon: float, dtype: np.dtype) -> Expression:
    wide = cast(x, dtype)
    return 1 / f.sqrt((wide * wide).mean(axis=-1, keepdims=True) + epsilon)


@operator(
    "SimplifiedLayerNormalization", "X scale:V", "Y:V inv_std_var?:U", domain="", U="float double", V=FLOATS
)
def simplified_layer_normalization(
    x: Expression, scale: Expression, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> list[Slot]:
    y = rms_normalization(x, scale, axis=axis, epsilon=epsilon, stash_type=stash_type)
    is_last = axis in (-1, x.shape and x.ndim - 1)
    return [y, _inverse_root(x, epsilon, dtype_of(stash_type)) if is_last else None]


def _summed(x: Expression, skip: Expression, bias: Slot) -> Expression:
    """The bias comes first, so that a product which makes `x` can add both as it stores."""
    return (x if bias is None else x + bias) + skip


_SKIP_OUTPUTS = "output mean?:U inv_std_var?:U input_skip_bias_sum?"


@operator("SkipLayerNormalization", "input skip gamma beta? bias?", _SKIP_OUTPUTS, widens=True, U="float")
def skip_layer_normalization(
    x: Expression,
    skip: Expression,
    gamma: Expression,
    beta: Slot = None,
    bias: Slot = None,
    *,
    epsilon: float = 1e-12,
) -> list[Expression]:
    total = _summed(x, skip, bias)
    y = apply("trailing_norm", total, gamma, beta, start=-1, eps=epsilon)
    moments = [typed(each, x.dtype) for each in apply("trailing_moments", total, start=-1, eps=epsilon)]
    return [y, *moments, total]


@operator("SkipSimplifiedLayerNormalization", "input skip gamma bias?", _SKIP_OUTPUTS, widens=True, U="float")
def skip_simplified_layer_normalization(
    x: Expression, skip: Expression, gamma: Expression, bias: Slot = None, *, epsilon: float = 1e-12
) -> list[Expression]:
    total = _summed(x, skip, bias)
    inverse = typed(_inverse_root(total, epsilon, np.dtype(np.float32)), np.float32)
    y = apply("trailing_rms_norm", total, gamma, start=-1, eps=epsilon)
    return [y, f.zeros_like(inverse), inverse, total]


def _embedded(
    ids: Expression,
    segment_ids: Slot,
    position_ids: Slot,
    mask: Slot,
    tables: Sequence[Unary | None],
    norm: Sequence[Expression],
    epsilon: float,
) -> list[Expression]:
    """Add and normalise the rows that the tables of words, positions and segments give for their ids."""
    if (segment_ids is None) != (tables[2] is None):
        raise ModelFileError("expected both segment_ids and segment_embedding or neither")
    if position_ids is None:
        position_ids = apply("range_like", ids, start=0, stop=apply("shape", ids)[1], step=1)
    pairs = zip(tables, (ids, position_ids, segment_ids), strict=True)
    total = functools.reduce(f.add, [table(x) for table, x in pairs if table and x is not None])
    counted = f.zeros_like(ids) if mask is None else mask == 1
    y = apply("trailing_norm", total, *norm, start=-1, eps=epsilon)
    return [y, counted.sum(axis=1, dtype=np.int32), total]


def _table(rows: Slot, scale: Slot = None, zero: Slot = None) -> Unary | None:
    """Return the function that looks up rows, and dequantises only those."""
    if rows is None:
        return None
    if rows.dtype.kind == "f":
        return lambda ids: f.take(rows, ids, 0)
    if scale is None:
        raise ModelFileError("expected a scale for each quantised embedding")
    return lambda ids: as_floats(typed(f.take(rows, ids, 0), rows.dtype), scale, zero)


@operator(
    "EmbedLayerNormalization",
    "input_ids:I segment_ids?:I word_embedding position_embedding segment_embedding? gamma beta mask?:I "
    "position_ids?:I",
    "output mask_index?:I embedding_sum?",
    I="int32",
)
def embed_layer_normalization(
    ids: Expression,
    segment_ids: Slot,
    words: Expression,
    positions: Expression,
    segments: Slot,
    gamma: Expression,
    beta: Expression,
    mask: Slot = None,
    position_ids: Slot = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> list[Expression]:
    tables = [*map(_table, (words, positions, segments))]
    return _embedded(ids, segment_ids, position_ids, mask, tables, (gamma, beta), epsilon)


@operator(
    "QEmbedLayerNormalization",
    "input_ids:I segment_ids?:I word_embedding:Q position_embedding:Q segment_embedding?:Q gamma:Q beta:Q "
    "mask?:I word_scale position_scale segment_scale? gamma_scale beta_scale word_zero_point:Q "
    "position_zero_point:Q segment_zero_point?:Q gamma_zero_point:Q beta_zero_point:Q",
    "output mask_index?:I",
    T="float",
    Q=BYTES,
    I="int32",
)
def quantized_embed_layer_normalization(
    ids: Expression, segment_ids: Slot, *others: Expression, epsilon: float = 1e-12
) -> list[Expression]:
    stored, mask = [*zip(others[:5], others[6:11], others[11:], strict=True)], others[5]
    tables, norm = [_table(*each) for each in stored[:3]], [as_floats(*each) for each in stored[3:]]
    return _embedded(ids, segment_ids, None, mask, tables, norm, epsilon)[:2]
