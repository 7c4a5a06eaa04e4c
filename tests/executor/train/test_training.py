import threading

import numpy as np
import onnx
import pytest
from memory_checker import bound_sizing, clashes
from model_helpers import TINY, tiny_expected
from support import assert_close, assert_close_to_scale, assert_same, normal

import treadle as td
from treadle import sym as s
from treadle.sym import Variable


def network():
    """A residual block, large enough to be fused, transformed and shared between threads."""
    x = s.relu(s.conv2d(Variable("x"), Variable("w1", (32, None, 3, 3)), padding=1))
    y = s.conv2d(x, Variable("w2", (32, None, 3, 3)), padding=1)
    y = s.relu(s.batch_norm(y, *map(Variable, ["gamma", "beta", "mean", "var"])) + x)
    y = s.conv2d(s.avg_pool2d(y, 2), Variable("w3", (16, None, 3, 3)), stride=2, padding=1)
    return s.cross_entropy(
        s.linear(s.dropout(s.flatten(y), 0.2), Variable("w4", (5, None))), Variable("labels")
    )


def bound(symbol=None, dtype="float32", **options):
    symbol = network() if symbol is None else symbol
    executor = symbol.simple_bind({"x": (6, 3, 16, 16)}, {"x": dtype}, **{"grad_req": "write", **options})
    for seed, (name, array) in enumerate(executor.arg_dict.items()):
        array[...] = np.arange(6) % 5 if name == "labels" else normal(*array.shape, seed=seed) / 4
    executor.aux_dict["var"][...] = 1
    return executor


def gradients(executor, **inputs):
    td.random.seed(1)
    executor.forward(inputs, is_train=True)
    executor.backward()
    return {name: gradient.numpy() for name, gradient in executor.grad_dict.items()}


class Wrong(td.subgraph.OpNames):
    def replace(self, subgraph):
        return subgraph * 0


class WrongAtInference(Wrong):
    inference_only = True


def test_no_partition_changes_the_gradients():
    expected = gradients(bound(dtype="float64", backend="none"))
    assert list(expected) == ["x", "w1", "w2", "gamma", "beta", "w3", "w4"]
    mine = td.subgraph.OpNames({"conv2d", "relu", "add", "batch_norm"})
    executors = [
        bound(backend=backend)
        for backend in ("cpu", mine, WrongAtInference({"relu"}), Wrong({"conv_transpose"}))
    ]
    for executor in [*executors, bound(network().optimize_for("cpu"))]:
        assert clashes(bound_sizing(executor)) == []
        for name, gradient in gradients(executor).items():
            assert_close_to_scale(gradient, expected[name], 1e-4)


def test_training_is_bit_identical_on_every_engine():
    def train(engine):
        with engine:
            executor = bound()
            optimizer = td.optim.Adam(executor, lr=0.01)
            td.random.seed(3)
            losses = []
            for _ in range(8):
                losses += executor.forward(x=normal(6, 3, 16, 16), is_train=True)
                executor.backward()
                optimizer.step()
            assert losses[-1].item() < losses[0].item() / 2
            return [array.numpy() for array in (*executor.arg_dict.values(), *executor.aux_dict.values())]

    expected = train(td.engine.NaiveEngine())
    for workers in (1, 2, 8):
        for actual, wanted in zip(train(td.engine.ThreadedEngine(workers=workers)), expected, strict=True):
            assert_same(actual, wanted)


def test_requests_by_name_and_a_second_backward():
    executor = bound(grad_req={"w1": "add", "w4": "write", "x": "null"})
    first = gradients(executor)
    states = executor.aux_dict["mean"].numpy()
    executor.backward(td.array(np.float32(2)))
    assert list(first) == ["w1", "w4"]
    assert_close(executor.grad_dict["w1"], 3 * first["w1"])
    assert_close(executor.grad_dict["w4"], 2 * first["w4"])
    assert_same(executor.aux_dict["mean"], states)


def test_a_new_batch_size_and_inference_in_between():
    batch = {"x": normal(2, 3, 16, 16, seed=1), "labels": np.array([1, 4])}
    expected = gradients(bound(dtype="float64", backend="none"), **batch)
    executor = bound()
    td.random.seed(1)
    (loss,) = executor.forward(batch, is_train=True)
    loss[...] = 0
    executor.run()
    executor.backward()
    for name, gradient in executor.grad_dict.items():
        assert_close_to_scale(gradient, expected[name], 1e-4)


def test_batch_norm_and_dropout_in_training():
    x, statistics = normal(50, 3, 4) * 2 + 1, [np.ones(3, "f"), np.zeros(3, "f")]
    symbol = s.batch_norm(*map(Variable, ["x", "gamma", "beta", "mean", "var"]), momentum=0.25)
    executor = symbol.bind([x, *statistics], statistics[::-1])
    mean, var = x.mean((0, 2), keepdims=True), x.var((0, 2), keepdims=True)
    assert_close(executor.forward(is_train=True)[0], (x - mean) / np.sqrt(var + 1e-5), terms=1)
    mean, var = mean[0] / 4, 0.75 + x.var((0, 2), ddof=1)[:, None] / 4
    assert_close(executor.aux_dict["mean"], mean.ravel())
    assert_close(executor.run()[0], (x - mean) / np.sqrt(var + 1e-5), terms=1)

    executor = s.dropout(Variable("x"), 0.75).bind(x=np.ones(10_000))
    first, second = (executor.forward(is_train=True)[0].numpy() for _ in range(2))
    assert set(first) == {0, 4}
    assert first.mean() == pytest.approx(1, abs=0.08)
    assert (first != second).any()
    assert (executor.run()[0] == 1).all()


