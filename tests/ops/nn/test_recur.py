"""One direction of a recurrent layer and its gradient, against ONNX's equations in float64."""

import numpy as np
import pytest
from guard_pages import fence_working_memory, fenced_copy
from support import assert_close_to_scale, assert_same, normal

import treadle as td
from treadle.graph import apply, get
from treadle.ops.nn.cells import CELLS
from treadle.sym import Variable

ORDER = ("x", "weight", "bias", "peepholes", "lengths", "h", "c")
UNUSUAL = [
    ("relu",), ("softsign",), ("softplus",), ("affine", 0.5, 0.1), ("scaledtanh", 0.9, 1.2),
    ("hardsigmoid", 0.2, 0.5), ("leakyrelu", 0.1), ("thresholdedrelu", 0.3), ("elu", 0.7),
]  # fmt: skip


def attributes(cell, **others):
    usual = (("sigmoid",), ("tanh",), ("tanh",))[: CELLS[cell][1]]
    return {"cell": cell, "activations": usual, "clip": None, "reverse": False} | others


def operands(cell, steps, batch, hidden, dtype="float32"):
    width = CELLS[cell][0] * hidden
    shapes = {
        "x": (steps, batch, width),
        "weight": (width, hidden),
        "bias": (width,),
        "peepholes": (3 * hidden,),
    }
    shapes |= dict.fromkeys("hc", (batch, hidden))
    arrays = {name: normal(*shape, seed=seed) for seed, (name, shape) in enumerate(shapes.items())}
    arrays["weight"] /= 2 * hidden**0.5
    arrays = {name: fenced_copy(array.astype(dtype)) for name, array in arrays.items()}
    return arrays | {"lengths": np.resize(np.int32([steps, 0, steps // 2]), batch)}


def bind(arrays, attrs, **options):
    return td.sym.Group(apply("recur", *map(Variable, ORDER), **attrs)).bind(arrays, **options)


def activation(xp, x, name, alpha=None, beta=None):
    return {
        "relu": lambda: xp.where(x > 0, x, 0),
        "tanh": lambda: xp.tanh(x),
        "sigmoid": lambda: 1 / (1 + xp.exp(-x)),
        "softsign": lambda: x / (1 + abs(x)),
        "softplus": lambda: xp.log(1 + xp.exp(x)),
        "affine": lambda: alpha * x + beta,
        "scaledtanh": lambda: alpha * xp.tanh(beta * x),
        "hardsigmoid": lambda: xp.clip(alpha * x + beta, 0, 1),
        "leakyrelu": lambda: xp.where(x < 0, alpha * x, x),
        "thresholdedrelu": lambda: xp.where(x > alpha, x, 0),
        "elu": lambda: xp.where(x < 0, alpha * (xp.exp(x) - 1), x),
    }[name]()


def equations(
    xp, x, weight, bias, peepholes, lengths, h, c, *, cell, activations, clip, reverse, cell_clip=None
):
    """The layer in `xp`, which is NumPy or PyTorch."""
    (steps, batch, rows), size = x.shape, weight.shape[1]
    bias, peep = xp.broadcast_to(bias, (rows,)), xp.broadcast_to(peepholes, (3 * size,)).reshape(3, size)
    h, c = (xp.broadcast_to(state, (batch, size)) for state in (h, c))
    lengths, ys = xp.broadcast_to(lengths if lengths.ndim else lengths + steps, (batch,)), {}

    def gate(function, number, state, extra=0, scale=1):
        own = slice(number * size, (number + 1) * size)
        total = x[time][:, own] + scale * (state @ weight[own].T + bias[own]) + extra
        return activation(xp, total if clip is None else xp.clip(total, -clip, clip), *activations[function])

    for time in range(steps)[:: -1 if reverse else 1]:
        new_c = c
        if cell == "plain":
            new_h = gate(0, 0, h)
        elif cell.startswith("gru"):
            z, r = gate(0, 0, h), gate(0, 1, h)
            new_h = (1 - z) * (gate(1, 2, r * h) if cell == "gru" else gate(1, 2, h, scale=r)) + z * h
        else:
            i = gate(0, 0, h, peep[0] * c)
            new_c = (1 - i if cell == "lstm_coupled" else gate(0, 2, h, peep[2] * c)) * c + i * gate(1, 3, h)
            new_c = new_c if cell_clip is None else xp.clip(new_c, *cell_clip)
            new_h = gate(0, 1, h, peep[1] * new_c) * activation(xp, new_c, *activations[2])
        live = (time < lengths)[:, None]
        ys[time], h, c = xp.where(live, new_h, 0), xp.where(live, new_h, h), xp.where(live, new_c, c)
    return xp.stack([ys[time] for time in range(steps)]) if steps else x[:, :, :size], h, c


def widened(arrays):
    return [arrays[name].astype(np.int64 if name == "lengths" else np.float64) for name in ORDER]


def check(results, arrays, attrs):
    dtype, wide = arrays["x"].dtype, widened(arrays)
    triples = zip(results, get("recur").reference(*wide, **attrs), equations(np, *wide, **attrs), strict=True)
    for result, folded, expected in triples:
        tolerance = np.finfo(dtype).eps * (1 if dtype == np.float16 else 40)
        np.testing.assert_allclose(result, expected.astype(dtype), tolerance, tolerance, strict=True)
        np.testing.assert_allclose(folded, expected, 1e-13, 1e-13, strict=True)


def gradients(executor, **given):
    """Return the gradients that one step gives, and those of the results that it started from."""
    results = executor.forward(given, is_train=True)
    heads = [normal(*y.shape, dtype=y.dtype, seed=seed) for seed, y in enumerate(results, 20)]
    executor.backward(heads)
    return {name: gradient.numpy().copy() for name, gradient in executor.grad_dict.items()}, heads


def check_gradients(found, heads, arrays, attrs):
    torch = pytest.importorskip("torch")
    tensors = dict(zip(ORDER, map(torch.from_numpy, widened(arrays)), strict=True))
    wanted = [tensors[name].requires_grad_() for name in found]
    pairs = zip(equations(torch, *tensors.values(), **attrs), heads, strict=True)
    loss = sum((y * torch.from_numpy(head)).sum() for y, head in pairs)
    for name, expected in zip(found, torch.autograd.grad(loss, wanted, materialize_grads=True), strict=True):
        assert found[name].dtype == arrays[name].dtype
        tolerance = np.finfo(found[name].dtype).eps * (16 if found[name].dtype == np.float16 else 100)
        assert_close_to_scale(found[name], expected.numpy(), tolerance)


def stored_sample_recur_options():
    arrays = operands("lstm", 3, 2, 2) | {"projection": normal(2, 2), "lengths": np.int64([3, 1])}
    attrs = attributes("lstm", order="torch", cell_clip=(-0.5, 0.25))
    variables = [*map(Variable, (*ORDER, "projection"))]
    y, h, c = apply("recur", *variables, **attrs)
    found = apply("recur_gradient", y, h, c, y, *variables, projected=True, **attrs)
    return td.sym.Group([y, h, c, found]), arrays


@pytest.mark.parametrize("hidden", [1, 16, 37])
@pytest.mark.parametrize("cell", CELLS)
def test_a_kept_plan_serves_other_lengths_and_batches_with_the_bits_of_a_fresh_one(cell, hidden, monkeypatch):
    fence_working_memory(monkeypatch, hidden != 16)
    attrs = attributes(cell, reverse=hidden == 37, clip=2.0 if hidden == 16 else None)
    executor = bind(operands(cell, 3, 2, hidden), attrs)
    assert all(step.kernel for step in executor._planner.bound.program.steps)
    for steps, batch in [(4, 3), (9, 101), (2, 7), (30, 14), (5, 1), (12, 1), (1, 1), (0, 2), (3, 0)]:
        arrays = operands(cell, steps, batch, hidden)
        if not batch:
            assert executor.statistics().lowerings <= 5
        results = executor.run({name: arrays[name] for name in ("x", "lengths", "h", "c")})
        check(results, arrays, attrs)
        for kept, fresh in zip(results, bind(arrays, attrs).run(), strict=True):
            assert_same(kept, fresh)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("cell", CELLS)
def test_a_kept_plan_trains_on_other_lengths_and_batches_with_the_bits_of_a_fresh_one(
    cell, reverse, monkeypatch
):
    fence_working_memory(monkeypatch, reverse)
    hidden, attrs = 37 if reverse else 16, attributes(cell, reverse=reverse, clip=2.0 if reverse else None)
    executor, runs = bind(operands(cell, 3, 2, hidden), attrs, grad_req="write"), []
    for steps, batch in [(4, 3), (9, 101), (2, 7), (5, 1), (1, 1), (0, 2), (3, 0)]:
        arrays = operands(cell, steps, batch, hidden)
        found, heads = gradients(executor, **{name: arrays[name] for name in ("x", "lengths", "h", "c")})
        for name, fresh in gradients(bind(arrays, attrs, grad_req="write"))[0].items():
            assert_same(found[name], fresh)
        runs.append((found, heads, arrays, attrs))
    for run in runs:
        check_gradients(*run)


@pytest.mark.parametrize("cell", ["gru", "lstm"])
def test_training_runs_only_kernels_and_is_not_lowered_for_each_length(cell, monkeypatch):
    monkeypatch.delattr("treadle.lowering.Lowering.call")  # which makes the steps that run in Python
    executor = bind(operands(cell, 3, 2, 16), attributes(cell), grad_req="write")
    for steps in range(4, 44):
        arrays = operands(cell, steps, 2 + steps % 3, 16)
        gradients(executor, **{name: arrays[name] for name in ("x", "lengths", "h", "c")})
    assert executor.statistics().lowerings <= 7  # the products change their method at a few sizes


@pytest.mark.parametrize("activation", UNUSUAL, ids=lambda activation: activation[0])
def test_each_activation(activation):
    arrays, attrs = operands("plain", 4, 3, 20), attributes("plain", activations=(activation,))
    check(bind(arrays, attrs).run(), arrays, attrs)
    check_gradients(*gradients(bind(arrays, attrs, grad_req="write")), arrays, attrs)


def test_bounds_on_the_cell_state():
    arrays, attrs = operands("lstm", 5, 3, 20), attributes("lstm", cell_clip=(-0.25, 0.5))
    check(bind(arrays, attrs).run(), arrays, attrs)
    check_gradients(*gradients(bind(arrays, attrs, grad_req="write")), arrays, attrs)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("batch", [1, 5])
def test_absent_operands_and_weights_that_are_given_to_the_run(dtype, batch):
    arrays, attrs = operands("lstm", 6, batch, 300, dtype), attributes("lstm")
    arrays |= {name: np.zeros((), arrays[name].dtype) for name in ORDER[2:]}
    executor = bind(arrays, attrs)
    check(executor.run(), arrays, attrs)
    arrays["weight"] = np.asfortranarray(-arrays["weight"])
    check(executor.run(weight=arrays["weight"]), arrays, attrs)
    check_gradients(*gradients(bind(arrays, attrs, grad_req="write")), arrays, attrs)


def test_two_directions_share_no_memory_so_that_neither_waits_for_the_other():
    arrays, (x, *others) = operands("lstm", 40, 1, 32), map(Variable, ORDER)
    ways = [apply("recur", x * way, *others, **attributes("lstm", reverse=way < 0))[0] for way in (1.5, -1.5)]
    executor = (ways[0] + ways[1]).bind(arrays)
    assert executor.memory.lower_bound_bytes >= 2 * (arrays["x"].nbytes + arrays["x"].nbytes // 4)
    arrays |= {name: array.astype(np.float64) for name, array in arrays.items() if name != "lengths"}
    x, *others = (arrays[name] for name in ORDER)
    forward, backward = (
        get("recur").reference(x * way, *others, **attributes("lstm", reverse=way < 0))[0]
        for way in (1.5, -1.5)
    )
    np.testing.assert_allclose(executor.run()[0], forward + backward, atol=1e-5)


@pytest.mark.parametrize("wrong", [-1, 8])
def test_a_length_out_of_range_is_refused_with_the_steps_of_its_own_run(wrong):
    executor = bind(operands("gru", 3, 2, 4), attributes("gru"))
    for steps in (9, 7):
        x = operands("gru", steps, 2, 4)["x"]
        executor.run(x=x, lengths=np.int32([2, steps]))
    with pytest.raises(ValueError, match="expected lengths from 0 to 7, got"):
        executor.run(x=x, lengths=np.int32([2, wrong]))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"activations": (("affine", 1.0),)}, "expected 2 numbers for affine"),
        ({"activations": (("elu", (1.0, 2.0)),)}, "expected 1 numbers for elu"),
        ({"activations": (("cube",),)}, "expected an activation among"),
        ({"cell_clip": (1.0,)}, "expected 2 numbers for the bounds"),
        ({"order": "keras"}, "expected the order of the gates to be one of"),
    ],
)
def test_wrong_attributes_are_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        bind(operands("plain", 3, 2, 4), attributes("plain", **changes))


@pytest.mark.parametrize("wrong", range(4))
def test_the_gradient_op_checks_the_shapes_that_its_kernels_rely_on(wrong):
    results = [normal(3, 2, 4), normal(2, 4), normal(2, 4), normal(3, 2, 4)]
    results[wrong] = results[wrong][1:]
    arrays = operands("gru", 3, 2, 4)
    with pytest.raises(ValueError, match="expected a result or its gradient of shape"):
        apply("recur_gradient", *results, *map(arrays.get, ORDER), projected=False, **attributes("gru"))
