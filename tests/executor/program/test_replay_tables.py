"""The tables that a program builds have the columns that the replay kernels read."""

import numpy as np

import treadle as td
from treadle.kernels import control


def test_each_column_holds_what_its_name_says():
    x = td.sym.Variable("x")
    program = (
        td.sym.tanh(td.sym.tanh(x)).bind(x=np.ones(200_000, "f4"), backend="none")._planner.bound.program
    )
    tables, steps = program.tables, program.steps
    calls = [control.Call(*row) for row in tables.calls.tolist()]
    assert [(call.kernel, call.tiles) for call in calls] == [(s.kernel.address, s.tiles) for s in steps]
    first, second = (control.Unit(*row) for row in tables.units.tolist())
    assert (second.first_call, second.end_call, second.tiles) == (1, 2, steps[1].tiles)
    assert second.counters - first.counters == control.LINE * (1 + first.ranges)
    assert tables.needs[second.first_need : second.end_need].tolist() == [0]
    patches = [control.Patch(*row) for row in tables.patches.tolist()]
    assert [(patch.slot, patch.offset) for patch in patches] == [(0, 0), (1, 0)]
    assert patches[0].word < calls[1].args <= patches[1].word
