"""Which plans are kept, and what they share."""

import numpy as np
import pytest
from support import assert_same

import treadle as td
from treadle.executor.array import eager as _eager
from treadle.executor.program.program import Program
from treadle.lowering import Derivation
from treadle.sym import Variable


def count_calls(monkeypatch, owner, name, counts=lambda result: True):
    calls, original = [], getattr(owner, name)

    def counted(*args, **kwargs):
        result = original(*args, **kwargs)
        calls.extend([0] * counts(result))
        return result

    monkeypatch.setattr(owner, name, counted)
    return calls


def test_a_shape_in_steady_use_is_sized_once(monkeypatch):
    executor = (Variable("x", ("n",)) + 1).bind(x=np.ones(500))
    sizings = count_calls(monkeypatch, Program, "sized")
    for size in range(3, 143):
        assert executor.run(x=np.ones(2))[0].tolist() == [2, 2]
        executor.run(x=np.ones(size))
    assert len(sizings) == 141
    assert len(executor._planner.routes) == 64


def test_an_eager_op_is_lowered_for_its_first_shape_and_then_for_all(monkeypatch):
    for cache in ("_lowered", "_sized"):
        monkeypatch.setattr(_eager, cache, _eager.Recent(4))
    lowerings = count_calls(monkeypatch, _eager.LoweredOp, "__init__")
    for size in range(3, 23):
        x = np.arange(5.0 * size).reshape(size, 5)
        assert_same(td.nd.add(td.nd.array(x, "f8"), 1, name="a task").numpy(), x + 1)
        np.testing.assert_allclose(td.nd.tanh(td.nd.array(x, "f8"), name="a task").numpy(), np.tanh(x))
    assert len(lowerings) == 4


@pytest.mark.parametrize(
    "weight",
    [
        lambda data: td.sym.constant(data),
        lambda data: td.sym.constant(data.T.copy()).T,
        lambda data: td.sym.constant(data.astype("f2")).astype("f4"),
        lambda data: td.sym.constant(data) * Variable("scale"),
    ],
)
def test_constants_are_packed_once_for_all_plans(weight, monkeypatch):
    data = np.random.default_rng(0).integers(-2, 3, (128, 192)).astype("f4")
    packed = count_calls(monkeypatch, Derivation, "materialise", lambda array: array.size >= data.size)
    symbol = Variable("x") @ weight(data)
    given = {"x": np.ones((16, 128), "f4"), "scale": np.float32(1)}
    executor = symbol.bind({name: given[name] for name in symbol.list_arguments()})
    for rows in range(16, 24):
        x = np.ones((rows, 128), "f4")
        assert_same(executor.run(x=x)[0] + 0, x @ data + 0)
    assert len(packed) == 1
