"""Plans for more cores than the machine has: they have work for all, and their replays are right."""

import sys

import pytest
from memory_checker import bound_sizing, units_and_needs
from support import assert_same, normal

import treadle as td
from treadle.kernels import control

WORK = {
    "product": (lambda a, b: a @ b, [(512, 768), (768, 768)]),
    "convolution": (lambda x, w: td.sym.conv2d(x, w), [(2, 256, 56, 56), (128, 256, 1, 1)]),
    "attention": (td.sym.attention, [(1, 12, 512, 64)] * 3),
    "variance": (td.sym.var, [(2**25,)]),
    "columns": (lambda x: x.var(axis=0), [(2**17, 257)]),
    "formula": (td.sym.tanh, [(2**24,)]),
}


def plan_for(cores, monkeypatch):
    td.sym.Variable("x").simple_bind(x=(1,))  # imports all that plans
    for name, module in list(sys.modules.items()):
        if name.startswith("treadle.") and module is not control and "CORES" in vars(module):
            monkeypatch.setattr(module, "CORES", cores)


@pytest.mark.parametrize("work", WORK)
@pytest.mark.parametrize("cores", [8, 64])
def test_large_work_has_a_thread_and_a_tile_for_each_core(work, cores, monkeypatch):
    plan_for(cores, monkeypatch)
    function, shapes = WORK[work]
    named = dict(zip("abc", shapes, strict=False))
    sizing = bound_sizing(function(*map(td.sym.Variable, named)).simple_bind(named))
    steps = sizing.program.steps
    costliest = max(units_and_needs(sizing)[0], key=lambda unit: steps[unit.first_call].cost)
    assert sizing.threads == cores
    assert costliest.ranges >= 0.9 * cores  # one round of tiles for nearly all ends sooner than two rounds


def test_replays_agree_whatever_the_threads_and_whatever_the_frame_ran_before(monkeypatch):
    plan_for(16, monkeypatch)
    x = td.sym.Variable("x", ("n", 257))
    graph = td.sym.Group([td.sym.tanh(x).var(axis=0), td.sym.var(x), td.sym.tanh(x)])
    inputs = [normal(rows, 257) for rows in (9001, 2003)]
    alone = graph.bind({"x": inputs[0]}, backend="none", engine=td.engine.NaiveEngine())
    expected = [alone.run(x=data) for data in inputs]
    for workers in (3, 16):
        with td.engine.ThreadedEngine(workers) as engine:
            executor = graph.bind({"x": inputs[0]}, backend="none", engine=engine)
            assert bound_sizing(executor).threads == 16
            for which in (0, 0, 0, 1, 1, 0, 1, 1, 0, 0):
                for result, wanted in zip(executor.run(x=inputs[which]), expected[which], strict=True):
                    assert_same(result, wanted)
