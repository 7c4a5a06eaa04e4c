"""`lstm`, `gru` and `rnn` against PyTorch's modules, and loaded ONNX layers in training."""

import numpy as np
import pytest
from onnx_cases import model_of, node
from support import assert_close_to_scale, assert_same, normal

import treadle as td
from treadle.graph import apply
from treadle.sym import Variable


def names(count, group=4):
    return [[Variable(f"w{index}_{part}") for part in range(group)] for index in range(count)]


def stored_sample_recurrent_layers():
    x, lengths, h = Variable("x"), Variable("lengths"), Variable("h")
    plain = [Variable("one"), Variable("one")]
    three, four = ([Variable(f"{n}"), Variable(f"{n}") * 0.5, *[Variable(f"{n}")[:, 0]] * 2] for n in (3, 4))
    attrs = {"group": 4, "direction": "forward", "hidden_size": None, "batch_first": False, "dropout": 0.0}
    cases = [
        td.sym.rnn(x, [plain, plain], nonlinearity="relu", dropout=0.5, hidden_size=2),
        td.sym.rnn(x, plain, batch_first=True, reverse=True),
        td.sym.gru(x, [three, three], h, lengths, bidirectional=True),
        td.sym.lstm(x, [[*four, Variable("one")]] * 2, h, -h, lengths),
        apply("recurrent_layers", x, lengths, h[:1], h[1:], *four, mode="lstm", cell_clip=(0, 0.5), **attrs),
    ]
    arrays = {"x": normal(3, 2, 2), "h": normal(2, 2, 2), "one": normal(2, 2), "3": normal(6, 2)}
    return td.sym.Group(cases), arrays | {"4": normal(8, 2), "lengths": np.int64([3, 1])}


def stored_sample_mx_rnn():
    arrays = {"x": normal(3, 2, 2), "lengths": np.int64([3, 1]), "h": normal(2, 2, 1), "c": normal(2, 2, 2)}
    arrays["parameters"] = normal(84)
    attrs = {"hidden": 2, "projected": 1, "layers": 1, "bidirectional": True, "dropout": 0.0}
    return apply("mx_rnn", *map(Variable, arrays), mode="lstm", cell_clip=(-0.5, 0.5), **attrs), arrays


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(
    ("kind", "options", "with_lengths"),
    [
        ("LSTM", {"num_layers": 2, "bidirectional": True}, True),
        ("LSTM", {"num_layers": 2, "bidirectional": True, "proj_size": 5, "batch_first": True}, True),
        ("LSTM", {"proj_size": 1, "bias": False}, False),
        ("GRU", {"num_layers": 2, "bidirectional": True, "batch_first": True}, True),
        ("GRU", {"bias": False}, False),
        ("RNN", {"num_layers": 3}, True),
        ("RNN", {"nonlinearity": "relu", "bidirectional": True}, False),
    ],
)
def test_results_and_gradients_are_those_of_pytorch(kind, options, with_lengths):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    module, first = getattr(torch.nn, kind)(6, 9, **options), options.get("batch_first", False)
    count, lengths = len(module.all_weights), np.array([3, 5, 1, 5]) if with_lengths else None
    states = {"h": normal(count, 4, module.proj_size or 9)}
    states |= {"c": normal(count, 4, 9, seed=1)} if kind == "LSTM" else {}
    inputs = {"x": normal(4, 5, 6) if first else normal(5, 4, 6), **states}
    tensors = {name: torch.tensor(array, requires_grad=True) for name, array in inputs.items()}
    x, *begin = tensors.values()
    if with_lengths:
        x = torch.nn.utils.rnn.pack_padded_sequence(x, lengths, first, enforce_sorted=False)
    y, last = module(x, begin if kind == "LSTM" else begin[0])
    y = torch.nn.utils.rnn.pad_packed_sequence(y, first)[0] if with_lengths else y
    expected = [y, *last] if kind == "LSTM" else [y, last]
    heads = [normal(*each.shape, seed=seed) for seed, each in enumerate(expected)]
    torch.autograd.backward(expected, [*map(torch.from_numpy, heads)])

    weights = names(count, len(module.all_weights[0]))
    for variables, group in zip(weights, module.all_weights, strict=True):
        tensors |= {variable.name: weight for variable, weight in zip(variables, group, strict=True)}
    arrays = {name: tensor.detach().numpy() for name, tensor in tensors.items()}
    own = {key: options[key] for key in options.keys() & {"bidirectional", "batch_first", "nonlinearity"}}
    symbol = getattr(td.sym, kind.lower())(Variable("x"), weights, *map(Variable, states), lengths, **own)
    given = [[arrays[variable.name] for variable in group] for group in weights]
    eager = getattr(td.nd, kind.lower())(inputs["x"], given, *states.values(), lengths, **own)
    executor = symbol.bind(arrays, grad_req="write")
    for results in (eager, symbol.bind(arrays).run(), executor.forward(is_train=True)):
        for result, wanted in zip(results, expected, strict=True):
            assert_close_to_scale(result, wanted.detach().numpy())
    executor.backward(heads)
    for name, tensor in tensors.items():
        assert_close_to_scale(executor.grad_dict[name], tensor.grad.numpy())


def test_reverse_is_forward_on_the_flipped_sequence_and_absent_states_are_zeros():
    x, weights = normal(5, 3, 4), [normal(6, 4), normal(6, 2)]
    y, h = td.nd.gru(x, weights, reverse=True)
    flipped, same = td.nd.gru(x[::-1], weights, np.zeros((1, 3, 2), "f4"))
    assert_same(y, flipped.numpy()[::-1])
    assert_same(h, same.numpy())


