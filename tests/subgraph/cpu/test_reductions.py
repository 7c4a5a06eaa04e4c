"""Elementwise producers fused into reductions."""

import numpy as np
import pytest
from support import assert_close, normal, run

import treadle as td
from treadle.subgraph.cpu.reductions import FuseReductions

BACKEND = [FuseReductions()]


def regions(symbol, backend=BACKEND, **shapes):
    nodes = symbol.optimize_for(backend, shapes).nodes
    return [node.op if node.subgraph is None else [n.op for n in node.subgraph.nodes] for node in nodes]


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(
    "op", ["sum", "mean", "max", "argmax", "any", "var", "var_mean", "norm", "logsumexp", "cumsum"]
)
def test_fused_equals_unfused(op, axis):
    def program(x, row):
        return list(getattr(td.sym, op)((x - row) * 0.5, axis=axis))

    x, row = normal(700, 300), normal(300)
    symbol = td.sym.Group(program(td.sym.Variable("x"), td.sym.Variable("row")))
    assert regions(symbol, x=x.shape, row=row.shape) == [["subtract", "multiply", op]]
    pairs = zip(run(program, x, row, backend=BACKEND), run(program, x, row, backend="none"), strict=True)
    for fused, unfused in pairs:
        assert_close(fused.astype("f8"), unfused.astype("f8"), 1e-6)


def test_mixed_layouts_dtypes_and_a_value_used_twice():
    def program(x, y):
        difference = x - y
        return [(difference * difference).sum(axis=(0, 2)), (x > y).sum(), td.sym.topk(-x, 3)[1]]

    x, y = normal(20, 30, 40), (3 * normal(40, 30, 20)).astype("int8").T
    squares, count, lowest = run(program, x, y, backend=BACKEND)
    assert_close(squares, ((x.astype("f8") - y) ** 2).sum(axis=(0, 2)))
    assert count == (x > y).sum()
    assert (lowest == x.argsort(kind="stable")[..., :3]).all()


def test_no_intermediate_has_the_size_of_the_operand():
    x, y = normal(3000, 1), normal(1, 2000)
    symbol = abs(td.sym.Variable("x") - td.sym.Variable("y")).min(axis=1)
    executor = symbol.bind({"x": x, "y": y}, backend=BACKEND)
    assert executor.memory.arena_bytes < 4 * x.size * y.size / 100
    assert_close(executor.run()[0], abs(x - y).min(axis=1))


def test_values_that_others_read_stay_outside():
    x = td.sym.Variable("x")
    shared = td.sym.exp(x * 2)
    symbol = shared / (shared + 1).sum()
    assert regions(symbol, x=(4, 5)) == ["multiply", "exp", ["add", "sum"], "divide"]
    assert regions(td.sym.Group([shared, shared.sum()]), x=(4, 5)) == ["multiply", "exp", "sum"]


def test_producers_that_broadcasting_would_repeat_stay_outside():
    x, row = td.sym.Variable("x"), td.sym.Variable("row")
    symbol = (x * td.sym.exp(row)).sum()
    assert regions(symbol, x=(4, 5), row=(5,)) == ["exp", ["multiply", "sum"]]
    data = {"x": normal(4, 5), "row": normal(5)}
    early = symbol.optimize_for(BACKEND)  # no shapes are known, so the region takes `exp` too
    assert_close(early.bind(data, backend="none").run()[0], (data["x"] * np.exp(data["row"])).sum())


def test_a_region_is_capped():
    y = td.sym.Variable("x")
    for _ in range(5):
        y = td.sym.tanh(y)
    assert regions(y.sum(), [FuseReductions(max_nodes=2)], x=(9,)) == [*["tanh"] * 3, ["tanh", "tanh", "sum"]]


@pytest.mark.parametrize("order", [1, 2, "nuc", "fro"])
def test_matrix_norms(order):
    x = normal(6, 7)
    assert_close(run(lambda v: td.sym.norm(v + 1, order), x, backend=BACKEND), np.linalg.norm(x + 1, order))


def test_empty_operands():
    total, none = run(lambda v: [(v + 1).sum(0), (v * 2).max(1)], np.zeros((0, 3), "f"), backend=BACKEND)
    assert (total.tolist(), none.shape) == ([0, 0, 0], (0,))
