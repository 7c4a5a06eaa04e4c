"""One plan serves many shapes: how often a graph is lowered, why, and what it keeps."""

import json
import math
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import onnx.parser
import pytest
from memory_checker import clashes
from support import assert_close, assert_close_to_scale, assert_same, normal

import treadle as td
from treadle import sym as S
from treadle.executor.plan import Plan
from treadle.executor.program.tables import Tables
from treadle.graph import get
from treadle.sym import Variable

WIDTH, HEADS = 32, 2
WINDOW = {"stride": 1, "padding": 1, "dilation": 1, "groups": 1}
WEIGHTS = {name: normal(WIDTH, WIDTH, seed=seed) / 6 for seed, name in enumerate("qkv")}
WEIGHTS["positions"] = normal(512, WIDTH)


def attention(x, weights, xp):
    batch, length, _ = x.shape
    x = x + weights["positions"][:length]
    q, k, v = ((x @ weights[n]).reshape(batch, length, HEADS, -1).transpose(0, 2, 1, 3) for n in "qkv")
    scores = xp.exp(q @ k.mT / 16)
    return (scores / scores.sum(-1, keepdims=True) @ v).transpose(0, 2, 1, 3).reshape(batch, length, WIDTH)


def encoder():
    weights = {name: Variable(name, array.shape, "f4") for name, array in WEIGHTS.items()}
    return td.Model(attention(Variable("x", ("batch", "length", WIDTH), "f4"), weights, S), WEIGHTS)


def sizing_for(executor, inputs):
    return executor._planner.route(object(), inputs, Plan).sizing


def test_lengths_up_to_512_need_two_lowerings_and_keep_a_tight_arena():
    model = encoder()
    for length in [40, *range(1, 70), *range(70, 512, 37), 512]:
        x = normal(1, length, WIDTH)
        assert_close_to_scale(model.run(x)[0], attention(x.astype("f8"), WEIGHTS, np), 1e-4)
        sizing = sizing_for(model._executors[None], {"x": x})
        assert sizing.arena_bytes <= (1.05 if length == 40 else 1.25) * sizing.memory.lower_bound_bytes
        assert clashes(sizing) == []
    statistics = model.statistics()
    assert (statistics.runs, statistics.lowerings) == (83, 2)
    assert statistics.reasons == ("bind", "length >= 2 does not hold for length = 1")
    assert model.statistics() == statistics


def test_a_size_beyond_a_guard_gets_the_plain_error_and_no_word_of_the_first_request():
    model = encoder()
    model.run(normal(2, 37, WIDTH))
    with pytest.raises(ValueError, match=r"input 'x' has shape \(2, 600, 32\).*\(512, 32\)") as caught:
        model.run(normal(2, 600, WIDTH))
    assert " 37," not in str(caught.value) and "bound" not in str(caught.value)
    assert model.run(normal(3, 512, WIDTH))[0].shape == (3, 512, WIDTH)
    assert model.statistics().lowerings == 1


def test_sizes_that_are_equal_at_first_may_differ_later():
    a, b = Variable("a"), Variable("b")
    model = td.Model(a @ b)
    for rows, depth, columns in [(6, 6, 6), (5, 9, 40), (40, 3, 5)]:
        x, y = normal(rows, depth), normal(depth, columns)
        assert_close(model.run(a=x, b=y)[0], x @ y, terms=abs(x) @ abs(y))
    assert model.statistics().lowerings == 1
    with pytest.raises(ValueError, match="inner sizes, got 7 and 8"):
        model.run(a=normal(5, 7), b=normal(8, 5))


def test_an_undeclared_input_is_left_open_once_it_changes():
    executor = S.tanh(S.linear(Variable("x"), Variable("w"))).bind(x=normal(4, 8), w=normal(5, 8))
    for rows in range(4, 60):
        assert_close(executor.run(x=normal(rows, 8))[0], np.tanh(normal(rows, 8) @ normal(5, 8).T), terms=1)
    assert executor.statistics().reasons == ("bind", "x was (4, 8), and is now (5, 8)")


def test_the_bound_graph_and_memory_plan_show_plain_numbers():
    executor = encoder().bind(x=(2, 7, WIDTH))
    executor.run(x=normal(3, 9, WIDTH))
    shapes = [value.shape for node in executor.symbol.nodes for value in node.outputs]
    assert json.loads(json.dumps(shapes))[-1] == [2, 7, WIDTH]
    assert executor.memory == executor.reshape(x=(2, 7, WIDTH)).memory
    executor.run(x=normal(4, 5, WIDTH))
    assert executor.statistics().lowerings == 1


