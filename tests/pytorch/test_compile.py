"""`torch.compile` with our backend, judged by eager torch."""

import configparser
import copy
import ctypes
import gc
import importlib.metadata
import subprocess
import sys
import threading
import weakref
from pathlib import Path

import pytest

import treadle as td

torch = pytest.importorskip("torch")
nn, functional = torch.nn, torch.nn.functional
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:torch", "ignore::UserWarning:torch")


def declared_backend():
    setup = configparser.ConfigParser()
    setup.read(Path(__file__).parents[2] / "setup.cfg")
    name, value = setup["options.entry_points"]["torch_dynamo_backends"].strip().split(" = ")
    return importlib.metadata.EntryPoint(name, value, "torch_dynamo_backends")


def compiled(function, **options):
    return torch.compile(function, backend=declared_backend().load(), **{"fullgraph": True} | options)


def lowerings():
    from treadle._torch.backend import stages

    return {stage: stage.function.statistics().lowerings for stage in stages}


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()
    torch.manual_seed(0)
    td.torch_fallbacks(clear=True)


def close(got, expected):
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-5)


def gradients(module):
    return {name: p.grad for name, p in module.named_parameters()}


def mlp():
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 8))


def convolutions():
    layers = nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 4, 1)
    return nn.Sequential(*layers)


def test_the_backend_is_found_by_its_name():
    if "treadle" not in importlib.metadata.entry_points(group="torch_dynamo_backends").names:
        pytest.skip("the package's entry points are not installed")
    x = torch.randn(3, 8)
    close(torch.compile(torch.relu, backend="treadle")(x), x.relu())
    assert lowerings()


def test_treadle_alone_does_not_import_torch():
    code = (
        "import sys, treadle as td; td.sym, td.Model, td.torch_fallbacks(); sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_options_are_refused():
    with pytest.raises(Exception, match="takes no mode and no options"):
        compiled(torch.relu, mode="max-autotune")(torch.ones(2))


@torch.no_grad()
def test_new_shapes_need_no_lowering():
    module, before = mlp(), lowerings()
    function = compiled(lambda x: module(x).reshape(-1, 8) / x.shape[1], dynamic=True)
    for shape in [(3, 5, 8), (4, 6, 8), (2, 7, 8), (5, 3, 8)]:
        x = torch.randn(shape)
        close(function(x), module(x).reshape(-1, 8) / shape[1])
    assert [count for stage, count in lowerings().items() if stage not in before] == [1]
    assert td.torch_fallbacks() == {}


@torch.no_grad()
def test_a_size_may_come_as_a_number():
    def function(x, n):
        return x[:n].sum(0) + n, n * 2

    ours, x = compiled(function, dynamic=True), torch.randn(9, 8)
    for n in (3, 5, 4):
        close(ours(x, n), function(x, n))


@torch.no_grad()
def test_inputs_of_any_layout():
    module = mlp()
    function, base = compiled(module, dynamic=True), torch.randn(16, 16)
    unaligned = torch.frombuffer(bytearray(1 + 4 * 24), dtype=torch.float32, offset=1).view(3, 8)
    for x in base[:8, :5].T, base[1::2, ::2], base[0, :8].expand(4, 8), base[:0, :8], unaligned:
        close(function(x), module(x))
    base.resize_(32, 32)  # its storage can still grow


def test_outputs_have_the_strides_and_aliases_of_eager():
    def function(x):
        y = x.T * 2
        return y, y[1:], x[:, 1], y + 1, x

    x = torch.randn(4, 8)
    got, expected = compiled(function)(x), function(x)
    close(got, expected)
    assert [y.stride() for y in got] == [y.stride() for y in expected]
    assert got[1].data_ptr() == got[0][1:].data_ptr()
    assert got[2].data_ptr() == x[:, 1].data_ptr()


def test_inputs_are_changed_in_place():
    def function(x, y):
        x.mul_(2)
        y[1:].add_(x[0])
        return x + y

    ours = [torch.randn(4, 8), torch.randn(4, 8)]
    theirs = copy.deepcopy(ours)
    close(compiled(function)(*ours), function(*theirs))
    close(ours, theirs)


def _step(module, **options):
    for p in module.parameters():
        p.grad = torch.ones_like(p)
    torch.optim.AdamW(module.parameters(), lr=0.1, **options).step()


@torch.no_grad()
def test_packed_weights_follow_every_kind_of_write():
    module, x = mlp(), torch.randn(5, 8)
    function = compiled(module)
    for write in [
        lambda: None,
        lambda: module[0].weight.mul_(2),
        lambda: module[0].weight[1].zero_(),
        lambda: module.load_state_dict(mlp().state_dict()),
        lambda: setattr(module[0].weight, "data", torch.randn(16, 8)),
        lambda: setattr(module[2], "weight", nn.Parameter(torch.randn(8, 16))),
        lambda: _step(module, foreach=True),
        lambda: _step(module, fused=True),
    ]:
        write()
        close(function(x), module(x))


@torch.no_grad()
def test_a_write_through_data_counts_once_it_is_announced():
    module, x = mlp(), torch.randn(5, 8)
    function = compiled(module)
    before = function(x)
    module[0].weight.data.mul_(2)
    close(function(x), before)  # so the weights are packed, and their contents are not compared
    torch.autograd.graph.increment_version(module[0].weight)
    close(function(x), module(x))


def test_weights_made_in_inference_mode():
    with torch.inference_mode():
        module, x = mlp(), torch.randn(5, 8)
        function = compiled(module)
        for _ in range(2):
            close(function(x), module(x))
            module[0].weight.mul_(2)


@torch.no_grad()
def test_modules_of_one_class_share_a_lowering_and_are_freed():
    function, x, before = compiled(lambda module, x: module(x)), torch.randn(5, 8), lowerings()
    modules = [mlp() for _ in range(3)]
    for module in modules * 2:
        close(function(module, x), module(x))
    assert [count for stage, count in lowerings().items() if stage not in before] == [1]
    storage = weakref.ref(module[0].weight.untyped_storage())
    del module, modules
    gc.collect()
    assert storage() is None


@torch.no_grad()
def test_statistics_that_eager_updates_are_seen():
    module, x = convolutions().eval(), torch.randn(2, 3, 8, 8)
    function = compiled(module)
    close(function(x), module(x))
    module.train()(x * 3 + 1)
    module.eval()
    close(function(x), module(x))


@torch.no_grad()
def test_the_encoder_layer_of_torch_is_not_left_to_it():
    first = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    second = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, norm_first=True, activation="gelu").eval()

    def function(x, padding):
        return (
            first(x, src_key_padding_mask=padding),
            second(x, torch.ones(5, 5, dtype=bool).triu(1)),
            first(x),
        )

    inputs = torch.randn(3, 5, 8), torch.arange(5) >= torch.tensor([[5], [2], [0]])
    torch.testing.assert_close(compiled(function)(*inputs), function(*inputs), equal_nan=True)
    assert td.torch_fallbacks() == {}


