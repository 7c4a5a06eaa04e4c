"""ONNX's convolutions, pools, normalisations and attention."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from treadle.graph import Expression, Shape, apply
from treadle.ops import functions as f
from treadle.ops.compat.onnx_dropout import dropout_ratio
from treadle.ops.composite import Padding

from ..expressions import Slot, cast, scalar_of, typed, widened
from ..loaded import ModelFileError
from .table import DTYPES, Setting, choice, dtype_of, same_as, translates

_AUTO_PAD = {"NOTSET": None, "": None, "VALID": 0, "SAME_UPPER": "same_upper", "SAME_LOWER": "same_lower"}


def _padding(auto_pad: str, pads: Shape) -> Padding | str:
    """Return the padding as a (before, after) pair for each axis, as 0, or as the name of a rule."""
    automatic = choice("auto_pad", auto_pad, _AUTO_PAD)
    if automatic is not None and any(pads):
        raise ModelFileError(f"expected either auto_pad or pads, got {auto_pad} and {pads}")
    if automatic is not None or not pads:
        return automatic or 0
    if len(pads) % 2:
        raise ModelFileError(f"expected two pads for each axis, got {pads}")
    return tuple(zip(pads[: len(pads) // 2], pads[len(pads) // 2 :], strict=True))


def check_kernel(weight: Expression, kernel_shape: Shape) -> None:
    """Refuse a `kernel_shape` that is not the weight's."""
    sizes = weight.shape and weight.shape[2:]
    if sizes and kernel_shape and None not in sizes and sizes != kernel_shape:
        raise ModelFileError(f"expected a kernel_shape of {sizes}, as the weight has, got {kernel_shape}")


def window_of(
    *, auto_pad: str = "NOTSET", dilations: Shape = (), pads: Shape = (), strides: Shape = ()
) -> dict[str, Any]:
    """Return the attributes that all of ONNX's sliding windows have, as Treadle's ops name them."""
    return {"stride": strides or 1, "padding": _padding(auto_pad, pads), "dilation": dilations or 1}


@translates("Conv", attributes_of=[window_of])
def conv(
    x: Expression,
    weight: Expression,
    bias: Slot = None,
    *,
    group: int,
    kernel_shape: Shape = (),
    **attrs: Any,
) -> Expression:
    check_kernel(weight, kernel_shape)
    window, rank = window_of(**attrs), len(kernel_shape or (weight.shape or ())[2:])
    op = f"conv{rank}d" if 1 <= rank <= 3 and not isinstance(window["padding"], str) else "conv_any"
    return apply(op, x, weight, bias, **window, groups=group)


@translates("ConvTranspose", attributes_of=[window_of])
def conv_transpose(
    x: Expression,
    weight: Expression,
    bias: Slot = None,
    *,
    group: int,
    kernel_shape: Shape = (),
    output_padding: Shape = (),
    output_shape: Shape = (),
    pads: Shape = (),
    **attrs: Any,
) -> Expression:
    check_kernel(weight, kernel_shape)
    window = window_of(pads=() if output_shape else pads, **attrs)  # an output_shape overrides the pads
    padding = window.pop("padding")
    window["output_padding"] = output_padding or 0
    if not output_shape and not isinstance(padding, str):
        return f.conv_transpose(x, weight, bias, padding=padding, groups=group, **window)
    window |= {"sizes": output_shape or None, "odd_at_end": padding == "same_upper"}
    return apply("conv_transpose_to", x, weight, bias, groups=group, **window)


def _pool_window(*, kernel_shape: Shape, ceil_mode: int = 0, **attrs: Any) -> dict[str, Any]:
    return {"kernel": kernel_shape, **window_of(**attrs), "ceil_mode": bool(ceil_mode)}


def _pool(kind: str, x: Expression, window: dict[str, Any]) -> Expression:
    rank = len(window["kernel"])
    if 1 <= rank <= 3 and not isinstance(window["padding"], str):
        return apply(f"{kind}_pool{rank}d", x, **window)
    return apply("pool_any", x, kind=kind, **window)


@translates("MaxPool", attributes_of=[_pool_window, window_of])
def max_pool(x: Expression, *, storage_order: int = 0, outputs: int, **attrs: Any) -> list[Expression]:
    window = _pool_window(**attrs)
    if outputs == 1:
        return [_pool("max", x, window)]
    return [_pool("max", x, window), apply("max_pool_indices", x, column_major=bool(storage_order), **window)]


@translates("AveragePool", attributes_of=[_pool_window, window_of])
def average_pool(x: Expression, *, count_include_pad: int, **attrs: Any) -> Expression:
    window = _pool_window(**attrs)
    if window["ceil_mode"] and count_include_pad and max(attrs.get("dilations") or (1,)) > 1:
        raise ModelFileError(
            "ceil_mode with count_include_pad and dilations has no settled meaning: "
            "ONNX's reference counts what a window overhangs, and ONNX Runtime does not"
        )
    return _pool("avg", x, window | {"count_include_pad": bool(count_include_pad)})


def _root(total: Expression, p: int) -> Expression:
    if p < 1:
        raise ModelFileError(f"expected p to be at least 1, got {p}")
    return total if p == 1 else f.sqrt(total) if p == 2 else f.power(total, 1 / p)


@translates("LpPool", attributes_of=[_pool_window, window_of], widens=True)
def lp_pool(x: Expression, *, p: int, **attrs: Any) -> Expression:
    return _root(typed(apply("sum_pool", abs(x) ** p, **_pool_window(**attrs)), x.dtype), p)