def test_threads_that_meet_a_new_regime_together_lower_it_once():
    model, together = encoder(), threading.Barrier(8)
    model.run(normal(1, 1, WIDTH))

    def run(length):
        together.wait()
        return model.run(normal(2, length, WIDTH))[0]

    with ThreadPoolExecutor(8) as pool:
        for length, result in zip(range(10, 18), pool.map(run, range(10, 18)), strict=True):
            assert_close_to_scale(result, attention(normal(2, length, WIDTH), WEIGHTS, np), 1e-4)
    assert (model.statistics().runs, model.statistics().lowerings) == (9, 2)


def test_pushed_runs_of_different_shapes_each_keep_their_own():
    executor = encoder().bind(x=(2, 7, WIDTH))
    inputs = [normal(2, length, WIDTH) for length in range(60, 2, -2)]
    for x, (output,) in zip(inputs, [executor.forward(x=x) for x in inputs], strict=True):
        assert_same(output.numpy(), executor.run(x=x)[0])


def test_all_plans_share_one_arena_which_follows_the_largest_shape():
    net = S.conv2d(S.relu(S.conv2d(Variable("x"), Variable("w"), padding=1)), Variable("w2")).mean((2, 3))
    model = td.Model(net, w=normal(8, 3, 3, 3), w2=normal(8, 8, 1, 1))
    model.run(normal(2, 3, 64, 64))
    largest = model.statistics().arena_bytes
    for shape in [(1, 3, 64, 64), (2, 3, 1, 64), *[(2, 3, 64, width) for width in range(63, 40, -1)]]:
        model.run(normal(*shape))
    assert model.statistics().arena_bytes == largest > 0
    assert model.statistics().lowerings > 1


def test_pieces_are_placed_again_where_their_first_order_is_loose():
    placed_again = 0
    for seed in range(12):
        rng, inputs = random.Random(seed), [Variable(name, (f"{name}s",), "f4") for name in "xyz"]
        pool = [S.exp(x) for x in inputs]
        for _ in range(12):
            pool.append(rng.choice(inputs) * rng.choice(pool[-4:])[0] + rng.choice(pool[-4:])[1])
        symbol = pool[-1][0] + sum(x[0] for x in inputs)
        executor = symbol.bind(x=normal(9000), y=normal(3000), z=normal(20), backend="none")
        for _ in range(8):
            executor.run(inputs := {name: normal(rng.choice([20, 3000, 9000])) for name in "xyz"})
            sizing = sizing_for(executor, inputs)
            assert sizing.arena_bytes <= 1.25 * sizing.memory.lower_bound_bytes
            assert clashes(sizing) == []
        placed_again += len(executor._planner.bound.program.host._others)
    assert placed_again


def test_reuse_may_need_more_waits_than_there_is_room_for(monkeypatch):
    calls, original = [], Tables._group_with_more_room
    monkeypatch.setattr(Tables, "_group_with_more_room", lambda *args: calls.append(original(*args)))
    monkeypatch.setattr("treadle.executor.program.tables._CHEAP", 0)
    x, data = Variable("x"), normal(4096) / 1e3
    shared = S.exp(x)  # many read it, and many small results then take its place
    total = sum([shared[i : i + 1] * 2 for i in range(20)])
    parts = [x[64 * i : 64 * i + 64] * total for i in range(40)]
    executor = sum(parts).bind(x=data, backend="none")
    assert calls
    assert clashes(executor._planner.bound.sizing) == []
    assert_close_to_scale(executor.run()[0], data[:2560].reshape(40, 64).sum(0) * 2 * np.exp(data[:20]).sum())


def test_a_growing_cache_is_lowered_a_fixed_number_of_times():
    new, past = Variable("new", (1, 1, 8), "f4"), Variable("past", (1, "past", 8), "f4")
    keys = S.concatenate([past, new], 1)
    model, cache = td.Model(S.Group([S.softmax(new @ keys.mT) @ keys, keys])), np.zeros((1, 0, 8), "f4")
    for x in normal(80, 1, 1, 8):
        mixed, cache = model.run(new=x, past=cache)
        shares = np.exp(x @ cache.mT)
        assert_close(mixed, shares / shares.sum() @ cache, 1e-4, terms=1)
    assert_same(cache[0], normal(80, 1, 1, 8)[:, 0, 0])
    assert model.statistics().lowerings == 3  # for an empty cache, for one entry, and for the rest


def test_an_exported_causal_mask_is_made_again_for_each_length_with_no_lowering():
    text = """
        <ir_version: 9, opset_import: ["": 17]>
        masked (float[1, length, length] x) => (float[1, length, length] y)
        <int64 zero = {0}, int64 one = {1}, int64[1] first = {0}, int64[1] last = {-1}, float hidden = {-9}> {
            shape = Shape(x)
            count = Gather(shape, one)
            places = Range(zero, count, one)
            row = Unsqueeze(places, first)
            keys = Unsqueeze(row, first)
            queries = Unsqueeze(row, last)
            seen = LessOrEqual(keys, queries)
            y = Where(seen, x, hidden)
        }
    """
    model = td.load(onnx.parser.parse_model(text).SerializeToString())
    for length in (5, 40, 2, 17, 200):
        x = normal(1, length, length)
        assert_same(model.run({"x": x})[0], np.where(np.tri(length, dtype=bool), x, -9))
    assert model.statistics().lowerings == 1


