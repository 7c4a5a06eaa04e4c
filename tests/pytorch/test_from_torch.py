"""`td.from_torch`, against the module in eager mode."""

import collections
import io
import subprocess
import sys

import numpy as np
import pytest

import treadle as td

torch = pytest.importorskip("torch")
nn, Dim = torch.nn, torch.export.Dim


class Calling(nn.Module):
    """A module of a function, with the layers or tensors that it names."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args):
        return self.function(self, *args)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_like_eager(model, module, *inputs):
    with torch.no_grad():
        expected = torch.utils._pytree.tree_leaves(module(*inputs))
    found = model.run([np.asarray(x) for x in inputs])
    for ours, theirs in zip(found, expected, strict=True):
        torch.testing.assert_close(torch.from_numpy(ours), theirs, rtol=1e-4, atol=1e-5)


def ops_of(model):
    return collections.Counter(node.op for node in model.symbol.nodes)


def test_a_saved_model_runs_without_torch(tmp_path):
    module = nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.GELU(), nn.Linear(16, 4)).eval()
    model = td.from_torch(module, torch.randn(2, 8), ({0: Dim("batch")},))
    assert ops_of(model) == {"linear": 2, "layer_norm": 1, "gelu": 1}
    assert model.input_types["input"].shape == ("batch", 8) and list(model.params) == list(
        module.state_dict()
    )
    model.save(tmp_path / "model.safetensors")
    np.save(tmp_path / "x.npy", (x := torch.randn(5, 8)).numpy())
    script = (
        "import sys; sys.modules['torch'] = None; import numpy as np; from treadle import *;"
        "np.save('y', load('model.safetensors').run(np.load('x.npy'))[0])"
    )
    subprocess.run([sys.executable, "-c", script], check=True, cwd=tmp_path)
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), module(x).detach(), atol=1e-5)


def test_tied_weights_are_one_parameter_and_a_copy():
    module = nn.Sequential(nn.Embedding(20, 8), nn.Linear(8, 20, bias=False), nn.Identity())
    module[1].weight = module[0].weight
    ids = torch.tensor([[1, 5, 19]])
    model = td.from_torch(module, ids.numpy())
    assert len(model.params) == 1
    assert_like_eager(model, module, ids)
    before = model.run(ids.numpy())[0]
    nn.init.zeros_(module[0].weight)
    np.testing.assert_array_equal(model.run(ids.numpy())[0], before)
    for wrong in (20, -1):
        with pytest.raises(IndexError, match="out of range"):
            model.run(np.array([[0, wrong, 0]]))


def test_inputs_and_outputs_are_named_as_the_module_has_them():
    class Module(nn.Module):
        def forward(self, x, pair, times=1, unused=None):
            return {"sum": x * times + pair[0], "more": (pair[1] - 1, None, x.shape[0])}

    examples = {"x": torch.ones(3), "pair": [torch.ones(3), torch.ones(2)], "times": 2}
    model = td.from_torch(Module(), examples)
    assert model.input_names == ["x", "pair_0", "pair_1"] and model.output_names == [
        "sum",
        "more_0",
        "more_2",
    ]
    found = model.run(x=np.float32([1, 2, 3]), pair_0=np.float32([1, 1, 1]), pair_1=np.float32([5, 6]))
    assert [y.tolist() for y in found] == [[3, 5, 7], [4, 5], 3]


def test_an_exported_program_keeps_its_conditions_through_files():
    module = Calling(lambda _, x, y: x + 1 if x.shape[0] % 3 == 0 else x * y.sum())
    shapes = (({0: Dim.AUTO}, {0: Dim("count", min=4, max=9)}),)
    torch.export.save(
        torch.export.export(module, (torch.ones(6), torch.ones(5)), dynamic_shapes=shapes),
        file := io.BytesIO(),
    )
    model = td.from_torch(torch.export.load(io.BytesIO(file.getvalue())))
    assert_like_eager(model, module, torch.randn(9), torch.randn(4))
    for sizes, message in [((7, 5), "% 3 == 0"), ((6, 3), ">= 4"), ((6, 10), "<= 9")]:
        with pytest.raises(ValueError, match=f"exported for .*{message}"):
            model.run([np.ones(size, "f4") for size in sizes])


def test_sizes_that_were_traced_as_fixed_or_derived_are_held_to_that():
    module, n = Calling(lambda _, x, y: x.sum() / x.shape[0] + y[::2, 0] * x[0]), Dim("n")
    model = td.from_torch(module, (torch.ones(2, 4), torch.ones(8, 1)), (({1: n}, {0: 2 * n}),))
    assert_like_eager(model, module, torch.randn(2, 5), torch.randn(10, 1))
    with pytest.raises(ValueError, match=r"exported for args_0.shape\[0\] == 2"):
        model.run([np.ones((3, 5), "f4"), np.ones((10, 1), "f4")])
    with pytest.raises(ValueError, match=r"exported for .* == 2 \* n"):
        model.run([np.ones((2, 5), "f4"), np.ones((9, 1), "f4")])
    with pytest.raises(ValueError, match="expected shape"):
        td.from_torch(module, (torch.ones(2, 4), torch.ones(8, 1))).run(
            [np.ones((3, 4), "f4"), np.ones((8, 1), "f4")]
        )


def test_sizes_from_values_branches_and_assertions():
    def function(_, x):
        torch._assert_async((x < 100).all(), "too large")
        return x[x > 0] * 2, torch.cond(x.sum() > 0, lambda x: x + 1, lambda x: x - 1, (x,))

    model = td.from_torch(Calling(function), torch.randn(6), (({0: Dim.AUTO},),))
    for x in ([1.0, -2.0, 3.0], [-1.0, -2.0, 0.5, -4.0]):
        doubled, moved = model.run(np.float32(x))
        assert doubled.tolist() == [2 * n for n in x if n > 0]
        assert moved.tolist() == [n + np.sign(sum(x)) for n in x]
    with pytest.raises(ValueError, match="too large"):
        model.run(np.float32([1, 200]))


@pytest.mark.parametrize("layer", ["LSTM", "GRU", "RNN"])
def test_recurrent_layers_stay_whole_and_take_any_length(layer):
    module = getattr(nn, layer)(
        4, 8, 1 + (layer == "RNN"), bidirectional=layer == "GRU", batch_first=True
    ).eval()
    model = td.from_torch(module, torch.randn(2, 5, 4), ({0: Dim.AUTO, 1: Dim.AUTO},))
    assert_like_eager(model, module, torch.randn(3, 9, 4))
    assert not ops_of(model)["sigmoid"]


def test_all_missing_ops_are_named_at_once():
    module = Calling(lambda _, x: (torch.lgamma(x), torch.cummax(x, 0)[0], x.to(torch.bfloat16) + 1))
    with pytest.raises(td.ModelFileError, match=r"bfloat16.*aten\.cummax.*aten\.lgamma"):
        td.from_torch(module, torch.ones(3))


@pytest.mark.parametrize(
    ("make", "dtype", "message"),
    [
        (lambda: nn.BatchNorm1d(3), "float32", r"updates 'running_mean'.*module\.eval\(\)"),
        (lambda: Calling(lambda _, x: x.add_(1)), "float32", "updates 'args_0' in place"),
        (lambda: nn.Linear(3, 3).bfloat16(), "bfloat16", r"weight: .*bfloat16; module\.float\(\)"),
    ],
)
def test_refusals_say_what_to_do(make, dtype, message):
    with pytest.raises(td.ModelFileError, match=message):
        td.from_torch(make(), torch.ones(2, 3, dtype=getattr(torch, dtype)))


def test_bad_arguments():
    with pytest.raises(TypeError, match=r"expected a torch\.nn\.Module"):
        td.from_torch(torch.relu, torch.ones(1))
    with pytest.raises(TypeError, match="example_inputs"):
        td.from_torch(nn.ReLU())
