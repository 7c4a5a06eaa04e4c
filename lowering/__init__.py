"""Turning typed nodes into steps, which are kernel calls on views of buffers. Not public."""

from .constants import Constants
from .formula import Formula, expression
from .lowering import Lowering
from .shortcuts import ShortcutFailed, Shortcuts, scaled_weight
from .steps import ALIGNMENT, Buffer, Derivation, Place, Source, Step, aligned_empty
from .view import View

__all__ = [
    "ALIGNMENT",
    "Buffer",
    "Constants",
    "Derivation",
    "Formula",
    "Lowering",
    "Place",
    "ShortcutFailed",
    "Shortcuts",
    "Source",
    "Step",
    "View",
    "aligned_empty",
    "expression",
    "scaled_weight",
]  # fmt: skip
