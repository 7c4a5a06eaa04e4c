"""The decompositions that bring a graph to the ops of our table."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, get_decompositions

from .translator import TRANSLATIONS

_aten = torch.ops.aten

# What core ATen keeps or leaves out, and torch can write in ops that we have
_FURTHER = """
    _batch_norm_no_update _batch_norm_with_update_functional _euclidean_dist dist
    adaptive_max_pool2d adaptive_max_pool3d as_strided_copy batch_norm_backward
    ldexp narrow_copy permute_copy tril_indices triu_indices unbind_copy upsample_bicubic2d
"""


def _max_pool_backward(rank: int, g: torch.Tensor, x: torch.Tensor, *options: object) -> torch.Tensor:
    *sizes, ceil_mode, _places = options
    lists = [[size] if isinstance(size, int) else size for size in sizes]
    return torch.ops.treadle.max_pool_backward(g, x, rank, *lists, ceil_mode)


def _attention_backward(
    g: torch.Tensor, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, y: torch.Tensor, totals: torch.Tensor,
    dropout: float, causal: bool, *, attn_mask: torch.Tensor | None = None, scale: float | None = None,
) -> Any:  # fmt: skip
    return (
        NotImplemented
        if dropout
        else torch.ops.treadle.attention_backward(g, q, k, v, y, attn_mask, causal, scale)
    )


@functools.cache
def _table() -> dict[Any, Callable[..., Any]]:
    table = dict(core_aten_decompositions().items())
    table |= get_decompositions([getattr(_aten, name) for name in _FURTHER.split()])
    table[_aten.max_pool2d_with_indices_backward.default] = functools.partial(_max_pool_backward, 2)
    table[_aten.max_pool3d_with_indices_backward.default] = functools.partial(_max_pool_backward, 3)
    table[_aten._scaled_dot_product_flash_attention_for_cpu_backward.default] = _attention_backward
    return {op: function for op, function in table.items() if op not in TRANSLATIONS}


def decompositions() -> dict[Any, Callable[..., Any]]:
    """Return a decomposition table for AOTAutograd or for export. It leaves the table's ops whole."""
    return dict(_table())
