"""Users' formulas and numba loops."""

import math
import pickle

import numpy as np
import pytest
from support import assert_close, assert_same, normal, python, run

import treadle as td

X = td.sym.Variable("x")


@td.ops.elementwise
def softclip(x, limit):
    return limit * td.sym.tanh(x / limit)


@td.ops.kernel(gradient=lambda g, y, x, scale: (td.sym.flip(td.sym.flip(g, 0).cumsum(0), 0) * scale, None))
def running_total(x, scale, out):
    for i in range(x.shape[0]):
        for j in range(x.shape[1]):
            out[i, j] = x[i, j] * scale + (out[i - 1, j] if i else 0)


def count(x, counts):
    for value in x:
        counts[value] += 1


tallied = td.ops.kernel(count, name="tallied", shape=lambda x, bins: (bins,))


def gradient(symbol, x):
    executor = symbol.sum().bind(x=x, grad_req="write")
    executor.forward(is_train=True)
    executor.backward()
    return executor.grad_dict["x"].numpy()


def test_a_formula_takes_symbols_arrays_and_numbers():
    x, limit = normal(50, 3), np.float32([1, 2, 3])
    expected = limit * np.tanh(x / limit)
    for actual in (
        softclip(td.array(x), limit),
        softclip(x, limit=limit),
        run(lambda v: softclip(v, limit), x),
    ):
        assert_close(actual, expected, 1e-6)
    assert softclip(x, 2.0).dtype == np.float32
    assert softclip(1, 2.0).item() == pytest.approx(2 * math.tanh(0.5))


def test_a_formula_fuses_and_has_a_gradient():
    x = normal(40)
    assert len((softclip(X + 1, 2) * X).bind(x=x).symbol.nodes) == 1
    assert_close(gradient(softclip(X, 2), x), 1 - np.tanh(x / 2) ** 2, 1e-5)


def test_a_formula_never_returns_its_operand():
    x = td.array([1.0, 2.0])
    same, double = td.ops.elementwise(lambda v: (v, 2 * v))(x)
    x += 1
    assert (same.tolist(), double.tolist()) == ([1, 2], [2, 4])


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        (lambda x: x - x.sum(), "only elementwise ops in the formula, got sum"),
        (lambda x: x if x > 0 else -x, "where"),
        (lambda x: math.sin(x), "real number"),
        (lambda x: None, "compute from its operands"),
    ],
)
def test_what_is_no_formula_is_refused(formula, message):
    with pytest.raises(TypeError, match=message):
        td.ops.elementwise(formula)(td.array(1.0))


def test_saved_graphs_need_a_loop_but_no_formula(tmp_path):
    x, formula, loop = normal(4, 3), tmp_path / "formula.safetensors", tmp_path / "loop.safetensors"
    td.Model(softclip(X, 2.0)).save(formula)
    td.Model(running_total(X, 2)).save(loop)
    assert_same(td.load(loop).run(x)[0], running_total(x, 2).numpy())
    assert_same(
        pickle.loads(pickle.dumps(running_total(X, 2))).bind(x=x).run()[0], running_total(x, 2).numpy()
    )
    script = f"""
import numpy as np, pytest, treadle as td
assert td.load({str(formula)!r}).run(np.float32([100]))[0].item() == 2
with pytest.raises(ValueError, match="running_total"):
    td.load({str(loop)!r})
print("done")
"""
    assert "done" in python(script)


def test_a_loop_is_a_native_step_for_any_shape_and_layout():
    executor = running_total(X + 1, 2).bind(x=normal(5, 3))
    assert executor._planner.bound.program.is_native
    for x in normal(5, 3), normal(9, 4).T, normal(20, 7)[::-2], normal(0, 3):
        assert_close(executor.run(x=x)[0], 2 * (x + 1).cumsum(0), 1e-5)
        assert_close(running_total(x, 0.5), x.cumsum(0) / 2, 1e-5)
    assert_same(gradient(running_total(X, 2), normal(3, 1)), np.float32([[6], [4], [2]]))


def test_results_start_as_zeros_in_every_run():
    executor = (tallied(X, bins=3) + 1).bind(x=np.array([2, 0, 2]))
    assert [executor.run()[0].tolist() for _ in range(2)] == [[2, 1, 3]] * 2


def test_several_results_and_constants():
    @td.ops.kernel(outputs=2, shape=lambda x, flag: [(), x], dtype=lambda x, flag: [x, bool], pure=True)
    def peak(x, flag, best, is_best):
        best[()] = x.max() if flag else x.min()
        is_best[:] = x == best[()]

    for results in peak([1, 5, 2], True), peak(td.sym.constant([9, 5, 7]), False).bind().run():
        assert [y.tolist() for y in results] == [5, [False, True, False]]


@pytest.mark.parametrize("index", [3, -4, 2**40])
def test_an_index_out_of_range_raises(index):
    with pytest.raises(IndexError):
        tallied(np.array([0, index]), bins=3).numpy()
    with pytest.raises(IndexError):
        run(lambda x: tallied(x, bins=3), np.array([0, index]))
    assert tallied(np.array([0, -1]), bins=3).tolist() == [1, 0, 1]


def test_a_loops_own_error_arrives():
    @td.ops.kernel(check_bounds=False)
    def picky(x, out):
        if x[0] < 0:
            raise ValueError("expected a positive start")
        out[0] = 1 / x[0]

    assert picky(np.zeros(1)).item() == np.inf
    with pytest.raises(ValueError, match="expected a positive start"):
        picky(-np.ones(1)).numpy()


def test_bad_loops_and_calls_are_refused():
    def writes_operand(x, out):
        x[0] = 1

    for call, message in [
        (lambda: td.ops.kernel(writes_operand)(np.ones(2)), "read-only"),
        (lambda: td.ops.kernel(lambda x, out: x, name="returns_one")(np.ones(2)), "return nothing"),
        (lambda: running_total(np.ones((2, 2))), "not 1 operands and 1 results"),
        (lambda: running_total(np.ones((2, 2)), scale=2), "by position"),
        (lambda: running_total(np.ones((2, 2), "f2"), 2), "float16"),
        (lambda: td.ops.kernel("name"), "expected a Python function"),
    ]:
        with pytest.raises(TypeError, match=message):
            call()
