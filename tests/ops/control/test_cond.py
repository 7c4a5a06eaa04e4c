"""`td.sym.cond`."""

import numpy as np
import pytest
from support import assert_close, assert_same, normal

import treadle as td
from treadle import sym

X, FLAG = sym.Variable("x"), sym.Variable("flag", dtype="bool")


def test_each_run_takes_its_own_branch_in_one_program():
    calls = []

    def doubled(a, b):
        calls.append("true")
        return a * 2, {"sum": (a + b).sum()}

    y, more = sym.cond(X.sum() > 0, doubled, lambda a, b: (sym.exp(a), {"sum": b.max()}), X, X + 1)
    model = td.Model(sym.Group([y, more["sum"]]))
    for seed in range(8):
        x = normal(20 + seed, seed=seed)
        expected = (x * 2, (2 * x + 1).sum()) if x.sum() > 0 else (np.exp(x), x.max() + 1)
        for result, wanted in zip(model.run(x=x), expected, strict=True):
            assert_close(result, wanted, 1e-4)
    assert calls == ["true"]
    assert model.statistics().lowerings == 1


def test_the_branch_not_taken_does_not_run():
    seen = []
    noted = td.ops.register("noted_in_branch", lambda x: seen.append(1) or x, shape=lambda x: x)
    index = sym.Variable("index", dtype="int64")
    model = td.Model(sym.cond(FLAG, lambda: noted(X[index]), lambda: X[0] * 3))
    assert model.run(x=np.float32([1, 2]), index=99, flag=False)[0] == 3
    assert not seen
    with pytest.raises(IndexError, match="index 99 is out of range"):
        model.run(x=np.float32([1, 2]), index=99, flag=True)
    assert model.run(x=np.float32([1, 2]), index=1, flag=True)[0] == 2
    assert seen == [1]


def test_branches_may_differ_in_shape_and_one_need_not_fit():
    model = td.Model(sym.cond(FLAG, lambda: X.reshape(2, 2), lambda: X[X > 1]) + 1)
    assert_same(model.run(x=np.float32([1, 2, 3]), flag=False)[0], np.float32([3, 4]))
    assert_same(model.run(x=np.float32([1, 2, 3, 4]), flag=True)[0], np.float32([[2, 3], [4, 5]]))
    with pytest.raises(ValueError, match="reshape"):
        model.run(x=np.float32([1, 2, 3]), flag=True)


def test_a_predicate_that_follows_from_sizes_folds():
    x = sym.Variable("x", ("n",))
    executor = sym.cond(x.shape[0] > 3, lambda: x[:3], lambda: -x).bind(x=normal(5))
    assert "cond" not in [node.op for node in executor.symbol.nodes]
    for n in (5, 2, 9, 3):
        a = normal(n)
        assert_same(executor.run(x=a)[0], a[:3] if n > 3 else -a)


def test_results_are_new_arrays_even_if_a_branch_passes_them_through():
    first, second = sym.cond(FLAG, lambda: (X, X), lambda: (X[:1], X))
    x = normal(3)
    a, b = td.Model(sym.Group([first, second, X])).run(x=x, flag=True)[:2]
    assert not np.shares_memory(a, b)
    assert not np.shares_memory(a, x)
    assert_same(b, x)


@pytest.mark.parametrize("flag", [False, True])
def test_the_gradient_is_that_of_the_branch_taken(flag):
    x, w = normal(4, seed=1), normal(4, seed=2)
    y = sym.cond(FLAG, lambda a: a * sym.Variable("w"), lambda a: sym.sqrt(a * a + 1), X * 3).sum()
    executor = y.bind(x=x, w=w, flag=np.array(flag), grad_req="write")
    executor.forward(is_train=True)
    executor.backward()
    assert_close(executor.grad_dict["x"].numpy(), 3 * w if flag else 9 * x / np.sqrt(9 * x * x + 1))
    assert_close(executor.grad_dict["w"].numpy(), 3 * x * flag)


def test_weights_inside_a_branch_get_their_shapes():
    y = sym.cond(FLAG, lambda: sym.linear(X, sym.Variable("w", (5, None))), lambda: X[:, :5])
    assert y.simple_bind(x=(2, 7), flag=()).arg_dict["w"].shape == (5, 7)


def test_named_sizes_pass_through():
    x = sym.Variable("x", ("batch", 3))
    assert sym.cond(FLAG, lambda: x + 1, lambda: x * 2).shape == ("batch", 3)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda x: sym.cond(FLAG, lambda: x, lambda: (x, x)), TypeError, "of the form symbol, got"),
        (lambda x: sym.cond(FLAG, lambda: x, lambda: x > 0), TypeError, "float32 and bool"),
        (lambda x: sym.cond(x > 0, lambda: x, lambda: x), ValueError, "one element for the predicate"),
        (lambda x: sym.cond(FLAG, lambda: None, lambda: None), TypeError, "returns symbols"),
        (lambda x: sym.cond(FLAG, lambda: "a", lambda: x), TypeError, "expected a symbol"),
    ],
)
def test_misuse_is_refused_on_its_line(make, error, message):
    with pytest.raises(error, match=message):
        make(sym.Variable("x", (3,), "float32"))


def test_nesting_has_a_limit():
    def nested(depth):
        return sym.cond(FLAG, lambda: nested(depth - 1) + 1, lambda: X) if depth else X

    assert td.Model(nested(32)).run(x=np.float32(0), flag=True)[0] == 32
    with pytest.raises(ValueError, match="nest at most 32 deep"):
        nested(33)
