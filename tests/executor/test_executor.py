import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import assert_close, assert_close_to_scale, assert_same, normal, python

import treadle as td
from treadle.kernels import CORES, compiling
from treadle.kernels.jit import cache
from treadle.sym import Variable, linear, relu


@pytest.fixture(params=["naive", 1, 2, 8])
def engine(request):
    naive = request.param == "naive"
    with td.engine.NaiveEngine() if naive else td.engine.ThreadedEngine(workers=request.param) as made:
        yield made


def network():
    return td.sym.tanh(linear(relu(linear(Variable("x"), Variable("w1"), name="hidden")), Variable("w2")))


WEIGHTS = {"w1": normal(256, 200) / 10, "w2": normal(70, 256) / 10}


def expected(x, w1=WEIGHTS["w1"], w2=WEIGHTS["w2"]):
    return np.tanh(np.maximum(x.astype(np.float64) @ w1.T, 0) @ w2.T)


def bound(**options):
    return network().bind({"x": normal(300, 200), **WEIGHTS}, **options)


def test_eight_threads_each_get_their_serial_answer(engine):
    executor = bound()
    batches = [normal(100 + 50 * (seed % 3), 200, seed=seed) for seed in range(48)]
    reference = bound(engine=td.engine.NaiveEngine())
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda x: executor.run(x=x)[0], batches))
    for x, result in zip(batches, results, strict=True):
        assert_same(result, reference.run(x=x)[0])
        assert_close_to_scale(result, expected(x))


def test_forward_takes_its_inputs_at_once_and_never_changes_earlier_results(engine):
    executor, x = bound(), normal(300, 200, seed=1)
    wanted = expected(x)
    (first,) = executor.forward({"x": x})
    x[...] = 0
    (second,) = executor.forward(x=x)
    assert executor.outputs[0] is second
    assert not second.numpy().any()
    assert_close_to_scale(first, wanted)
    assert_close_to_scale(executor.run()[0], expected(normal(300, 200)))  # what is fed is not bound


def test_changed_parameters_are_seen_in_order(engine):
    executor, x = bound(), td.array(normal(300, 200))
    results = []
    for _ in range(3):
        results += executor.forward(x=x)
        executor.arg_dict["w1"][...] *= 0.5
    executor.copy_params_from(w2=-WEIGHTS["w2"].astype(np.float64))
    assert_close_to_scale(executor.run()[0], -expected(x.numpy(), WEIGHTS["w1"] / 8))
    for halvings, result in enumerate(results):
        assert_close_to_scale(result, expected(x.numpy(), WEIGHTS["w1"] / 2**halvings))


def test_ndarrays_are_shared_and_numpy_arrays_copied():
    a, b = td.array([1.0]), np.array([10.0])
    executor = (Variable("a") + Variable("b")).bind([a, b])
    a += 1
    b += 10
    assert executor.arg_dict["a"] is a
    assert executor.run()[0] == 12


def test_new_shapes_compile_nothing_and_share_packed_weights():
    executor, compiled = bound(), []
    loaded = len(cache._addresses)
    with compiling(compiled.append):
        for batch in (0, 1, 5, 1000, *range(10, 80)):
            assert_close_to_scale(executor.run(x=normal(batch, 200))[0], expected(normal(batch, 200)))
    assert not compiled
    assert len(cache._addresses) == loaded
    assert len(executor._planner.routes) <= 64
    assert len(executor._planner.binding.shared.derived) == 2


def test_reshape_shares_the_parameters():
    executor = bound()
    other = executor.reshape(x=(4, 200))
    assert other.arg_dict["w1"] is executor.arg_dict["w1"]
    assert other.symbol.shape == other.run()[0].shape == (4, 70)


async def test_run_async_under_trio(engine):
    assert_close_to_scale((await bound().run_async(x=normal(3, 200)))[0], expected(normal(3, 200)))


def test_run_async_under_asyncio(engine):
    assert_close_to_scale(asyncio.run(bound().run_async(x=normal(3, 200)))[0], expected(normal(3, 200)))