@pytest.mark.parametrize("stated", ["hidden_size", (20, None), (None, 5)])
def test_shapes_are_inferred_from_any_weight_that_tells_the_hidden_size(stated):
    weights, options = names(4), {"hidden_size": 5} if stated == "hidden_size" else {}
    if not options:
        weights[2][1] = Variable("w2_1", shape=stated)
    states = map(Variable, ("h", "c", "lengths"))
    y, _, _ = td.sym.lstm(Variable("x"), weights, *states, bidirectional=True, **options)
    executor = td.sym.linear(y, Variable("out", shape=(1, None))).simple_bind(x=(7, 2, 3))
    shapes = {name: array.shape for name, array in executor.arg_dict.items()}
    assert [shapes[f"w1_{part}"] for part in range(4)] == [(20, 3), (20, 5), (20,), (20,)]
    assert [shapes[name] for name in ("w3_0", "h", "c", "out")] == [(20, 10), (4, 2, 5), (4, 2, 5), (1, 10)]
    assert (shapes["lengths"], executor.arg_dict["lengths"].dtype) == ((2,), np.int64)


@pytest.mark.parametrize("dtype", [None, "float16", "float64"])
def test_absent_states_have_no_say_in_the_dtype(dtype):
    y, _ = td.sym.gru(Variable("x", dtype=dtype), names(1), hidden_size=2)
    executor = y.simple_bind(x=(3, 2, 4))
    assert executor.arg_dict["w0_0"].dtype == executor.run()[0].dtype == (dtype or "float32")


def test_named_sizes_pass_through():
    x = Variable("x", shape=("batch", "time", 3))
    y, h = td.sym.gru(x, names(2), hidden_size=5, bidirectional=True, batch_first=True)
    assert [[*map(str, each.shape)] for each in (y, h)] == [["batch", "time", "10"], ["2", "batch", "5"]]


def test_dropout_acts_between_layers_and_only_in_training():
    passing = [np.eye(4, dtype="f4"), np.zeros((4, 4), "f4")]
    y, _ = td.sym.rnn(Variable("x"), [passing, passing], nonlinearity="relu", dropout=0.5)
    executor = y.bind(x=np.ones((20, 3, 4), "f4"), grad_req="write")
    assert set(executor.run()[0].ravel()) == {1}
    assert set(executor.forward(is_train=True)[0].numpy().ravel()) == {0, 2}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": normal(5, 4)}, r"expected inputs \(time, batch, features\)"),
        ({"x": normal(5, 3, 7)}, r"expected a weight_ih of shape \(6, 7\)"),
        ({"weights": [normal(6, 4), normal(6, 3)]}, r"expected a weight_hh of shape \(6, 2\)"),
        ({"weights": [normal(6, 4), normal(6, 2), normal(6)]}, "both biases or none"),
        ({"weights": [[normal(6, 4), normal(6, 2)], [normal(6, 2)]]}, "as many weights"),
        ({"bidirectional": True}, "expected weights for 2 directions"),
        ({"bidirectional": True, "reverse": True}, "got both"),
        ({"h0": normal(3, 2)}, r"expected h0 of shape \(1, 3, 2\)"),
        ({"lengths": [1, 2]}, r"expected lengths of shape \(3,\)"),
        ({"lengths": [1, 2, 6]}, "expected lengths from 0 to 5"),
        ({"hidden_size": 3}, r"expected a weight_ih of shape \(9, 4\)"),
        ({"dropout": 2}, "expected a dropout from 0 to 1"),
    ],
)
def test_wrong_arguments_are_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        td.nd.gru(**{"x": normal(5, 3, 4), "weights": [normal(6, 4), normal(6, 2)]} | changes)[0].numpy()


@pytest.mark.parametrize(("op", "gates"), [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
def test_a_loaded_onnx_layer_trains(op, gates, tmp_path):
    stored = {"w": normal(2, 4 * gates, 3) / 3, "r": normal(2, 4 * gates, 4) / 3, "b": normal(2, 8 * gates)}
    inputs = {"x": normal(5, 2, 3), "lengths": np.int32([5, 3])}
    layer = node(op, ["x", *stored, "lengths"], ["y"], hidden_size=4, direction="bidirectional")
    (tmp_path / "layer.onnx").write_bytes(model_of([layer], inputs, stored=stored).SerializeToString())
    model = td.load(tmp_path / "layer.onnx")
    loss = ((model.symbol - 0.25) ** 2).sum()
    executor = loss.bind({**model.params, **inputs}, grad_req=dict.fromkeys(stored, "write"))
    optimizer, losses = td.optim.Adam(executor, lr=0.05), []
    for _ in range(60):
        losses.append(executor.forward(is_train=True)[0].item() - 16 * 0.25**2)  # less that of the padding
        executor.backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 20


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(3, 20), (5, 20)], r"a weight_ih of shape \(20, 3\), got \(3, 20\): transpose it"),
        ([(3, 20), (20, 5)], r"a weight_ih of shape \(20, 3\), got \(3, 20\): transpose it"),
        ([(20, 3), (5, 20)], r"a weight_hh of shape \(20, 5\), got \(5, 20\): transpose it"),
    ],
)
def test_a_transposed_weight_is_called_that_among_the_operands_that_were_given(shapes, message):
    x, weights = normal(7, 2, 3), [normal(*shape) for shape in shapes]
    operands = r".*operands: float32\[7, 2, 3\](, float32\[\d+, \d+\]){2}(;|$)"
    with pytest.raises(ValueError, match=message + operands):
        td.nd.lstm(x, weights)
    with pytest.raises(ValueError, match=message + operands):
        td.sym.lstm(td.sym.Variable("x"), weights)[0].bind(x=x)
