import random
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from random_graphs import random_graph
from support import assert_close, assert_same, normal, python

import treadle as td
from treadle.graph import infer, verify
from treadle.subgraph import OpNames, Property, PropertyError, Selector
from treadle.subgraph.backends import resolve_backend
from treadle.subgraph.partitioner import optimize
from treadle.sym import Group, Variable, cos, exp, sin


def regions(symbol):
    return [[inner.op for inner in node.subgraph.nodes] for node in symbol.nodes if node.subgraph is not None]


def check(symbol, backend, **inputs):
    """Partition, compare with the plain graph's results, and return the partitioned symbol."""
    before = str(symbol)
    executor = symbol.bind(inputs, backend=backend)
    verify(executor.symbol)
    assert executor.symbol.list_arguments() == symbol.list_arguments()
    assert executor.symbol.list_outputs() == symbol.list_outputs()
    for actual, expected in zip(executor.run(), symbol.bind(inputs, backend="none").run(), strict=True):
        assert_close(actual, expected)
    assert str(symbol) == before
    return executor.symbol


class Using(Property):
    """A property made of the given parts."""

    def selector(self):
        return self.options.get("selector", OpNames({"sin", "cos"}).selector)()

    def replace(self, subgraph):
        return self.options.get("replace", lambda inner: inner)(subgraph)


class Everything(Selector):
    def select(self, node):
        return True

    select_input = select_output = lambda self, node, other: True


def test_an_unselected_branch_makes_no_cycle():
    e = exp(Variable("x"))
    assert regions(check(sin(e) + cos(e), OpNames({"exp", "sin", "add"}), x=normal(5))) == [
        ["exp", "sin"],
        ["add"],
    ]


def test_two_regions_that_feed_each_other_make_no_cycle():
    a, b = sin(Variable("x")), cos(Variable("y"))
    symbol = Group([a + exp(b), b * td.sym.tanh(a)])
    found = regions(
        check(symbol, OpNames({"sin", "cos", "add", "multiply"}), x=normal(5), y=normal(5, seed=1))
    )
    assert sorted(op for region in found for op in region) == ["add", "cos", "multiply", "sin"]
    assert len(found) == 3


def test_one_port_for_each_value():
    e = exp(Variable("x"))
    inside = sin(e) * e + e
    symbol = Group([cos(inside), td.sym.tanh(inside), -inside])
    (region,) = [
        n
        for n in check(symbol, OpNames({"sin", "multiply", "add"}), x=normal(5)).nodes
        if n.subgraph is not None
    ]
    assert (len(region.inputs), len(region.outputs)) == (1, 1)


@pytest.mark.parametrize("backend", ["cpu", Using(selector=Everything)])
def test_odd_graphs(backend):
    x, w = Variable("x"), Variable("w")
    double = x + x
    symbol = Group([double, double, double, x, td.sym.relu(td.sym.linear(x, sin(w) * 2))])
    a, b = normal(2, 3), normal(4, 3)
    outputs = symbol.bind({"x": a, "w": b}, backend=backend).run()
    for actual, expected in zip(
        outputs, [a + a] * 3 + [a, np.maximum(a @ (np.sin(b) * 2).T, 0)], strict=True
    ):
        assert_close(actual, expected)
    assert not np.shares_memory(outputs[0], outputs[1])


@pytest.mark.parametrize("backend", ["cpu", OpNames({"batch_norm", "add"}), Using(selector=Everything)])
def test_arguments_and_states_keep_their_order(backend):
    e, d, c, b, a, gamma, beta, mean, var = map(
        Variable, ["e", "d", "c", "b", "a", "gamma", "beta", "mean", "var"]
    )
    symbol = e * (d + td.sym.batch_norm(td.sym.conv2d(c, b), gamma, beta, mean, var)) + a
    shapes = {"e": (1,), "d": (4, 1, 1), "c": (2, 3, 5, 5), "b": (4, 3, 1, 1), "a": (5,)}
    for partitioned in (symbol.optimize_for(backend), symbol.optimize_for(backend, shapes)):
        assert regions(partitioned)
        assert partitioned.list_arguments() == ["e", "d", "c", "b", "gamma", "beta", "a"]
        assert partitioned.list_auxiliary_states() == ["mean", "var"]
        assert partitioned.infer_shape(shapes) == symbol.infer_shape(shapes)
        arrays = [normal(*shape) for shape in symbol.infer_shape(shapes)[0]]
        states = [normal(4), normal(4) ** 2]
        assert_close(
            partitioned.bind(arrays, states).run()[0], symbol.bind(arrays, states, backend="none").run()[0]
        )