def test_training_takes_a_short_batch_and_a_new_length_with_no_lowering():
    x, labels = Variable("x", ("batch", "length", 40), "f4"), Variable("labels", ("batch",), "i8")
    loss = S.cross_entropy(S.linear(S.tanh(x).mean(1), Variable("w")), labels)
    given = {"x": normal(8, 5, 40), "labels": np.zeros(8, "i8"), "w": normal(3, 40)}
    executor = loss.bind(given, grad_req={"w": "write"})
    for batch, length in [(8, 5), (7, 9), (5, 12), (4, 7)]:
        data, wanted = normal(batch, length, 40), np.arange(batch) % 3
        executor.forward(x=data, labels=wanted, is_train=True)
        executor.backward()
        features = np.tanh(data).mean(1)
        shares = np.exp(features @ given["w"].T)
        errors = shares / shares.sum(1, keepdims=True) - np.eye(3)[wanted]
        assert_close_to_scale(executor.grad_dict["w"].numpy(), errors.T @ features / batch)
    assert executor.statistics().reasons == ("bind, for training", "bind")


def test_training_a_strided_network_needs_no_lowering_for_each_parity():
    y, weights = Variable("x", (2, 3, "h", "w"), "f4"), {}
    for number, (outer, inner, side) in enumerate([(16, 3, 3), (16, 16, 3), (8, 16, 1)]):
        weights[f"w{number}"] = normal(outer, inner, side, side) / 9
        y = S.tanh(S.conv2d(y, Variable(f"w{number}"), stride=2, padding=side // 2))
    symbol = y.mean((2, 3))
    executor = symbol.bind(weights, x=normal(2, 3, 80, 80), grad_req="write")
    for height, width in zip(range(72, 80), [79, 74, 77, 72, 75, 78, 73, 76], strict=True):
        x = normal(2, 3, height, width)
        fresh = symbol.bind(weights, x=x, grad_req="write")
        for each in (executor, fresh):
            each.forward(x=x, is_train=True), each.backward()
        for name in ("x", *weights):
            assert_same(executor.grad_dict[name].numpy(), fresh.grad_dict[name].numpy())
    assert executor.statistics().reasons == ("bind, for training", "bind")


@pytest.mark.parametrize("scaled", [lambda y, n: y / n, lambda y, n: y * n**-0.5 + 1])
def test_a_product_that_is_scaled_by_a_size_keeps_its_weights_and_its_bits(scaled, monkeypatch):
    x, w = Variable("x", ("n", 20), "f4"), normal(30, 20)
    symbol = scaled(S.linear(x, Variable("w")), x.shape[0])
    model = td.Model(symbol, w=w)
    results = [model.run(normal(rows, 20))[0] for rows in range(3, 9)]
    assert model.statistics().lowerings == 1
    monkeypatch.setattr("treadle.executor.planner.Planner._opened", lambda self, layouts: {})
    for rows, result in enumerate(results, 3):
        assert_close_to_scale(result, scaled(normal(rows, 20) @ w.T, rows))
        assert_same(result, td.Model(symbol, w=w).run(normal(rows, 20))[0])


def test_a_weight_whose_sizes_have_names_is_still_packed_once():
    executor = (Variable("x", ("n", "d")) @ Variable("w", ("d", "e"))).bind(x=normal(9, 20), w=normal(20, 30))
    assert_close_to_scale(executor.run(x=normal(14, 20))[0], normal(14, 20) @ normal(20, 30))
    assert executor._planner.bound.parameters == {"w"}
    assert executor.statistics().lowerings == 1


def test_an_index_error_names_the_size_of_its_own_run():
    model = td.Model(S.take(Variable("x", ("n",), "f4"), Variable("i", (1,), "i8")))
    model.run(x=normal(9), i=[8])
    with pytest.raises(IndexError, match="index 8 is out of range for an axis of size 5"):
        model.run(x=normal(5), i=[8])
    assert model.statistics().lowerings == 1


def test_the_plan_without_a_failed_shortcut_serves_many_shapes_too():
    weight = normal(64, 64, 3, 3)
    model = td.Model(S.conv2d(Variable("x", (1, 64, "h", "w")), Variable("w"), padding=1), w=weight)
    for side in range(20, 26):
        x = normal(1, 64, side, side + 1)
        x[0, 0, 9, 9] = np.inf
        assert np.isinf(model.run(x)[0]).any(axis=1).sum() == 9
    assert model.statistics().reasons[1:] == ("a shortcut would have changed the answer for these values",)


def test_the_profile_shows_lowering_compiling_and_sizing():
    model = td.Model(S.arctan(Variable("x", ("n",), "f4")) * 0.8125 - 77)
    with td.profile() as profile:
        model.run(normal(5)), model.run(normal(6))
    setup = {(row.op, row.node) for row in profile.rows("node") if row.category == "setup"}
    assert setup >= {("plan", "lower"), ("plan", "tables"), ("plan", "sizes"), ("compile", "rows")}


# Users' code


@numba.njit
def times(x, count):
    return x * count


def eagerly_read(subgraph):
    table = np.arange(subgraph.inputs[0].shape[0])
    return lambda x: np.sin(x) + table


def only_ints(subgraph):
    (count,) = json.loads(json.dumps(subgraph.inputs[0].shape))
    return lambda x: np.sin(x) + np.arange(count)


def captured(subgraph):
    (count,) = subgraph.inputs[0].shape
    return lambda x: np.sin(x) + times(np.arange(count), count) // count


def read_at_the_first_run(subgraph):
    tables = []

    def run(x):
        tables.extend([] if tables else [np.arange(subgraph.inputs[0].shape[0])])
        return np.sin(x) + tables[0]

    return run


def bound_inside(subgraph):
    inner = subgraph.simple_bind()
    return lambda x: inner.run([x])[0] + np.arange(len(x))


def never_read(subgraph):
    return lambda x: np.sin(x) + np.arange(len(x))


@pytest.mark.parametrize(
    ("replace", "lowerings", "reason"),
    [
        (eagerly_read, 4, "n == 6 [pinned by test_regimes.py"),
        (only_ints, 4, "sizes could not be left open"),
        (captured, 4, "a size was read while the graph ran"),
        (read_at_the_first_run, 4, "a size was read while the graph ran"),
        (bound_inside, 4, "n == 6"),
        (never_read, 1, "bind"),
    ],
)
def test_a_backend_that_looks_at_a_size_pins_it(replace, lowerings, reason):
    class Mine(td.subgraph.OpNames):
        def replace(self, subgraph):
            return replace(subgraph)

    executor = S.sin(Variable("x", ("n",), "f8")).bind(x=np.zeros(6), backend=Mine("sin"))
    for count in (6, 9, 4, 6, 9, 20):
        x = normal(count, dtype="f8")
        assert_close(executor.run(x=x)[0], np.sin(x) + np.arange(count))
    assert executor.statistics().lowerings == lowerings
    assert any(reason in given for given in executor.statistics().reasons)


def test_a_size_that_is_first_read_in_a_run_of_another_shape_is_not_kept_for_the_bound_one():
    class Mine(td.subgraph.OpNames):
        replace = staticmethod(read_at_the_first_run)

    executor = S.sin(Variable("x", ("n",), "f8")).bind(x=np.zeros(6), backend=Mine("sin"))
    assert executor.run(x=np.zeros(9))[0].tolist() == [*range(9)]
    assert executor.run()[0].tolist() == executor.run(x=np.zeros(6))[0].tolist() == [*range(6)]


@pytest.mark.parametrize(
    ("rule", "lowerings"), [(lambda x: (2 * x[0] - 1,), 1), (lambda x: (math.ceil(x[0] / 0.5) - 1,), 3)]
)
def test_the_shape_rule_of_an_op_pins_only_if_it_needs_the_number(rule, lowerings):
    mirrored = td.ops.register("mirrored", lambda x: np.concatenate([x, x[-2::-1]]), shape=rule)
    model = td.Model(mirrored(Variable("x", ("n",))))
    for count in (3, 8, 5):
        assert model.run(np.arange(count))[0].tolist() == [*range(count), *range(count - 2, -1, -1)]
    assert model.statistics().lowerings == lowerings


def test_one_plan_and_one_copy_of_the_filters_serve_both_of_winograds_squares():
    weight = normal(256, 256, 3, 3) / 48
    x, sizes = Variable("x", (1, 256, "height", "width"), "f4"), [(6, 7), (19, 17), (5, 6), (22, 9)]
    model = td.Model(S.conv2d(x, Variable("w"), padding=1), {"w": weight})
    kernels = set()
    for size in sizes:
        image = normal(1, 256, *size)
        (result,) = model.run(image)
        fixed = S.conv2d(Variable("x"), Variable("w"), padding=1).bind(x=image, w=weight)
        assert_same(result, fixed.run()[0])
        assert_close_to_scale(result, get("conv2d").reference(image, weight, **WINDOW), 2e-5)
        kernels |= {
            s.kernel.key for s in fixed._planner.bound.program.steps if s.kernel.key[0] == "products.winograd"
        }
    assert (len(kernels), model.statistics().lowerings, len(model._shared.derived)) == (2, 1, 1)
