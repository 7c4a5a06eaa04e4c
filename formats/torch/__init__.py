"""PyTorch's graphs of ATen ops as our graphs. Importing this imports torch, so it is done only on demand."""

from .decomposition import decompositions
from .table import Unsupported
from .translator import Fallback, is_supported, refusal, refusals, translate
from .values import DTYPES, type_of

__all__ = [
    "DTYPES",
    "Fallback",
    "Unsupported",
    "decompositions",
    "is_supported",
    "refusal",
    "refusals",
    "translate",
    "type_of",
]