@translates("MaxUnpool")
def max_unpool(
    x: Expression,
    indices: Expression,
    shape: Setting = None,
    *,
    kernel_shape: Shape,
    pads: Shape = (),
    strides: Shape = (),
) -> Expression:
    padding = _padding("NOTSET", pads)
    return apply("unpool", x, indices, kernel=kernel_shape, stride=strides or 1, padding=padding, shape=shape)


@translates("Col2Im", attributes_of=[window_of], widens=True)
def col2im(x: Expression, sizes: Setting, kernel: Setting, **attrs: Any) -> Expression:
    return apply("overlap_add", x, sizes=sizes, kernel=kernel, **window_of(**attrs))


translates("GlobalAveragePool")(functools.partial(apply, "global_pool", op="mean"))
translates("GlobalMaxPool")(functools.partial(apply, "global_pool", op="max"))


@translates("GlobalLpPool", widens=True)
def global_lp_pool(x: Expression, *, p: int) -> Expression:
    return _root(typed(apply("global_pool", abs(x) ** p, op="sum"), x.dtype), p)


# Normalisations

same_as("InstanceNormalization", "instance_norm", widens=True, eps="epsilon")
same_as("LRN", "lrn", widens=True, size="size", alpha="alpha", beta="beta", bias="bias")


@translates("BatchNormalization")
def batch_normalization(
    x: Expression,
    scale: Expression,
    bias: Expression,
    mean: Expression,
    var: Expression,
    *,
    epsilon: float,
    momentum: float,
    training_mode: int = 0,
) -> list[Expression]:
    # A vector is a batch of one channel.
    may_be_vector = x.ndim == 1 if x.shape is not None else scale.shape in (None, (None,), (1,))
    batch = typed(apply("with_channels", x), x.dtype) if may_be_vector else x
    if training_mode:
        channels = apply("as_matrix", f.swapaxes(widened(batch), 0, 1), axis=1)
        own = channels.mean(axis=1), channels.var(axis=1)
        y = f.batch_norm(batch, scale, bias, *own, eps=epsilon)
        pairs = zip((mean, var), own, strict=True)
        running = [cast(widened(old) * momentum + new * (1 - momentum), old.dtype) for old, new in pairs]
    else:
        y, running = f.batch_norm(batch, scale, bias, mean, var, eps=epsilon, momentum=1 - momentum), []
    y = cast(y, x.dtype)
    return [apply("shaped_like", y, x) if may_be_vector else y, *running]


@translates("LayerNormalization")
def layer_normalization(
    x: Expression, scale: Expression, bias: Slot = None, *, axis: int, epsilon: float, stash_type: int
) -> list[Expression]:
    y = apply("trailing_norm", x, scale, bias, start=axis, eps=epsilon)
    mean, inverse = apply("trailing_moments", cast(x, dtype_of(stash_type)), start=axis, eps=epsilon)
    return [y, typed(mean, dtype_of(stash_type)), typed(inverse, dtype_of(stash_type))]


@translates("RMSNormalization")
def rms_normalization(
    x: Expression, scale: Expression, *, axis: int, epsilon: float, stash_type: int
) -> Expression:
    """The squares add up in float64, whatever the `stash_type`."""
    y = apply("trailing_rms_norm", x, scale, start=axis, eps=epsilon)
    return typed(y, np.promote_types(x.dtype, scale.dtype))


@translates("RotaryEmbedding")
def rotary_embedding(
    x: Expression,
    cos: Expression,
    sin: Expression,
    positions: Slot = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Expression:
    options = {"heads": num_heads, "features": rotary_embedding_dim, "interleaved": bool(interleaved)}
    return apply("rotary_at", x, cos, sin, positions, name=None, **options)


@translates("Dropout")
def dropout(
    x: Expression, ratio: Setting = 0.5, training_mode: Slot = None, *, seed: int | None = None, version: int
) -> list[Expression]:
    if training_mode is None or scalar_of(training_mode) is False:
        return [x, f.ones_like(x, bool if version >= 10 else x.dtype)]
    ratio = 0.5 if ratio is None else ratio
    if scalar_of(training_mode) and not isinstance(ratio, Expression):
        dropout_ratio(ratio)
    return list(apply("masked_dropout", x, p=ratio, training=training_mode, seed=seed))


@translates("Attention")
def attention(
    q: Expression,
    k: Expression,
    v: Expression,
    mask: Expression | None = None,
    past_key: Expression | None = None,
    past_value: Expression | None = None,
    lengths: Expression | None = None,
    *,
    is_causal: int,
    softcap: float,
    qk_matmul_output_mode: int,
    outputs: int,
    version: int,
    scale: float | None = None,
    q_num_heads: int | None = None,
    kv_num_heads: int | None = None,
    softmax_precision: int | None = None,
    left_window_size: int = -1,
    right_window_size: int = -1,
) -> Sequence[Expression]:
    window = left_window_size, right_window_size
    pasts = [x for x in (past_key, past_value) if x is not None]
    is_wider = softmax_precision is not None and DTYPES.get(softmax_precision) == np.float64 != q.dtype
    is_unusual = len(pasts) == 1 or (pasts and lengths is not None) or min(window) < -1
    if softcap or outputs > 3 or is_wider or is_unusual:
        return NotImplemented
    results = apply(
        "onnx_attention",
        *[x for x in (q, k, v, *pasts, lengths, mask) if x is not None],
        has_past=bool(pasts),
        has_lengths=lengths is not None,
        heads=(q_num_heads, kv_num_heads),
        causal=bool(is_causal),
        scale=scale,
        window=window,
        pads_mask=version >= 24,
    )
    return list(results)
