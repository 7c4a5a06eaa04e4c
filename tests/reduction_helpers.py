"""Layouts and inspection for the tests of reductions."""

import numpy as np

import treadle as td
from treadle.graph import TensorType
from treadle.ops._internal import Lowering, Source


def layouts(x):
    """The same values in C order, in Fortran order, reversed, and with gaps."""
    yield x
    yield np.asfortranarray(x)
    yield np.flip(np.flip(x).copy())
    wide = np.zeros([2 * size + 1 for size in x.shape], x.dtype)
    gapped = wide[(slice(1, None, 2),) * x.ndim]
    gapped[...] = x
    yield gapped


def scrambled(rng, dtype="float32"):
    """Small whole numbers, with ties, in a random shape and a layout that may be reversed or broadcast."""
    sizes = [1, 2, 3, 5, 16, 17, 33, 70, 300, 5000]
    while np.prod(shape := rng.choice(sizes, rng.integers(1, 5))) > 200_000:
        pass
    steps = rng.choice([1, 1, 1, -1, 2, 0], len(shape))
    base = rng.integers(-9, 10, np.maximum(shape * abs(steps), 1)).astype(dtype)
    view = np.broadcast_to(base[tuple(slice(None, None, step or 1) for step in steps)], shape)
    return view.transpose(rng.permutation(len(shape)))


def lowered(op, x, **attrs):
    """The steps of one op on an array's layout."""
    lowering = Lowering()
    strides = tuple(stride // x.itemsize for stride in x.strides)
    getattr(td.nd, op)(lowering.input("x", TensorType(x.dtype, x.shape), strides), **attrs)
    return lowering.steps


def temporary_bytes(steps):
    buffers = {buffer for step in steps for buffer in step.writes if buffer.source is Source.TEMPORARY}
    return sum(buffer.high for buffer in buffers) + max(step.scratch for step in steps)