def test_training_with_buffers_and_changing_shapes():
    ours = convolutions()
    theirs, function = copy.deepcopy(ours), compiled(ours, dynamic=True)
    for shape in [(2, 3, 8, 12), (4, 3, 10, 6)]:
        x = torch.randn(shape)
        for module, run in (ours, function), (theirs, theirs):
            module.zero_grad()
            run(x).square().mean().backward()
            torch.optim.SGD(module.parameters(), lr=0.1).step()
        close(gradients(ours), gradients(theirs))
        close(ours.state_dict(), theirs.state_dict())
    assert td.torch_fallbacks() == {}


def test_two_forwards_before_a_backward_with_tied_weights():
    ours = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8))
    ours[2].weight = ours[0].weight
    ours[0].bias.requires_grad_(False)
    theirs, inputs = copy.deepcopy(ours), [torch.randn(5, 8), torch.randn(5, 8)]
    for run in compiled(ours), theirs:
        first, second = map(run, inputs)
        with torch.no_grad():
            assert not run(inputs[0]).requires_grad
        run(inputs[0]).sum().backward()
        loss = (first * second).sum()
        loss.backward(retain_graph=True)
        loss.backward()
    close(gradients(ours), gradients(theirs))


def test_dropout_draws_what_eager_draws():
    def function(x):
        return functional.dropout(functional.dropout(x.T * 2, 0.3) + torch.rand(x.shape[0]), 0.5)

    results, ours = [], compiled(function, dynamic=True)
    for run in ours, function:
        torch.manual_seed(1)
        x = torch.randn(20, 30, requires_grad=True)
        (y := run(x)).sum().backward()
        results.append((y, x.grad, torch.rand(1)))
    close(*results)


def test_ops_that_we_lack_run_in_torch_and_are_listed():
    def function(x, weight):
        y = torch.fft.rfft(functional.conv2d(x, weight).relu()).abs()
        return torch.lgamma(y + 1).to(torch.bfloat16).float() * 2

    results, inputs = [], [torch.randn(2, 3, 6, 6), torch.randn(8, 3, 1, 1)]
    for run in compiled(function), function:
        leaves = [x.clone().requires_grad_() for x in inputs]
        (y := run(*leaves)).sum().backward()
        results.append([y, *[x.grad for x in leaves]])
    torch.testing.assert_close(*results, rtol=1e-2, atol=1e-3)
    assert any(op.startswith("aten._fft_r2c") for op in td.torch_fallbacks(clear=True))
    assert td.torch_fallbacks() == {}


def test_sizes_that_follow_from_values():
    def function(x):
        return (x * 2)[x > 0] + 1

    ours = compiled(function)
    for x in torch.randn(9), torch.randn(9), -torch.ones(9):
        close(ours(x), function(x))


def test_a_saved_tensor_of_another_dtype_is_refused():
    x = torch.randn(5, 8, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.half, lambda saved: saved):
        y = compiled(torch.square)(x)
    with pytest.raises(TypeError, match=r"to be torch\.float32 on the CPU.*got torch\.float16"):
        y.sum().backward()


def test_a_bad_index_raises():
    function = compiled(functional.embedding)
    with pytest.raises(IndexError):
        function(torch.tensor([0, 7]), torch.ones(4, 8))


@torch.no_grad()
def test_large_work_runs_on_the_threads_of_torch():
    from treadle.kernels import CORES

    if min(CORES, torch.get_num_threads()) < 2 or not hasattr(
        ctypes.CDLL(torch._C.__file__), "GOMP_parallel"
    ):
        pytest.skip("needs two cores, and a torch with OpenMP")
    module, x = nn.Linear(512, 512), torch.randn(512, 512)
    function = compiled(module)
    close(function(x), module(x))
    with td.profile() as profile:
        for _ in range(20):
            function(x)
    assert profile.trace()["traceEvents"]
    used = {span.thread_id for span in profile._spans}
    assert used & {thread.ident for thread in threading.enumerate()} == {threading.get_ident()}
