"""An independent check of a memory plan."""

import ctypes
import itertools

import numpy as np

from treadle.kernels import control
from treadle.kernels.arguments.sizing import TOTALS


def table(sizing, start, end, row):
    """Return the cells between two of a program's tables as rows."""
    tables = sizing.program.tables
    cells = sizing.block[getattr(tables, start) : getattr(tables, end)]
    return [row(*cells) for cells in np.reshape(cells, (-1, len(row._fields))).tolist()]


def units_and_needs(sizing):
    """Return the units of a sizing, and for each the numbers of those that it waits for."""
    units = table(sizing, "units", "end", control.Unit)[: sizing.stages[-1].end_unit if sizing.stages else 0]
    needs = ctypes.cast(
        int(sizing.block[sizing.program.tables.totals + TOTALS.needs]), ctypes.POINTER(ctypes.c_int64)
    )
    return units, [needs[unit.first_need : unit.end_need] for unit in units]


def bound_sizing(executor):
    return (executor._planner.bound_training or executor._planner.bound).sizing


def clashes(sizing, waits=True):
    """Return the pairs of buffers that share bytes though some legal order of steps has both live.

    This trusts nothing of the planner but the offsets and the waits that the replay really obeys. Without
    `waits`, a unit waits only for those whose results it reads.
    """
    steps, before = sizing.program.steps, []
    units, needs = units_and_needs(sizing)
    unit_of = {step: n for n, unit in enumerate(units) for step in range(unit.first_call, unit.end_call)}
    for stage in sizing.stages:
        for step in range(stage.first_step, stage.end_step):
            direct = set(range(stage.first_step))
            if not waits:
                direct.update(i for i in range(step) if set(steps[i].writes) & set(steps[step].reads))
            elif step in unit_of:
                direct.update(range(units[unit_of[step]].first_call, step))
                for needed in needs[unit_of[step]]:
                    direct.update(range(units[needed].first_call, units[needed].end_call))
            before.append(direct.union(*[before[earlier] for earlier in direct]))
    places = {b: int(sizing.block[cell]) for b, cell in sizing.program.host.cell_of.items()}
    ends = {b: low + sizing.values.of(b.high) for b, low in places.items()}
    uses = {b: [i for i, s in enumerate(steps) if b in s.reads or b in s.writes] for b in places}

    def ends_before(first, second):
        return all(
            i in before[j] or (i == j and (second, first) in steps[i].overwrites)
            for i, j in itertools.product(uses[first], uses[second])
        )

    assert max(ends.values(), default=0) <= sizing.arena_bytes
    return [
        (a.origin, b.origin)
        for a, b in itertools.combinations(places, 2)
        if places[a] < ends[b] and places[b] < ends[a] and not (ends_before(a, b) or ends_before(b, a))
    ]