def test_a_failed_run_leaves_the_executor_usable(engine):
    table = normal(10, 3000)
    executor = td.sym.exp(td.sym.take(Variable("t"), Variable("i"), 0)).bind(t=table, i=np.zeros(200, int))
    indices = np.arange(200) % 10
    with pytest.raises(IndexError, match="index 10"):
        executor.run(i=indices + 1)
    with pytest.raises(IndexError, match="index 10"):
        executor.forward(i=indices + 1)[0].numpy()
    assert_close(executor.run(i=indices)[0], np.exp(table[indices]))


def test_independent_python_ops_run_side_by_side():
    barrier = threading.Barrier(2, timeout=60)

    @td.ops.register
    def meet(x, sign=1):
        barrier.wait()
        return sign * x

    x = Variable("x")
    symbol = td.sym.tanh(meet(td.sym.exp(x))) + td.sym.meet(td.sym.sin(x), sign=-1)
    with td.engine.ThreadedEngine(workers=2):
        result = symbol.bind(x=normal(9)).run()[0]
    assert_close(result, np.tanh(np.exp(normal(9))) - np.sin(normal(9)))


def test_user_ops():
    import numba

    @td.ops.register(shape=lambda x, k: (k,), dtype="int64")
    @numba.njit
    def first_indices(x, k):
        return np.argsort(x)[:k]

    assert first_indices(Variable("x"), k=2).bind(x=[3.0, 1.0, 2.0]).run()[0].tolist() == [1, 2]
    assert td.nd.first_indices(td.array([3.0, 1.0, 2.0]), k=1).tolist() == [1]
    with pytest.raises(ValueError, match=r"first_indices returned int64\[3\], expected int64\[5\]"):
        first_indices(np.zeros(3), k=5).numpy()
    scribble = td.ops.register("scribble", lambda x: x.fill(0))
    with pytest.raises(ValueError, match="read-only") as caught:
        scribble(Variable("x"), name="culprit").simple_bind(x=(2,)).run()
    assert "culprit" in caught.value.__notes__[0]
    with pytest.raises(ValueError, match="built-in"):
        td.ops.register("add", np.add)


def test_the_monitor_sees_every_intermediate_in_order(engine):
    executor, seen = bound(), {}
    executor.set_monitor_callback(seen.__setitem__)
    (result,) = executor.run()
    assert list(seen) == [f"{node.name}_output" for node in executor._graph.nodes]
    assert_close(
        seen["hidden_output"],
        normal(300, 200) @ WEIGHTS["w1"].T,
        terms=abs(normal(300, 200)) @ abs(WEIGHTS["w1"].T),
    )
    assert_same(list(seen.values())[-1], result)
    seen.clear()
    executor.set_monitor_callback(None)
    executor.run()
    assert not seen


def test_shapes_may_come_from_other_shapes_and_from_inputs():
    x, y = Variable("x"), Variable("y")
    executor = x.reshape(td.sym.shape(y)[::-1]).bind(x=normal(6), y=normal(2, 3))
    assert executor.run()[0].shape == (3, 2)
    assert executor.run(y=normal(6, 1))[0].shape == (1, 6)
    executor = x.reshape(y).bind(x=normal(6), y=np.array([2, 3]))
    assert [executor.run(y=np.array(s))[0].shape for s in ([3, 2], [1, 6], [3, 2])] == [
        (3, 2),
        (1, 6),
        (3, 2),
    ]
    executor.arg_dict["y"][...] = [6, 1]
    assert executor.run()[0].shape == (6, 1)


