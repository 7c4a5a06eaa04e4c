"""The single op that `nn.TransformerEncoderLayer` becomes in inference, written in ops that we have."""

from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten


def _linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return torch.addmm(bias, x.reshape(-1, x.shape[-1]), weight.t()).view(*x.shape[:-1], weight.shape[0])


def _attended(
    q: Tensor, k: Tensor, v: Tensor, heads: int, mask: Tensor | None, mask_type: int | None
) -> Tensor:
    """A mask hides a key where it is not zero. Type 1 is (batch, keys), and the others broadcast."""
    q, k, v = (x.unflatten(-1, (heads, -1)).transpose(1, 2) for x in (q, k, v))
    if mask is None:
        return aten._scaled_dot_product_flash_attention_for_cpu(q, k, v)[0].transpose(1, 2).flatten(2)
    hidden = (mask[:, None, None] if mask_type == 1 and mask.ndim == 2 else mask) != 0
    bias = torch.where(hidden, -torch.inf, 0).to(q.dtype)
    y = aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, attn_mask=bias)[0].transpose(1, 2)
    # As in torch, a query that sees no key gives NaN.
    is_blind = hidden.all(-1, keepdim=True).expand(*q.shape[:3], 1).transpose(1, 2)
    return torch.where(is_blind, torch.nan, y).flatten(2)


def encoder_layer(
    x: Tensor, width: int, heads: int, qkv_weight: Tensor, qkv_bias: Tensor, weight: Tensor, bias: Tensor,
    use_gelu: bool, norm_first: bool, eps: float, gamma: Tensor, beta: Tensor, second_gamma: Tensor,
    second_beta: Tensor, up_weight: Tensor, up_bias: Tensor, down_weight: Tensor, down_bias: Tensor,
    mask: Tensor | None = None, mask_type: int | None = None,
) -> Any:  # fmt: skip
    """Decompose `aten._transformer_encoder_layer_fwd`."""
    if x.device.type != "cpu" or x.is_nested or x.dtype not in (torch.float32, torch.float64):
        return NotImplemented

    def attention(x: Tensor) -> Tensor:
        q, k, v = _linear(x, qkv_weight, qkv_bias).chunk(3, -1)
        return _linear(_attended(q, k, v, heads, mask, mask_type), weight, bias)

    def feed_forward(x: Tensor) -> Tensor:
        activation = aten.gelu if use_gelu else aten.relu
        return _linear(activation(_linear(x, up_weight, up_bias)), down_weight, down_bias)

    def norm(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
        return aten.native_layer_norm(x, [width], scale, shift, eps)[0]

    if norm_first:
        x = attention(norm(x, gamma, beta)) + x
        return feed_forward(norm(x, second_gamma, second_beta)) + x
    x = norm(attention(x) + x, gamma, beta)
    return norm(feed_forward(x) + x, second_gamma, second_beta)
