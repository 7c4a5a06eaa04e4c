"""Getting the pages for a large model's packed weights on another core, while its first plan is made.

A new page takes longer to get than to fill, and in a virtual machine up to ten times as long.
"""

import contextlib
import mmap
import threading
from collections.abc import Mapping

import numpy as np

from treadle.graph import Graph
from treadle.host.fork import ProcessLock
from treadle.host.interrupts import interrupts_deferred

from .derived import Parameter

_PIECE = 2**24  # bytes that are touched without the GIL, which takes milliseconds to get back
_MOST = 2**30  # more than can be touched during a lowering


def bytes_to_pack(graph: Graph, parameters: Mapping[str, Parameter]) -> int:
    """Estimate the packed weights, as the matrices of floats that are not resident and are read whole.

    One that is not packed after all takes as much memory when it is read, and room is left for the largest
    original, which is resident while it is packed. So getting the pages early raises no peak.
    """
    sizes = [0]
    for value in graph.inputs:
        parameter = parameters.get(value.name)
        if parameter and parameter.spilled and parameter.array.dtype.kind == "f":
            sizes.append(parameter.array.nbytes * any(node.op != "take" for node in graph.consumers(value)))
    return min(sum(sizes) - max(sizes), _MOST)


class Prefaulter:
    """A block of new memory, whose pages a thread touches until someone takes it."""

    def __init__(self, nbytes: int) -> None:
        self._blocks, self._lock = [np.empty(nbytes, np.uint8)], ProcessLock()
        self._is_wanted = False
        if nbytes:
            with interrupts_deferred(), contextlib.suppress(RuntimeError):  # there may be no more threads
                threading.Thread(target=self._touch, args=[nbytes], name="treadle-prefault").start()

    def _touch(self, nbytes: int) -> None:
        for start in range(0, nbytes, _PIECE):
            with self._lock():
                if self._is_wanted:
                    return
                self._blocks[0][start : start + _PIECE : mmap.PAGESIZE] = 0

    def take(self, most: int) -> np.ndarray | None:
        """Stop the thread. The first caller gets the block, cut down to at most so many bytes."""
        self._is_wanted = True
        with self._lock():
            block = self._blocks.pop() if self._blocks else None
        if block is not None:
            block.resize(min(len(block), most), refcheck=False)
        return block