def test_inputs_in_any_layout():
    x = normal(300, 200)
    packed = np.zeros(x.shape, [("pad", "u1"), ("x", "f4")])
    packed["x"] = x
    executor = bound()
    for odd in (
        np.asfortranarray(x),
        x.astype(">f4"),
        x.astype(np.float64),
        packed["x"],
        x.tolist(),
        td.asarray(packed["x"]),
    ):
        assert_close_to_scale(executor.run(x=odd)[0], expected(x))
    assert_close_to_scale(network().bind(x=td.asarray(packed["x"]), **WEIGHTS).run()[0], expected(x))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: network().bind(WEIGHTS), ValueError, "missing argument 'x'; got 'w1', 'w2'"),
        (
            lambda: network().bind(WEIGHTS, x=normal(1, 200), w3=1),
            ValueError,
            "unknown argument 'w3'.*'x', 'w1', 'w2'",
        ),
        (lambda: network().bind([normal(1)]), ValueError, "expected 3 arguments.*got 1"),
        (
            lambda: network().bind(WEIGHTS, x=normal(1, 7)),
            ValueError,
            r"linear \(node 'hidden'\).*\(256, 7\).*test_executor.py, line",
        ),
        (
            lambda: network().simple_bind(x=(1, 7)),
            ValueError,
            r"shape of argument 'w1', 'w2'.*w1: float32\[\?, 7\]",
        ),
        (
            lambda: Variable("x", (2, 3)).bind(x=normal(2, 4)),
            ValueError,
            r"'x'.*expected shape \(2, 3\), got \(2, 4\)",
        ),
        (
            lambda: Variable("x", (2, 3)).simple_bind().run(x=normal(2, 4)),
            ValueError,
            r"'x'.*\(2, 3\), got \(2, 4\)",
        ),
        (
            lambda: Variable("x").optimize_for("cpu", x=(2,)).simple_bind().run(x=normal(3)),
            ValueError,
            r"\(2,\), got \(3,\)",
        ),
        (
            lambda: Variable("x", dtype="int32").bind(x=normal(2)),
            TypeError,
            "'x'.*expected int32, got float32",
        ),
        (lambda: Variable("x", dtype="int8").bind(x=np.array([300])), TypeError, "do not fit"),
        (
            lambda: bound().run(x=normal(3, 7)),
            ValueError,
            r"'x' was bound with shape \(300, 200\), got \(3, 7\)",
        ),
        (lambda: bound().run(y=normal(3, 200)), ValueError, "unknown argument 'y'"),
        (lambda: bound().run(x=np.array([["a"]])), TypeError, "'x'.*<U1"),
        (lambda: bound().run(x=None), TypeError, "'x'.*object"),
        (lambda: bound().run(normal(3, 200)), TypeError, "mapping or a list"),
        (lambda: bound().copy_params_from(w1=normal(2)), ValueError, r"'w1'.*\(256, 200\), got \(2,\)"),
        (lambda: bound(backend="gpu"), ValueError, "'gpu'; valid values"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_replay_releases_the_gil_and_uses_the_workers():
    x = normal(1500, 1500)
    executor = (Variable("a") @ Variable("b")).bind(a=x, b=x)
    with td.engine.ThreadedEngine(workers=2), td.profile() as profile:
        for _ in range(5):
            executor.run()
    threads = {span.thread_id for span in profile._spans if span.category == "step"}
    assert min(2, CORES) <= len(threads) <= 3


@pytest.mark.parametrize("name", ["threaded", "naive"])
def test_ctrl_c_ends_a_long_run(name):
    script = """
        import os, signal, threading, numpy as np, treadle as td
        y = x = td.sym.Variable("x")
        for _ in range(3000):  # minutes of work
            y = y @ x
        executor = y.simple_bind(x=(2000, 2000))
        send = signal.raise_signal if os.name == "nt" else lambda number: os.kill(os.getpid(), number)
        threading.Timer(0.5, send, [signal.SIGINT]).start()
        try:
            executor.run()
        except KeyboardInterrupt:
            print(executor.run(x=np.eye(2))[0].sum())
    """
    assert python(script, TREADLE_ENGINE=name) == "2.0"


@pytest.mark.posix
def test_a_child_forked_during_runs_can_use_the_executor():
    script = """
        import os, time, warnings, numpy as np, treadle as td
        warnings.simplefilter("ignore")
        x = np.ones((600, 600), np.float32)
        executor = (td.sym.Variable("a") @ td.sym.Variable("b")).bind(a=x, b=x, grad_req={"a": "write"})
        for attempt in range(12):
            for _ in range(5):
                executor.forward(is_train=True)
            time.sleep(attempt / 2000)
            if not (child := os.fork()):
                values = [executor.forward(is_train=True)[0], executor.run()[0], td.asarray(x) * 600]
                os._exit(0 if all((np.asarray(value) == 600).all() for value in values) else 1)
            print(os.waitpid(child, 0)[1], end="")
    """
    assert python(script) == "0" * 12


def test_copy_params_from_can_swap_bound_arrays():
    executor = (td.sym.Variable("x") - td.sym.Variable("y")).bind(x=[1.0], y=[3.0])
    executor.copy_params_from(x=executor.arg_dict["y"], y=executor.arg_dict["x"])
    assert executor.run()[0].tolist() == [2]