def test_mistakes():
    executor, x = bound(), td.array(normal(6, 3, 16, 16))
    with pytest.raises(RuntimeError, match="training forward first"):
        executor.backward()
    for name, array in (("w2", executor.arg_dict["w2"]), ("x", x)):
        executor.forward(x=x, is_train=True)
        array *= 2
        with pytest.raises(RuntimeError, match=f"argument '{name}' was changed"):
            executor.backward()
    executor.forward(is_train=True)
    executor.arg_dict["beta"][...] = 1  # no gradient reads it
    with pytest.raises(ValueError, match=r"expected shape \(\), got \(2,\)"):
        executor.backward(normal(2))
    executor.backward()
    with pytest.raises(RuntimeError, match="grad_req"):
        bound(grad_req="null").backward()
    with pytest.raises(ValueError, match="'null', 'write' or 'add', got 'yes'"):
        bound(grad_req="yes")
    with pytest.raises(TypeError, match=r"'labels'.*int64"):
        bound(grad_req={"labels": "write"})


def test_a_failed_forward_fails_the_gradients_until_the_next():
    executor = bound()
    with pytest.raises(IndexError, match="label 7"):
        gradients(executor, labels=np.full(6, 7))
    executor.copy_params_from(mean=np.zeros(32), var=np.ones(32))
    assert_same(gradients(executor)["w1"], gradients(bound())["w1"])


def test_a_users_op_brings_its_gradient_or_is_named():
    cube = td.ops.register("cube", lambda x: x**3, gradient=lambda g, y, x: 3 * g * x * x * s.ones_like(x))
    opaque = td.ops.register("opaque", np.sort)
    symbol = cube(Variable("a")) * opaque(Variable("b"))
    arrays = {"a": np.array([2.0]), "b": np.array([5.0])}
    assert gradients(symbol.bind(arrays, grad_req={"a": "write"})) == {"a": 60}
    with pytest.raises(ValueError, match=r"opaque.*no gradient"):
        symbol.bind(arrays, grad_req="write")


def sgd(w, g, state, step):
    state["v"] = 0.9 * state.get("v", 0) + g + 0.01 * w
    return w - 0.1 * state["v"]


def adam(w, g, state, step):
    g = g + 0.01 * w
    state["m"], state["v"] = 0.9 * state.get("m", 0) + 0.1 * g, 0.999 * state.get("v", 0) + 0.001 * g * g
    return w - 0.1 * state["m"] / (1 - 0.9**step) / (np.sqrt(state["v"] / (1 - 0.999**step)) + 1e-8)


@pytest.mark.parametrize(("kind", "options", "rule"), [("SGD", {"momentum": 0.9}, sgd), ("Adam", {}, adam)])
def test_optimisers_follow_their_formulas_and_never_block(kind, options, rule):
    w, x, state = normal(50_000).astype(float), normal(50_000, seed=1), {}
    with td.engine.ThreadedEngine(workers=2) as engine:
        executor = (Variable("w") ** 2 * Variable("x")).bind(w=normal(50_000), x=x, grad_req="write")
        optimizer, gate = (
            getattr(td.optim, kind)(executor, lr=0.1, weight_decay=0.01, **options),
            threading.Event(),
        )
        engine.push(gate.wait, writes=[executor.arg_dict["w"]])
        for step in range(1, 6):
            executor.forward(x=x, is_train=True)
            executor.backward()
            optimizer.step()
            w = rule(w, 2 * w * x, state, step)
        gate.set()
        assert_close_to_scale(executor.arg_dict["w"], w, 1e-4)
        assert_same(executor.arg_dict["x"], x)  # it was given to the run, so it is data
    with pytest.raises(ValueError, match="lr"):
        getattr(td.optim, kind)(executor, lr=-1)


