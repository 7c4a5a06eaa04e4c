"""The backend as a whole: partitioning, transfers, the arena, the engine, and arrays on the device."""

import random
import threading
from importlib.util import find_spec
from types import SimpleNamespace

import numpy as np
import pytest
from cuda_cases import bind, needs_gpu, steps
from lowering_helpers import assert_all_run_and_are_needed, steps_made
from random_graphs import random_graph
from support import assert_close, assert_close_to_scale, assert_same, normal, python

import treadle as td
from treadle.kernels.cuda import Window, gpu

ASK = """
    import treadle as td
    try:
        td.sym.Variable("x").T.bind(x=[1.0], backend="cuda")
    except td.cuda.CudaUnavailableError as error:
        print(td.cuda.is_available(), error)
"""


def test_without_the_extra_the_error_says_what_to_install():
    answer = python("\n    import sys; sys.modules['numba_cuda'] = None" + ASK)
    assert answer == 'False the cuda backend needs numba-cuda: pip install "treadle[cuda]"'


@pytest.mark.skipif(not find_spec("numba_cuda"), reason="needs the cuda extra")
def test_without_a_gpu_the_error_says_so():
    answer = python(ASK, NUMBA_ENABLE_CUDASIM=None, CUDA_VISIBLE_DEVICES="")
    assert answer.startswith("False the cuda backend needs an NVIDIA GPU and found none")


@pytest.fixture
def moved(monkeypatch):
    """The sizes of the uploads and downloads of executors that are bound from here on."""
    sizes = SimpleNamespace(upload=[], download=[])
    for name, log in vars(sizes).items():
        move = getattr(Window, name)

        def logged(window, *args, move=move, log=log):
            log.append(window.size)
            return move(window, *args)

        monkeypatch.setattr(Window, name, logged)
    return sizes


@pytest.fixture
def gate(monkeypatch):
    """Keeps the device busy with its first kernel until `open` is set."""
    events, launch = SimpleNamespace(reached=threading.Event(), open=threading.Event()), gpu().launch

    def held(*args):
        events.reached.set()
        assert events.open.wait(100)
        launch(*args)

    monkeypatch.setattr(gpu(), "launch", held)
    yield events
    events.open.set()


@needs_gpu
@pytest.mark.parametrize("seed", range(6))
def test_random_graphs_that_mix_both_sides(seed):
    symbol, inputs, expected = random_graph(random.Random(seed), 12)
    executor = symbol.bind(inputs, backend="cuda")
    fed = {name: td.cuda.array(array) for name, array in inputs.items()}
    for outputs in executor.run(), executor.run(inputs), executor.forward_on_device(fed):
        for actual, wanted in zip(outputs, expected, strict=True):
            np.testing.assert_allclose(actual, wanted, atol=1e-5)


@needs_gpu
def test_what_it_does_not_support_stays_on_the_cpu():
    x, w = normal(4, 6), normal(6, 5)
    executor = bind(lambda a, b: td.sym.cumsum(td.sym.softmax(td.sym.relu(a @ b)), 1).max(0), x, w)
    taken = [node.attrs.get("by", node.op).startswith("cuda") for node in executor.symbol.nodes]
    assert taken == [False, True, False, True]
    e = np.exp(np.maximum(x @ w, 0))
    assert_close(executor.run()[0], (e / e.sum(1, keepdims=True)).cumsum(1).max(0))


@needs_gpu
def test_intermediates_stay_in_a_planned_arena_on_the_device(moved):
    def chain(x):
        for _ in range(4):
            x = (x - x.mean(0)).T * 2
        return x.sum()

    data = normal(12, 12)
    executor = bind(chain, data)
    np.testing.assert_allclose(executor.run(v0=data)[0], chain(data), atol=1e-4)
    assert (moved.upload, moved.download) == ([data.nbytes], [4])
    plan = executor.memory.device
    assert executor.memory.arena_bytes == 0
    assert plan.arena_bytes == plan.lower_bound_bytes < plan.unshared_bytes / 2
    assert "on the GPU: arena" in str(executor.memory)


@needs_gpu
@pytest.mark.parametrize("grad_req", ["null", "write"])
def test_a_download_is_emitted_only_for_what_the_host_reads(grad_req):
    with steps_made() as made:
        executor = bind(lambda v: td.sym.cumsum((v - v.mean(0)).max(1)), normal(4, 6), grad_req=grad_req)
    assert_all_run_and_are_needed(made, executor)
    assert [step.function for step in steps(executor)].count(Window.download) == 1


