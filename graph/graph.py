"""The older spellings of what is in `ir.py` and `printer.py`."""

from .ir import Graph
from .printer import render

__all__ = ["Graph"]

Graph.__str__ = render  # type: ignore[method-assign,assignment]
