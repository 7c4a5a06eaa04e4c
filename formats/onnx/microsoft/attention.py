"""ONNX Runtime's attention operators, and its rotary embedding."""

from typing import Any

import numpy as np

from treadle.graph import Expression, Shape, apply
from treadle.ops import functions as f

from ...expressions import Slot, constant
from ...loaded import ModelFileError
from ..layers import rotary_embedding
from ..table import Setting
from .declaring import operator
from .integer_products import matmul_to_float
from .qlinear import BYTES


def _with_optional(
    op: str, operands: list[Expression], optional: dict[str, Slot], **attrs: object
) -> list[Slot]:
    given = {name: x for name, x in optional.items() if x is not None}
    return list(apply(op, *operands, *given.values(), name=None, given=tuple(given), **attrs))


def _refuse(**inputs: Slot) -> None:
    for name, x in inputs.items():
        if x is not None:
            raise ModelFileError(f"the input {name} is not supported")


def _options(
    *, num_heads: int, unidirectional: int = 0, scale: float = 0.0, mask_filter_value: float = -10000.0
) -> dict[str, object]:
    causal, hidden = bool(unidirectional), mask_filter_value
    return {"heads": num_heads, "causal": causal, "scale": scale or None, "hidden": hidden}


@operator(
    "Attention",
    "input weights bias? mask_index?:M past? attention_bias? past_sequence_length?:M",
    "output present?",
    only={"do_rotary": 0, "rotary_embedding_dim": 0, "past_present_share_buffer": 0},
    attributes_of=[_options],
    M="int32",
)
def attention(
    x: Expression,
    weight: Expression,
    bias: Slot = None,
    mask: Slot = None,
    past: Slot = None,
    attention_bias: Slot = None,
    past_length: Slot = None,
    *,
    qkv_hidden_sizes: Shape = (),
    **attrs: Any,
) -> list[Slot]:
    _refuse(past_sequence_length=past_length)
    projected = x @ weight if bias is None else x @ weight + bias
    if qkv_hidden_sizes:
        parts = apply("split_sizes", projected, sizes=qkv_hidden_sizes, count=3, axis=-1)
    else:
        parts = f.split(projected, 3, -1)
    optional = {"mask": mask, "past": past, "attention_bias": attention_bias}
    y, _, _, present = _with_optional("multi_head_attention", list(parts), optional, **_options(**attrs))
    return [y, present if len(set(qkv_hidden_sizes)) < 2 else None]


@operator(
    "QAttention",
    "input:X weight:W bias input_scale weight_scale mask_index?:M input_zero_point?:X weight_zero_point?:W "
    "past?",
    "output present?",
    only={"do_rotary": 0, "past_present_share_buffer": 0},
    attributes_of=[_options],
    T="float",
    X=BYTES,
    W=BYTES,
    M="int32",
)
def quantized_attention(
    x: Expression,
    weight: Expression,
    bias: Expression,
    x_scale: Expression,
    weight_scale: Expression,
    mask: Slot = None,
    x_zero: Slot = None,
    weight_zero: Slot = None,
    past: Slot = None,
    **attrs: Any,
) -> list[Slot]:
    parts = f.split(matmul_to_float(x, weight, x_scale, weight_scale, x_zero, weight_zero, bias), 3, -1)
    optional = {"mask": mask, "past": past}
    y, _, _, present = _with_optional("multi_head_attention", list(parts), optional, **_options(**attrs))
    return [y, present]


@operator(
    "MultiHeadAttention",
    "query key? value? bias? key_padding_mask?:M attention_bias? past_key? past_value? "
    "past_sequence_length?:M cache_indirection?:M",
    "output present_key? present_value? qk?",
    attributes_of=[_options],
    M="int32",
)
def multi_head_attention(
    q: Expression,
    k: Slot = None,
    v: Slot = None,
    bias: Slot = None,
    mask: Slot = None,
    attention_bias: Slot = None,
    past_key: Slot = None,
    past_value: Slot = None,
    past_length: Slot = None,
    indirection: Slot = None,
    **attrs: Any,
) -> list[Slot]:
    _refuse(past_sequence_length=past_length, cache_indirection=indirection)
    if k is None or v is None:
        raise ModelFileError("expected a key and a value; those packed into one input are not supported")
    optional = {"bias": bias, "mask": mask, "attention_bias": attention_bias}
    optional |= {"past_key": past_key, "past_value": past_value}
    return _with_optional("multi_head_attention", [q, k, v], optional, **_options(**attrs))[:3]


@operator(
    "GroupQueryAttention",
    "query key? value? past_key? past_value? seqlens_k:M total_sequence_length:M cos_cache? sin_cache? "
    "position_ids?:I attention_bias? head_sink? k_scale?:S v_scale?:S q_norm_weight? k_norm_weight? "
    "query_seqlens?:M",
    "output present_key? present_value? output_qk?",
    only={
        "k_quant_type": "NONE",
        "v_quant_type": "NONE",
        "kv_cache_bit_width": 0,
        "qk_output": 0,
        "sliding_window_cache": 0,
    },
    I="int64",
    M="int32",
    S="float",
)
def group_query_attention(
    q: Expression,
    k: Slot,
    v: Slot,
    past_key: Slot,
    past_value: Slot,
    lasts: Expression,
    total: Setting,
    cos: Slot = None,
    sin: Slot = None,
    positions: Slot = None,
    attention_bias: Slot = None,
    sinks: Slot = None,
    *later: Slot,
    num_heads: int,
    kv_num_heads: int,
    causal: int = 1,
    scale: float = 0.0,
    softcap: float = 0.0,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = -1,
) -> list[Slot]:
    names = "k_scale", "v_scale", "q_norm_weight", "k_norm_weight", "query_seqlens"
    _refuse(**dict(zip(names, later, strict=False)))
    if do_rotary and (cos is None or sin is None):
        raise ModelFileError("expected cos_cache and sin_cache, since do_rotary is set")
    if sinks is None and smooth_softmax == 1:
        sinks = f.broadcast_to(constant(np.zeros((), q.dtype)), (num_heads,))
    optional = {"key": k, "value": v, "past_key": past_key, "past_value": past_value}
    optional |= {"cos": cos, "sin": sin, "positions": positions} if do_rotary else {}
    optional |= {"attention_bias": attention_bias, "sinks": sinks}
    return _with_optional(
        "group_query_attention",
        [q, lasts],
        optional,
        total=total,
        heads=num_heads,
        shared_heads=kv_num_heads,
        causal=bool(causal),
        scale=scale or None,
        softcap=softcap,
        window=local_window_size,
        interleaved=bool(rotary_interleaved),
    )


@operator(
    "RotaryEmbedding",
    "input position_ids:M cos_cache sin_cache",
    "output",
    only={"is_packed_batching": 0, "scale": 1.0},
    attributes_of=[rotary_embedding],
    M="int64",
)
def rotary_by_position(
    x: Expression, positions: Expression, cos: Expression, sin: Expression, **attrs: int
) -> Expression:
    return rotary_embedding(x, cos, sin, positions, **attrs)
