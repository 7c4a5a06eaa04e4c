"""Lists and optionals as PyTorch exports them from scripts, judged by PyTorch, where that is installed."""

import io
import pickle
import warnings

import onnx
import pytest
from onnx_cases import assert_same, typed_for
from support import normal

import treadle as td
from treadle.formats.onnx.reader import translate

torch = pytest.importorskip("torch")

SHAPES = [(4, 3, 2), (5, 6, 3), (2, 5, 1)]


def recurrence(x):
    states, h = [], torch.zeros_like(x[0])
    for i in range(x.size(0)):
        h = torch.tanh(h + x[i])
        states.append(h)
    return torch.stack(states, 1)


def unbound(x):
    out = [x[:, 0, :1]]
    for row in x.unbind(1):
        out.append(row * 2)
        out.append(row[:, :1])
    return torch.cat(out, -1)


def from_the_last(x):
    out = [x[0]]
    for i in range(x.size(0)):
        out.append(out[-1] * 0.5 + x[i])
    return torch.stack(out, -1)


def layered(x):
    states = [x[0], x[1, :1]]
    for row in x.unbind(0):
        states = [states[0] + row, states[1] * states[0][:1]]
    return torch.cat(states)


def in_pairs(x):
    out = []
    for part in x.split(2):
        out.append(part - part.sum(0, keepdim=True))
    return torch.cat(out)


def chunked(x):
    out = []
    for part in x.chunk(3, 1):
        out.append(part * part.size(1))
    return torch.cat(out, 1)


def nested(x):
    out = []
    for i in range(x.size(0)):
        for j in range(x.size(1)):
            out.append(x[i, j] + i)
    return torch.stack(out)


def triangular(x):
    out = []
    for i in range(x.size(0)):
        for j in range(i):
            out.append(x[i, :, : j + 1])
    return torch.cat(out, 1)


def filtered(x):
    out = [x[0]]
    for row in x.unbind(0):
        if bool(row.sum() > 0):
            out.append(row)
    return torch.stack(out)


def detections(x):
    kept = []
    for boxes in x.unbind(0):
        kept.append(boxes.index_select(0, torch.nonzero(boxes[:, 0].float() > 0)[:, 0]))
    scaled = []
    for boxes in kept:
        scaled.append(boxes.float() * len(kept))
    return torch.cat(scaled)


def reordered(x):
    out = []
    for row in x.unbind(0):
        out.append(row)
        out.insert(0, row * 2)
    first, second = out.pop(), out.pop(0)
    return torch.stack(out + [first, second])  # noqa: RUF005 (TorchScript has no stars)


def assigned(x):
    out = list(x.unbind(0))
    for i in range(len(out)):
        out[i] = out[i] * i
    return torch.stack(out)


def maybe_summed(x):
    total: torch.Tensor | None = None
    for i in range(x.size(0)):
        total = x[i] if total is None else total + x[i]
    return x[0] if total is None else total


def doubled(x):
    out, h = [x], x.abs()
    while bool(h.sum() < 40):
        h = h * 2
        out.append(h)
    return torch.stack(out, 2)


def never_appended(x):
    out = [x]
    for i in range(x.size(0) - 9):
        out.append(x[i + 9 :])
    return torch.cat(out)


NATIVE = [recurrence, unbound, from_the_last, layered, in_pairs]
OTHERS = [chunked, nested, triangular, filtered, detections, reordered, assigned, maybe_summed, doubled]


def exported(function):
    file, options = (
        io.BytesIO(),
        {"input_names": ["x"], "dynamic_axes": {"x": [0, 1, 2]}, "opset_version": 17},
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(torch.jit.script(function), (torch.ones(4, 3, 2),), file, dynamo=False, **options)
    return onnx.load_from_string(file.getvalue())


@pytest.mark.parametrize("function", [*NATIVE, *OTHERS, never_appended])
def test_a_script_gives_what_pytorch_does_even_once_saved(function, tmp_path):
    model = td.load(exported(function))
    for x in [normal(*shape) for shape in SHAPES]:
        assert_same(model.run(x=x), expected := [function(torch.from_numpy(x)).numpy()])
    model.save(tmp_path / "model.safetensors")
    for copy in td.load(tmp_path / "model.safetensors"), pickle.loads(pickle.dumps(model)):
        assert_same(copy.run(x=x), expected)


@pytest.mark.parametrize("function", NATIVE)
def test_the_usual_loops_have_all_their_sizes_at_bind(function):
    graph, _ = typed_for(translate(exported(function)), {"x": normal(4, 3, 2)})
    assert graph._is_final


@pytest.mark.parametrize("function", [recurrence, from_the_last, triangular, assigned])
def test_gradients_pass_through_sequences(function):
    x = torch.from_numpy(normal(4, 3, 2)).requires_grad_()
    head = normal(*function(x).shape)
    function(x).backward(torch.from_numpy(head))
    executor = td.load(exported(function)).symbol.bind({"x": x.detach().numpy()}, grad_req="write")
    executor.forward(is_train=True)
    executor.backward(head)
    assert_same([executor.grad_dict["x"]], [x.grad.numpy()])
