"""Concatenation in place: an image that is to be joined by channels is made inside the joined one."""

from collections.abc import Callable, Iterable

import numpy as np

from treadle.graph import Node, Shape, Value

from .layout import channels_last
from .view import View


class Concatenations:
    """The place of each value in the first concatenation of channels that reads it."""

    def __init__(self, nodes: Iterable[Node] = ()) -> None:
        self._places: dict[Value, tuple[Value, int]] = {}  # the joined value, and the first channel there
        self._views: dict[Value, View] = {}
        for node in nodes:
            if node.op != "concatenate":
                continue
            whole, start = node.outputs[0], 0
            if len(whole.shape) > 2 and node.attrs["axis"] % len(whole.shape) == 1:
                for value in node.inputs:
                    if value.dtype == whole.dtype:
                        self._places.setdefault(value, (whole, start))
                    start += value.shape[1]

    def slot(self, node: Node, empty: Callable[[Shape, np.dtype, Shape], View]) -> View | None:
        """Return the channels-last view that the result of `node` should be written to, or None.

        A concatenation itself has one only if an operand was written there: if not, it is free to follow
        its operands' layout. `empty(shape, dtype, order)` allocates.
        """
        value, nested = node.outputs[0], []
        if value not in self._places or node.op == "concatenate":
            return self._views.get(value)
        while value in self._places and value not in self._views:
            nested.append(value)
            value = self._places[value][0]
        if value not in self._views:
            self._views[value] = empty(value.shape, value.dtype, channels_last(len(value.shape)))
        for part in reversed(nested):
            whole, start = self._places[part]
            self._views[part] = self._views[whole].narrow(1, start, part.shape[1])
        return self._views[node.outputs[0]]
