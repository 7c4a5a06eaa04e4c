"""Cutting a product into tasks, by a model of their cost.

A task takes some strips of rows and some panels of columns. The cut never changes the order in which any
sum is added up, so it may depend on the machine without changing any result.
"""

import functools
from typing import NamedTuple

from treadle.kernels import CORES
from treadle.kernels.arguments.products import Grid

from ..layout import ceil_div

CACHED_BYTES = 2**19  # what one core's second-level cache can be trusted to keep
STREAMED_BYTES = 2**22  # larger data is taken to come from main memory, and is prefetched

_CLAIM = 250  # nanoseconds to claim and set up a task
_LONGEST = 2e6  # nanoseconds: longer tasks would hold up Ctrl-C
_STRAGGLING = 0.1  # the share of a task that the last thread is expected to lag by


class Costs(NamedTuple):
    """Rough nanoseconds within a task."""

    block: float  # for each strip and panel
    strip: float  # for each strip: finding or transforming its rows
    panel: float  # for each panel: waiting for its weights


class Cut(NamedTuple):
    """The size of a task, how many there are each way, and the time of them all."""

    strips: int
    panels: int
    downs: int
    acrosses: int
    cost: float

    def grid(self, height: int, down_step: int, across_step: int) -> Grid:
        """Return the cut for a kernel whose strips have `height` rows, with the tasks in the given order."""
        counts = {"panels": self.panels, "downs": self.downs, "acrosses": self.acrosses}
        return Grid(rows=self.strips * height, down_step=down_step, across_step=across_step, **counts)


def weight_time(panel_bytes: int, total_bytes: int) -> float:
    """Return the time that a task loses to a panel's weights, most of which are prefetched."""
    return panel_bytes / (300 if total_bytes <= CACHED_BYTES else 80)


@functools.lru_cache(maxsize=1024)
def cut(groups: int, strips: int, panels: int, most_strips: int, costs: Costs) -> Cut:
    """Return the cut that should end soonest on this machine's cores."""

    def candidate(downs: int, acrosses: int) -> tuple[float, Cut]:
        down, across = ceil_div(strips, downs), ceil_div(panels, acrosses)
        largest = down * across * costs.block + down * costs.strip + across * costs.panel + _CLAIM
        total = strips * panels * costs.block + acrosses * strips * costs.strip
        total = groups * (total + downs * panels * costs.panel + downs * acrosses * _CLAIM)
        end = min(ceil_div(groups * downs * acrosses, CORES) * largest, total / CORES + largest / 2)
        end = max(end, total / CORES) + _STRAGGLING * largest
        return end * (1.2 if largest > _LONGEST else 1), Cut(down, across, downs, acrosses, total)

    downs = {ceil_div(strips, size) for size in range(1, most_strips + 1)}
    acrosses = {ceil_div(panels, size) for size in (*range(1, 17), 24, 32, 64)}
    return min(candidate(d, a) for d in downs for a in acrosses)[1]