@pytest.mark.parametrize("suffix", [".onnx", "-symbol.json"])
def test_a_loaded_model_can_be_fine_tuned_saved_and_reloaded(suffix, tmp_path):
    if suffix == ".onnx":
        text = """<ir_version: 9, opset_import: ["": 17]>
          net (float[N, 3, 8, 8] data) => (float[N, 4] logits) {
            features = Conv<pads = [1, 1, 1, 1]>(data, w) active = Relu(features)
            pooled = GlobalAveragePool(active) flat = Flatten(pooled) logits = Gemm(flat, v) }"""
        proto = onnx.parser.parse_model(text)
        weights = {"w": normal(16, 3, 3, 3), "v": normal(16, 4)}
        proto.graph.initializer.extend(onnx.numpy_helper.from_array(a, name) for name, a in weights.items())
        onnx.save(proto, path := tmp_path / "net.onnx")
        model, shape = td.load(path), (8, 3, 8, 8)
    else:
        model, shape = td.load(TINY), tiny_expected()[0].shape
    batch = {"data": normal(*shape), "labels": np.arange(shape[0]) % 2}
    loss = s.cross_entropy(s.flatten(next(iter(model.symbol))), Variable("labels"))
    learned = [name for name in loss.list_arguments() if name in model.params]
    used = {name: model.params[name] for name in (*learned, *loss.list_auxiliary_states())}
    executor = loss.bind({**used, **batch}, grad_req=dict.fromkeys(learned, "write"))
    optimizer, before, losses = td.optim.Adam(executor, lr=0.02), model.run(data=batch["data"])[0], []
    for _ in range(30):
        losses += executor.forward(is_train=True)
        executor.backward()
        optimizer.step()
    model.save(tmp_path / "tuned.safetensors")
    after = model.run(data=batch["data"])[0]
    assert losses[-1].item() < 0.9 * losses[0].item()
    assert not np.allclose(before, after)
    assert_same(td.load(tmp_path / "tuned.safetensors").run(data=batch["data"])[0], after)


def test_a_step_never_applies_the_gradient_of_a_batch_that_was_fed():
    executor = (Variable("x") * Variable("w")).bind(x=np.ones((4, 3)), w=np.ones(3), grad_req="write")
    optimizer = td.optim.SGD(executor, lr=0.25)
    executor.forward(is_train=True)
    optimizer.step()
    executor.forward(x=np.ones((1, 3)), is_train=True)
    executor.backward(np.float64(1))
    executor.forward(is_train=True)
    optimizer.step()
    assert_same(executor.arg_dict["x"].numpy(), np.ones((4, 3)))
    assert_same(executor.arg_dict["w"].numpy(), np.full(3, 0.75))
    assert executor.reshape(w=(1,)).grad_dict["x"].shape == (4, 3)


def test_an_optimizer_goes_on_after_a_bad_batch_once_the_weights_are_restored():
    loss = s.cross_entropy(s.linear(Variable("x"), Variable("w")), Variable("y"))
    with td.engine.NaiveEngine():
        executor = loss.bind(x=np.ones((1, 1)), w=np.zeros((2, 1)), y=[0], grad_req={"w": "write"})
        optimizer = td.optim.SGD(executor, lr=1, momentum=0.5)

        def step(label):
            executor.forward(y=[label], is_train=True)
            executor.backward()
            optimizer.step()
            return executor.arg_dict["w"].numpy()

        with pytest.raises(IndexError, match="label 5"):
            step(5)
        executor.copy_params_from(w=np.zeros((2, 1)))
        assert_close(step(0), np.array([[0.5], [-0.5]]))


def test_an_array_bound_under_two_names_is_updated_once():
    y, weight = 3 * Variable("a") - Variable("b"), td.array(np.ones((2, 2)))
    executor = y.bind(a=weight, b=weight, grad_req="write")
    executor.forward(is_train=True)
    executor.backward()
    td.optim.SGD(executor, lr=0.25, weight_decay=1).step()
    assert_same(weight.numpy(), np.full((2, 2), 1 - 0.25 * (3 - 1 + 1)))
    td.optim.SGD(y.bind(a=weight[:, 0], b=weight[:, 1], grad_req="write")).step()
    with pytest.raises(ValueError, match="views of the same memory"):
        td.optim.SGD(y.bind(a=weight, b=weight.T, grad_req="write")).step()


def test_bound_arrays_take_augmented_assignment_but_no_replacement():
    executor = (Variable("w") * 2).bind(w=np.ones(2), grad_req="add")
    executor.forward(is_train=True)
    executor.backward()
    executor.arg_dict["w"] -= executor.grad_dict["w"]
    executor.grad_dict["w"] *= 0
    assert executor.run()[0].tolist() == [-2, -2]
    assert executor.grad_dict["w"].tolist() == [0, 0]
    with pytest.raises(TypeError, match="cannot be replaced"):
        executor.arg_dict["w"] = np.ones(2)


@pytest.mark.parametrize(
    ("settings", "message"), [({"lr": "0.1"}, "number for lr"), ({"betas": 0.9}, "pair of numbers")]
)
def test_settings_that_are_not_numbers(settings, message):
    with pytest.raises(TypeError, match=message):
        td.optim.Adam((s.Variable("w") * 2).simple_bind(w=3, grad_req="write"), **settings)


def test_a_small_batch_trains_without_a_copy_of_any_weight():
    x = td.sym.Variable("x")
    for layer in range(3):
        x = td.sym.relu(td.sym.linear(x, td.sym.Variable(f"w{layer}", (256, 256))))
    executor = x.sum().simple_bind({"x": (16, 256)}, grad_req="write")
    assert executor.memory.arena_bytes < executor.arg_dict["w0"].numpy().nbytes
