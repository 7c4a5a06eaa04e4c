"""The older spellings of what is in `ir.py` and `printer.py`."""

from .ir import Graph, nodes_between
from .printer import render

__all__ = ["Graph", "nodes_between"]

Graph.__str__ = render  # type: ignore[method-assign,assignment]