@needs_gpu
def test_a_parameter_is_uploaded_again_only_when_its_version_moves(moved):
    x, w = normal(3, 5), normal(5)
    executor = bind(lambda a, b: a * b + np.arange(3, dtype="f4")[:, None], x, w.copy())
    for _ in range(3):
        executor.run(v0=x)
    executor.run(v0=x[:, ::-1].copy(order="F"))
    assert sorted(moved.upload) == [12, 20, 60, 60, 60, 60]
    executor.arg_dict["v1"] += 1
    assert_close(executor.run(v0=x)[0], x * (w + 1) + [[0], [1], [2]])
    assert sorted(moved.upload[6:]) == [20, 60]


@needs_gpu
def test_a_sliver_of_a_large_input_is_gathered_first(moved):
    x = normal(30, 100)
    assert_same(bind(lambda v: v[:, 3] + 1, x).run(v0=x)[0], x[:, 3] + 1)
    assert moved.upload == [120]


@needs_gpu
def test_the_only_worker_is_free_while_the_device_works(gate):
    with td.engine.ThreadedEngine(workers=1) as engine:
        executor = bind(lambda v: v + 1, np.zeros(3))
        results = [executor.forward(v0=np.full(3, float(n)))[0] for n in range(20)]
        assert gate.reached.wait(100)
        assert engine.push(lambda: 42).result(100) == 42
        assert engine.statistics().running <= 2  # the others hold no thread and no arena
        gate.open.set()
        assert [result.numpy()[0] for result in results] == list(range(1, 21))


@needs_gpu
@pytest.mark.parametrize("kind", [td.engine.ThreadedEngine, td.engine.NaiveEngine])
def test_errors_follow_the_data(kind):
    with kind():
        sample = bind(lambda w: td.sym.multinomial(w, 1), np.ones(2))
        double = bind(lambda v: v * 2, np.zeros(1, np.int64))
        outputs = [
            double.forward(v0=sample.forward_on_device(v0=np.array(weights))[0])[0]
            for weights in ([1.0, -1], [0.0, 1], [0.0, 1], [1.0, 0])
        ]
        with pytest.raises(ValueError, match=r"got -1\.0 in row 0"):
            outputs[0].numpy()
        assert [output.item() for output in outputs[1:]] == [2, 2, 0]


@needs_gpu
async def test_under_trio():
    executor = bind(lambda v: v.sum(0), np.ones((3, 2)))
    assert (await executor.run_async())[0].tolist() == [3, 3]
    assert (await executor.forward_on_device()[0]).tolist() == [3, 3]


@needs_gpu
def test_many_threads_share_an_executor():
    executor, answers = bind(lambda v: (v * 2).sum(), np.zeros(20)), {}
    threads = [
        threading.Thread(target=lambda n=n: answers.update({n: executor.run(v0=np.full(20, n, "f8"))[0]}))
        for n in range(6)
    ]
    for action in threading.Thread.start, threading.Thread.join:
        for thread in threads:
            action(thread)
    assert answers == {n: 40 * n for n in range(6)}


@needs_gpu
def test_inputs_and_outputs_can_stay_on_the_device(moved):
    x = normal(4, 5)
    executor, resident = bind(lambda v: [v * 2, v.T, v, v[:0]], x), td.cuda.array(x)
    doubled, turned, same, empty = executor.forward_on_device(v0=executor.forward_on_device(v0=resident)[0])
    td.engine.get().wait_for_all()
    assert (moved.upload, moved.download) == ([x.nbytes], [])
    for actual, wanted in (doubled, 4 * x), (turned, 2 * x.T), (same, 2 * x), (empty, x[:0]), (resident, x):
        assert_same(actual.numpy(), wanted)
    assert turned.__cuda_array_interface__["strides"] is None
    assert repr(turned) == "<DeviceArray float32[5, 4]>"


def foreign(array, **changes):
    """Stand for another library's array."""
    return SimpleNamespace(__cuda_array_interface__=array.__cuda_array_interface__ | changes, owner=array)