@pytest.mark.parametrize("hash_seed", [0, 1, 2])
def test_an_update_is_seen_by_later_reads_only(hash_seed):
    script = """
        import itertools, numpy as np, treadle as td

        @td.ops.register(mutates=[0])
        def bump(state, by):
            state += by
            return by

        s, x = td.sym.Variable("s"), td.sym.Variable("x")
        window, before = s.reshape(1, 1), s * x
        update = bump(s, x + 0)
        y = td.sym.Group([s * x + before, before, window[0], update])
        names = ["multiply", "add", "bump", "reshape"]
        subsets = [set(c) for n in range(1, 5) for c in itertools.combinations(names, n)]
        for backend in ["none", "cpu", *map(td.subgraph.OpNames, subsets)]:
            ex = y.bind({"x": np.float32([2])}, {"s": np.float32([1])}, backend=backend)
            print([[out.item() for out in ex.run()] for _ in range(2)], ex.aux_dict["s"].version)
    """
    lines = python(script, PYTHONHASHSEED=hash_seed).splitlines()
    assert set(lines) == {"[[8.0, 2.0, 1.0, 2.0], [16.0, 6.0, 3.0, 2.0]] 2"}


class Arbitrary(Selector):
    def __init__(self, rng):
        self.rng = rng

    def select(self, *nodes):
        return self.rng.random() < 0.7

    select_input = select_output = select

    def filter(self, nodes):
        return [node for node in nodes if self.rng.random() < 0.9]


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(st.integers(0, 2**32), st.integers(1, 25), st.booleans())
def test_any_selection_on_any_graph_gives_numpys_values_on_both_engines(seed, size, fuse):
    rng = random.Random(seed)
    symbol, inputs, expected = random_graph(rng, size)
    backend = [Using(selector=lambda: Arbitrary(rng)) for _ in range(2)] + ["cpu"] * fuse
    partitioned = infer(symbol, {name: td.sym.constant(a)._value.type for name, a in inputs.items()})
    for owner in resolve_backend(backend):
        partitioned = optimize(partitioned, [owner])
        verify(partitioned)
    executor = partitioned.bind(inputs, backend="none")
    with td.engine.ThreadedEngine(workers=3):
        threaded = executor.run()
    with td.engine.NaiveEngine():
        naive = executor.run()
    plain = symbol.bind(inputs, backend="none").run()
    for first, second, third, wanted in zip(threaded, naive, plain, expected, strict=True):
        assert_same(first, second)
        np.testing.assert_allclose(first, wanted, atol=1e-5)
        np.testing.assert_allclose(third, wanted, atol=1e-5)


def ladder(rungs):
    a = b = Variable("x")
    for _ in range(rungs):
        a, b = sin(a + b), -b * a
    return a + b


def count_calls(function):
    calls = 0

    def tick(frame, event, argument):
        nonlocal calls
        calls += 1

    sys.setprofile(tick)
    try:
        function()
    finally:
        sys.setprofile(None)
    return calls


class KeepsNothing(Everything):
    def filter(self, nodes):
        return []


@pytest.mark.parametrize(
    "backend", ["cpu", OpNames({"add", "multiply", "sin"}), Using(selector=KeepsNothing)]
)
def test_the_work_of_binding_is_linear(backend):
    small, large = ladder(64), ladder(640)
    small.simple_bind(x=(4,), backend=backend)  # compiles what both need
    large.simple_bind(x=(4,), backend=backend)
    work = [count_calls(lambda: symbol.simple_bind(x=(4,), backend=backend)) for symbol in (small, large)]  # noqa: B023
    assert work[1] < 12 * work[0]


def test_20000_nodes_need_no_recursion():
    symbol = ladder(5000)
    a = b = np.float32([0.5, -0.25])
    executor = symbol.bind({"x": a}, backend=OpNames({"add", "multiply", "sin"}))
    for _ in range(5000):
        a, b = np.sin(a + b), -b * a
    assert_close(executor.run()[0], a + b, 1e-3)
    assert str(symbol).count("\n") == 20_002


