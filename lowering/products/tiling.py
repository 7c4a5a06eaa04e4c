"""Cutting a product into tasks, by a model of their cost.

A task takes some strips of rows and some panels of columns. The cut never changes the order in which any
sum is added up, so it may depend on the machine without changing any result.
"""

import functools
from typing import NamedTuple

from treadle.graph.sizes import computed, if_less, larger, remembered
from treadle.graph.sizes.values import savable
from treadle.kernels import CORES, target
from treadle.kernels.arguments.products import Grid
from treadle.kernels.cuts import CLAIM, PACKING, best_cut

from ..layout import ceil_div

CACHED_BYTES = 2**19  # what one core's second-level cache can be trusted to keep
STREAMED_BYTES = 2**22  # larger data is taken to come from main memory, and is prefetched
_KEPT_BYTES = 2**17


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
    return panel_bytes / if_less(CACHED_BYTES, total_bytes, 80, 300)


def is_streamed(nbytes: int) -> int:
    """Return 1 if weights that a run arranges should be written past the caches, and otherwise 0.

    Every thread has read their memory in the run before. On Zen, taking it back from other groups of cores
    costs more than writing to main memory, from which a product prefetches in time.
    """
    return if_less(_KEPT_BYTES, nbytes, 1, 0) if target().is_zen else 0


cached_best_cut = savable(functools.lru_cache(maxsize=1024)(best_cut))


@remembered
def cut(groups: int, strips: int, panels: int, most_strips: int, costs: Costs, band: int = 1) -> Cut:
    """Return the cut that should end soonest on this machine's cores, in whole bands of panels if it can."""
    block, strip, panel = (cost if isinstance(cost, float) else cost * 1.0 for cost in costs)
    args = groups, strips, panels, most_strips, band, CORES, block, strip, panel
    packed = computed(cached_best_cut, *args, low=PACKING + 1, high=2**31)
    down, across = packed // PACKING, larger(packed % PACKING, 1)
    downs, acrosses = ceil_div(strips, down), ceil_div(panels, across)
    total = strips * (panels * block + acrosses * strip) + downs * (panels * panel + acrosses * CLAIM)
    return Cut(down, across, downs, acrosses, groups * total)
