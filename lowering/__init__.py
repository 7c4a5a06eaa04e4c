"""Turning typed nodes into steps, which are kernel calls on views of buffers. Not public."""

from .buffers import ALIGNMENT, Buffer, Derivation, Source, aligned_empty
from .constants import Constants
from .formula import Formula, expression
from .lowering import Lowering, Overrides
from .shortcuts import ShortcutFailed, Shortcuts, scaled_weight
from .steps import Label, Place, Step
from .view import KnownType, View

__all__ = [
    "ALIGNMENT", "Buffer", "Constants", "Derivation", "Formula", "KnownType", "Label", "Lowering",
    "Overrides", "Place", "ShortcutFailed", "Shortcuts", "Source", "Step", "View", "aligned_empty",
    "expression", "scaled_weight",
]  # fmt: skip
