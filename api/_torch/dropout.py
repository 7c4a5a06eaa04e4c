"""Dropout as a draw by torch and a product by us."""

from typing import Any

import torch

from .memory import order_of


def native_dropout(x: torch.Tensor, p: float, train: bool | None) -> Any:
    """Draw the mask as eager does, but from the shape alone, so that it is there before our stage starts."""
    if train is False or not x.is_floating_point() or x.device.type != "cpu":
        return NotImplemented
    order = order_of(torch.empty_like(x))  # in which eager draws
    blank = torch.empty([x.shape[axis] for axis in order], dtype=torch.bool, device=x.device)
    kept = torch.ops.aten.bernoulli.p(blank, 1 - p).permute([order.index(axis) for axis in range(x.ndim)])
    return x * (kept.to(x.dtype) * (1 / (1 - p) if p < 1 else 0.0)), kept
