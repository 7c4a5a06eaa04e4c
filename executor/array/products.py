"""Products of small vectors and matrices, which NumPy computes sooner than a kernel could be found."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from treadle.engine.lowlevel import BUSY, at_once
from treadle.kernels.arguments.eager import MATRICES

from . import compiled
from .eager import quietly
from .fusion.methods import Method
from .memory.access import push
from .storage import Storage

SERIAL = 2**13  # multiplications with a vector that OpenBLAS gives to one thread, so that its bits never vary


def is_small(x: np.ndarray, y: np.ndarray) -> bool:
    """Return whether a product is one for NumPy."""
    if x.dtype != y.dtype or x.dtype.char not in "dFD" or not (0 < x.ndim <= 2 and 0 < y.ndim <= 2):
        return False
    rows, columns = math.prod(x.shape[:-1]), math.prod(y.shape[1:])
    return rows * columns * max(len(y), 1) <= SERIAL * (MATRICES if min(rows, columns) > 1 else 1)


def multiplied(kind: type[Storage], method: Method, operands: Sequence[Any]) -> Any:
    """Return a small product, and None for other operands."""
    if (result := compiled.apply(method.address, tuple(operands), compiled.UNKNOWN)) is not NotImplemented:
        return result
    a, b = operands
    if (
        type(a) is not kind
        or type(b) is not kind
        or not is_small(x := a._data, y := b._data)
        or x.shape[-1] != len(y)
    ):
        return None
    memory = at_once(quietly, (x.dot, y), (each._variable for each in operands), None)
    if memory is not BUSY:
        return kind._of_memory(memory, None) if memory.shape else kind._of_number(memory)
    array = kind._of_pending(out := np.empty(x.shape[:-1] + y.shape[1:], x.dtype))
    work = functools.partial(quietly, lambda: np.copyto(out, x.dot(y)))
    push(work, method.op.name, [a._access, b._access], [array._access], True)
    return array