@needs_gpu
def test_other_libraries_arrays_are_read_in_place(moved):
    x = normal(4, 6)
    resident = td.cuda.array(x)
    last_row = resident.__cuda_array_interface__["data"][0] + 72
    view = foreign(resident, shape=(3, 4), strides=(8, -24), data=(last_row, True), version=2)
    wanted = x[::-1, ::2].T
    executor = bind(lambda v: [v.sum(1), v @ v.T], wanted.copy())
    for actual, expected in zip(executor.run(v0=view), (wanted.sum(1), wanted @ wanted.T), strict=True):
        assert_close(actual, expected)
    assert moved.upload == [x.nbytes]
    assert_same(td.cuda.asarray(foreign(td.cuda.asarray(view))).numpy(), wanted)


@needs_gpu
@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_exchange_with(library):
    if type(gpu()).__name__ == "Simulator":
        pytest.skip("needs hardware")
    module, x = pytest.importorskip(library), normal(40, 30)
    wrap = module.asarray if library == "cupy" else lambda a: module.as_tensor(a, device="cuda")
    (result,) = bind(lambda v: v.var(0), x.T).forward_on_device(v0=wrap(x).T)
    assert_close(wrap(result).tolist(), x.var(1))


@needs_gpu
def test_arrays_that_do_not_fit_are_refused():
    executor, resident = bind(lambda v: v + 1, normal(2, 2)), td.cuda.array(normal(2, 2))
    for error, message, array in [
        (TypeError, "expected float32, got float64 on the GPU", td.cuda.array(np.ones((2, 2)))),
        (ValueError, "multiples of 4 bytes", foreign(resident, strides=(6, 2))),
        (TypeError, "byte order", foreign(resident, typestr=">f4")),
        (TypeError, "masked", foreign(resident, mask=resident)),
    ]:
        with pytest.raises(error, match=f"argument 'v0'.*{message}"):
            executor.run(v0=array)
    with pytest.raises(TypeError, match="on the host for training"):
        executor.forward(v0=resident, is_train=True)
    with pytest.raises(TypeError, match="got one on the GPU"):
        td.sym.Variable("x").bind(x=foreign(resident))


@needs_gpu
def test_training_runs_its_forward_pass_on_the_device():
    x, w = normal(4, 3), normal(3)
    executor = bind(lambda a, b: td.sym.tanh(a * b).sum(), x, w.copy(), grad_req={"v1": "write"})
    assert any(step.on_device for step in executor._planner.bound_training.program.steps)
    for _ in range(2):
        executor.forward(is_train=True)
        executor.backward()
        gradient = (x / np.cosh(x * w) ** 2).sum(0)
        assert_close_to_scale(executor.grad_dict["v1"], gradient)
        executor.arg_dict["v1"] -= executor.grad_dict["v1"]
        w = w - gradient


@needs_gpu
def test_a_monitor_sees_every_node_and_the_work_stays_on_the_device(gate):
    gate.open.set()
    executor, seen = bind(lambda v: td.sym.exp(td.sym.negative(v, name="a"), name="b"), np.ones(2)), {}
    executor.set_monitor_callback(seen.__setitem__)
    executor.run()
    assert gate.reached.is_set()
    assert_close([seen["a_output"], seen["b_output"]], [[-1, -1], [np.exp(-1)] * 2])


@needs_gpu
def test_a_graph_partitioned_before_its_shapes_are_known():
    x = normal(3, 9)
    e = td.sym.exp(td.sym.Variable("x"))
    symbol = ((e / e.sum(-1, keepdims=True)) ** 2).sum(0).optimize_for("cuda")
    executor = symbol.bind(x=x, backend="none")
    assert all(step.on_device for step in steps(executor))
    assert_close(executor.run()[0], ((np.exp(x) / np.exp(x).sum(-1, keepdims=True)) ** 2).sum(0))


@needs_gpu
def test_one_lowering_serves_a_range_of_shapes():
    x = td.sym.Variable("x", ("rows", "columns"), "f4")
    symbol = td.sym.Group([td.sym.tanh(x[:, 1:] * 2) / x.shape[0], (x * x).mean(1), td.sym.tril(x)])
    executor = symbol.bind(x=normal(3, 9), backend="cuda")
    for shape in [(3, 9), (4, 14), (3, 11), (4, 10)]:
        data = normal(*shape)
        results = executor.run(x=data)
        assert_close(results[0], np.tanh(data[:, 1:] * 2) / len(data))
        assert_close(results[1], (data * data).mean(1))
        assert_same(results[2], np.tril(data))
        for result, fresh in zip(results, symbol.bind(x=data, backend="cuda").run(), strict=True):
            assert_same(result, fresh)
    assert executor.statistics().lowerings == 1, executor.statistics()
    assert any(step.on_device for step in steps(executor))
