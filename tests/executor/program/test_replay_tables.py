"""The tables that a program builds have the columns that the replay kernels read."""

import numpy as np
from memory_checker import bound_sizing, table, units_and_needs

import treadle as td
from treadle.kernels import control


def test_each_column_holds_what_its_name_says():
    x = td.sym.Variable("x")
    sizing = bound_sizing(td.sym.tanh(td.sym.tanh(x)).bind(x=np.ones(200_000, "f4"), backend="none"))
    steps, calls = sizing.program.steps, table(sizing, "calls", "patches", control.Call)
    assert [(call.kernel, call.tiles) for call in calls] == [(s.kernel.address, s.tiles) for s in steps]
    (first, second), needs = units_and_needs(sizing)
    assert (second.first_call, second.end_call, second.tiles) == (1, 2, steps[1].tiles)
    assert second.counters - first.counters == control.LINE * (1 + first.ranges)
    assert needs == [[], [0]]
    patches = table(sizing, "patches", "units", control.Patch)
    assert [(patch.slot, patch.offset) for patch in patches] == [(0, 0), (1, 0)]
    assert patches[0].word < calls[1].args <= patches[1].word
