"""Memory for large results, which is kept for the next one of the same size once its array has gone.

The C library hands such blocks back to the system, which then clears each page again as it is first touched.
That takes longer than most formulas do.
"""

import contextvars
import ctypes
import functools
import math

import numpy as np

from treadle.graph import Shape
from treadle.kernels import Kernel
from treadle.kernels.arguments.eager import KEPT_BLOCKS, RECYCLED, Block, Pool

from . import c_api
from .c_api import OBJECT, WORD

_MOST = 2**26  # bytes that are kept, as glibc may for its own heap
_NAME = b"treadle".ljust(127, b"\0") + b"\1"  # with the version, how a PyDataMem_Handler starts


@functools.cache
def recycling_context() -> contextvars.Context:
    """Return a context in which NumPy's new arrays have such memory."""
    kind = ctypes.addressof(c_api.for_good(ctypes.create_string_buffer(b"mem_handler")))
    capsule = c_api.word_at(c_api.in_numpy(c_api.DEFAULT_HANDLER))
    default = c_api.function("PyCapsule_GetPointer", WORD, WORD, WORD)(capsule, kind) + len(_NAME)
    context, malloc, calloc, realloc, free = (WORD * 5).from_address(default)
    pool = Pool(
        context=context, malloc=malloc, free=free, least=RECYCLED, most=_MOST, users=0, count=0, held=0,
        blocks=[Block(address=0, size=0)] * KEPT_BLOCKS,
    )  # fmt: skip
    obtain, give_back = (Kernel("eager.memory", name).address for name in ("obtain", "give_back"))
    # NumPy's own `calloc` and `realloc` make no use of their context.
    words = *np.frombuffer(_NAME, np.int64), c_api.lasting_words(pool), obtain, calloc, realloc, give_back
    handler = c_api.function("PyCapsule_New", OBJECT, WORD, WORD, WORD)(c_api.lasting_words(words), kind, 0)
    made = contextvars.Context()
    made.run(ctypes.PYFUNCTYPE(OBJECT, OBJECT)(c_api.in_numpy(c_api.SET_HANDLER)), handler)
    return made


def new_array(shape: Shape, dtype: np.dtype, strides: Shape | None = None) -> np.ndarray:
    """Return an array for a result, whose elements are not set."""
    if math.prod(shape) * dtype.itemsize < RECYCLED:
        return np.ndarray(shape, dtype, None, 0, strides)
    return recycling_context().copy().run(np.ndarray, shape, dtype, None, 0, strides)
