import numpy as np
import pytest
from support import assert_close, assert_close_to_scale, normal, run

import treadle as td
from treadle.sym import Variable, batch_norm, conv2d, linear, relu


def steps(executor, **inputs):
    with td.profile() as profile:
        executor.run(inputs)
    return len({span.name for span in profile._spans if span.category == "step"})


def test_batch_norm_residual_and_activation_cost_no_step_and_no_memory():
    x, w, *statistics = map(Variable, ["x", "w", "gamma", "beta", "mean", "var"])
    symbol = relu(batch_norm(conv2d(x, w, padding=1), *statistics) + x)
    image = normal(1, 9, 9, 20).transpose(0, 3, 1, 2)
    arrays = {"x": td.asarray(image), "w": normal(20, 20, 3, 3)}
    arrays |= {s.name: abs(normal(20, seed=i)) + 0.1 for i, s in enumerate(statistics)}
    fused = symbol.bind(arrays)
    assert [[n.op for n in node.subgraph.nodes] for node in fused.symbol.nodes] == [
        ["conv2d", "batch_norm", "add", "relu"]
    ]
    assert len(fused.memory.buffers) == 1  # the channels-last result, before it is put in C order
    expected = symbol.bind(arrays, backend="none").run()[0]
    assert_close_to_scale(fused.run()[0], expected)
    assert_close_to_scale(fused.run(arrays)[0], expected)  # nothing can be folded ahead of this run


TAILS = {
    "bias then clip": lambda y, v, r: (v + y).clip(-1, 2),
    "scale and shift": lambda y, v, r: (y * v - v) * 0.5,
    "residual then scale": lambda y, v, r: (y + r) * v,
    "two residuals": lambda y, v, r: y + r + r,
    "reversed subtraction": lambda y, v, r: relu(r - y),
    "swish": lambda y, v, r: (y + v) * td.sym.sigmoid(y + v),
    "hard swish": lambda y, v, r: y * (y + 3).clip(0, 6) / 6,
    "leaky": lambda y, v, r: td.sym.leaky_relu(y, 0.1),
    "prelu": lambda y, v, r: td.sym.leaky_relu(y, v),
    "doubled": lambda y, v, r: y + y,
    "needed twice": lambda y, v, r: td.sym.Group([relu(y), y]),
    "wider residual": lambda y, v, r: y + r.astype("float64"),
    "a row, not a channel": lambda y, v, r: y + r[:1, :1],
}


@pytest.mark.parametrize("tail", TAILS)
@pytest.mark.parametrize("head", ["conv", "depthwise", "linear", "vector", "matmul"])
def test_every_tail_equals_the_unfused_graph(head, tail):
    function, shapes = {
        "conv": (conv2d, [(2, 6, 6, 6), (6, 6, 1, 1), (6, 1, 1), (2, 6, 6, 6)]),
        "depthwise": (
            lambda x, w: conv2d(x, w, groups=6),
            [(2, 6, 8, 8), (6, 1, 3, 3), (6, 1, 1), (2, 6, 6, 6)],
        ),
        "linear": (linear, [(2, 7, 9), (70, 9), (70,), (2, 7, 70)]),
        "vector": (linear, [(1, 41), (70, 41), (70,), (1, 70)]),
        "matmul": (td.sym.matmul, [(2, 7, 9), (2, 9, 70), (70,), (2, 7, 70)]),
    }[head]
    arrays = [normal(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    fused, plain = (
        run(lambda x, w, v, r: TAILS[tail](function(x, w), v, r), *arrays, backend=b) for b in ("cpu", "none")
    )
    assert_close_to_scale(fused, plain)


def test_a_dag_with_broadcasting_and_two_results_is_one_loop():
    x, y = Variable("x"), Variable("y")
    shared = td.sym.exp(x) * y
    executor = td.sym.Group([shared + x, shared > 1]).bind(x=normal(5, 40), y=normal(40))
    assert steps(executor) == len(executor.symbol.nodes) == 1
    assert executor.memory.arena_bytes == 0
    total, flags = executor.run()
    assert_close(total, np.exp(normal(5, 40)) * normal(40) + normal(5, 40), terms=abs(normal(5, 40)))
    assert (flags == (np.exp(normal(5, 40)) * normal(40) > 1)).all()


def test_regions_are_capped():
    y = Variable("x")
    for _ in range(100):
        y = y + 1
    executor = y.simple_bind(x=(3,))
    assert [len(node.subgraph.nodes) for node in executor.symbol.nodes] == [32, 32, 32, 4]
    assert executor.run()[0].tolist() == [100] * 3


def test_constants_fold_and_equal_nodes_merge():
    x, untouched = Variable("x"), td.subgraph.OpNames(())
    symbol = td.sym.sin(x * 2) + td.sym.sin(x * 2) * td.sym.sqrt(td.sym.constant(4, "float32"))
    assert [node.op for node in symbol.optimize_for(untouched, x=(3,)).nodes] == [
        "multiply",
        "sin",
        "multiply",
        "add",
    ]
    signs = td.sym.Group([1 / (x * 0.0), 1 / (x * -0.0)]).bind(x=np.ones(1, np.float32)).run()
    assert [sign.item() for sign in signs] == [np.inf, -np.inf]
    noise = td.sym.uniform(size=50) - td.sym.uniform(size=50)
    assert noise.bind().run()[0].any()


def test_a_product_whose_large_weight_comes_with_the_run():
    arrays = {"x": normal(20, 9), "w": normal(70, 9), "b": normal(70), "r": normal(20, 70)}
    y = linear(Variable("x"), Variable("w"), Variable("b"))
    expected = arrays["x"] @ arrays["w"].T + arrays["b"]
    terms = abs(arrays["x"]) @ abs(arrays["w"].T) + abs(arrays["b"])
    assert_close(
        relu(y).bind(x=arrays["x"], w=arrays["w"], b=arrays["b"]).run(w=arrays["w"])[0],
        np.maximum(expected, 0),
        terms=terms,
    )
    assert_close(
        td.sym.tanh(y + Variable("r")).bind(arrays).run(arrays)[0],
        np.tanh(expected + arrays["r"]),
        terms=terms,
    )


def test_a_node_with_many_inputs_is_not_read_once_for_each(monkeypatch):
    reads, count = [], 400
    x = td.sym.Variable("x", (2,), "float32")
    y = td.sym.concatenate([x + number for number in range(count)])
    dtype = td.graph.Value.dtype.fget
    monkeypatch.setattr(td.graph.Value, "dtype", property(lambda value: reads.append(1) or dtype(value)))
    y.optimize_for("cpu")
    assert len(reads) < 100 * count