def test_replacements():
    symbol, x = exp(cos(sin(Variable("x")))), normal(7)
    by_symbol = Using(replace=lambda inner: Variable(inner.list_arguments()[0]) * 0 + 1)
    assert_close(symbol.bind(x=x, backend=by_symbol).run()[0], np.full(7, np.e))
    assert_close(symbol.optimize_for(by_symbol).bind(x=x.astype(float)).run()[0], np.full(7, np.e))
    assert_close(symbol.bind(x=x, backend=Using(replace=lambda inner: np.abs)).run()[0], np.exp(abs(x)))
    assert regions(check(symbol, Using(replace=lambda inner: None), x=x)) == []
    # An executor inside an executor.
    nested = Using(replace=lambda inner: lambda array: inner.bind(x=x).run(x=array))
    check(symbol, nested, x=x)


def test_selectors_see_types_and_backends_apply_in_order(monkeypatch):
    class Wide(Selector):
        def select(self, node):
            return node.outputs[0].shape == (9,) and node.inputs[0].dtype == np.float32

    td.subgraph.register_backend("wide_first", [Using(selector=Wide), OpNames({"sin", "cos"})])
    symbol = Group([cos(sin(Variable("x"))), cos(sin(Variable("y")))])
    monkeypatch.setenv("TREADLE_SUBGRAPH_BACKEND", "wide_first")
    assert regions(check(symbol, None, x=normal(9), y=normal(3))) == [["sin"], ["cos"], ["sin", "cos"]]
    monkeypatch.setenv("TREADLE_SUBGRAPH_BACKEND", "tpu")
    with pytest.raises(ValueError, match=r"TREADLE_SUBGRAPH_BACKEND is 'tpu'.*cpu, cuda, none"):
        symbol.simple_bind(x=(1,), y=(1,))


def test_a_backend_from_an_entry_point(tmp_path, monkeypatch):
    (tmp_path / "plugin_backend.py").write_text(
        "import treadle as td\nSINES = [td.subgraph.OpNames({'sin'})]"
    )
    (info := tmp_path / "plugin-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: plugin\nVersion: 1")
    (info / "entry_points.txt").write_text(
        "[treadle.backends]\nsines = plugin_backend:SINES\nbroken = plugin_backend:NONE"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert regions(sin(Variable("x")).optimize_for("sines")) == [["sin"]]
    with pytest.raises(ImportError, match="backend 'broken'"):
        sin(Variable("x")).optimize_for("broken")


def selector_with(**methods):
    return type("Odd", (Everything,), methods)


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"selector": lambda: None}, "must return a Selector"),
        ({"selector": selector_with(select=lambda self, node: 1 / 0)}, "ZeroDivisionError"),
        ({"selector": selector_with(filter=lambda self, nodes: None)}, "must return nodes"),
        ({"selector": selector_with(filter=lambda self, nodes: ["x"])}, "was not given"),
        ({"replace": lambda inner: 5}, "must return a Symbol"),
        ({"replace": lambda inner: Variable("other")}, "got 'other'"),
        ({"replace": lambda inner: inner[:2]}, r"expected shape \(3,\), got \(2,\)"),
        ({"replace": lambda inner: inner.astype("int8")}, "int8"),
        ({"replace": lambda inner: Group([inner, inner])}, "1 outputs, got 2"),
        ({"replace": lambda inner: lambda x: x[:1]}, r"returned float32\[1\]; expected float32\[3\]"),
    ],
)
def test_a_property_that_misbehaves_is_named(parts, message):
    with pytest.raises((PropertyError, ValueError), match=f"Using.*{message}"):
        sin(Variable("x")).bind(x=normal(3), backend=Using(**parts)).run()


def test_partitioning_does_not_change_what_is_drawn():
    a = Variable("x") * 2
    symbol, draws = Group([td.sym.multinomial(a, 5, True), td.sym.uniform(size=3), a + 1]), []
    for backend in ("none", "cpu"):
        td.random.seed(0)
        draws.append([output.tolist() for output in symbol.bind(x=np.ones(9), backend=backend).run()])
    assert draws[0] == draws[1]


def test_a_replacement_given_without_shapes_is_held_to_them_at_bind():
    class Summing(OpNames):
        def replace(self, subgraph):
            return subgraph.sum(axis=0)

    partitioned = sin(Variable("x")).optimize_for(Summing({"sin"}))
    with pytest.raises(ValueError, match=r"property Summing .* float32\[3\]; expected float32\[4, 3\]"):
        partitioned.simple_bind(x=(4, 3))
