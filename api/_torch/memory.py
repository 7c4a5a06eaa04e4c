"""Tensors as NumPy arrays on the same memory."""

import ctypes
from collections.abc import Iterable

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import optimization_hint

from treadle.executor.foreign.function import Order
from treadle.formats.torch import DTYPES

# An array on this costs half of what `Tensor.numpy` does, and leaves the tensor's storage able to grow.
_ALL_MEMORY = np.frombuffer(memoryview((ctypes.c_char * 2**62).from_address(1)), np.uint8)


def is_plain(value: object) -> bool:
    """Return whether a value is a tensor that is just its memory, which kernels can address."""
    return (
        isinstance(value, torch.Tensor)
        and value.dtype in DTYPES
        and value.device.type == "cpu"
        and value.layout == torch.strided
        and not (value.is_neg() or value.is_nested)
    )


def borrowed(tensor: torch.Tensor) -> np.ndarray:
    """Return an array that is valid for as long as the tensor keeps its memory."""
    address, dtype = tensor.data_ptr(), DTYPES[tensor.dtype]
    item = dtype.itemsize
    if not address or address % item or tensor.is_neg():
        return _copied(tensor)
    return np.ndarray(
        tensor.shape, dtype, _ALL_MEMORY, address - 1, [step * item for step in tensor.stride()]
    )


def starting_at(addresses: Iterable[int]) -> list[np.ndarray]:
    """Return an array of any shape at each address. That is all that a run needs once it has its plan."""
    return [_ALL_MEMORY[address - 1 :] for address in addresses]


def _copied(tensor: torch.Tensor) -> np.ndarray:
    """Return a copy of a tensor that is not aligned, is negated lazily, or has no memory."""
    if tensor.data_ptr():
        return np.array(tensor.numpy(force=True), order="C")
    if tensor.numel() and not tensor._is_zerotensor():
        raise RuntimeError(f"a tensor of shape {tuple(tensor.shape)} has no memory: its storage was freed")
    return np.zeros(tensor.shape, DTYPES[tensor.dtype])


def order_of(traced: torch.Tensor) -> Order:
    """Return how a traced tensor's axes lie in memory. This adds no guard on its sizes."""
    strides, sizes = ([optimization_hint(n, 2) for n in each] for each in (traced.stride(), traced.shape))
    return tuple(sorted(range(traced.ndim), key=lambda axis: (-strides[axis], sizes[axis] == 1)))


def in_order(tensor: torch.Tensor, order: Order) -> torch.Tensor:
    """Return the tensor, or a copy of it if its axes lie in memory in another order than this."""
    if tensor.permute(order).is_contiguous():
        return tensor
    return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device="cpu").copy_(tensor)
