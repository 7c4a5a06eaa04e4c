"""The pages that another thread gets for packed weights: how many, and that they are used or given back."""

import threading

import numpy as np
import pytest
from support import assert_close_to_scale, normal, python

import treadle as td
from treadle.executor import shared, slab
from treadle.executor.derived import Parameter
from treadle.formats import arrays
from treadle.host import paging

TABLE, WEIGHT = normal(4096, 64), normal(64, 2048)
LAST = normal(2048, 16)


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.setattr(arrays, "LEAST_FILE", 1)
    monkeypatch.setattr(shared, "_LARGE", 1)
    monkeypatch.setattr(shared, "CORES", 2)
    monkeypatch.setattr(slab, "_PIECE", 2**14)
    monkeypatch.setenv("TREADLE_SPILL_DIR", str(tmp_path))
    ids = td.sym.Variable("ids", shape=("length",), dtype="int64")
    y = td.sym.take(td.sym.Variable("table"), ids, 0) @ td.sym.Variable("weight") @ td.sym.Variable("last")
    td.Model(y, table=TABLE, weight=WEIGHT, last=LAST).save(tmp_path / "model.safetensors")
    return td.load(tmp_path / "model.safetensors")


def prefaulters_end():
    threads = [thread for thread in threading.enumerate() if thread.name == "treadle-prefault"]
    for thread in threads:
        thread.join(60)
    return not any(thread.is_alive() for thread in threads)


def test_embeddings_resident_weights_and_the_largest_are_not_counted(model):
    parameters = {name: Parameter(array) for name, array in model.params.items()}
    expected = LAST.nbytes if parameters["weight"].spilled else 0  # which only Linux has
    assert shared.bytes_to_pack(model.symbol, parameters) == expected
    resident = {name: Parameter(array.copy()) for name, array in model.params.items()}
    assert shared.bytes_to_pack(model.symbol, resident) == 0


@pytest.mark.parametrize("estimate", [0, 1000, WEIGHT.nbytes, 2**26])
def test_any_estimate_gives_the_right_result_and_keeps_no_more_than_is_needed(model, monkeypatch, estimate):
    monkeypatch.setattr(shared, "bytes_to_pack", lambda *args: estimate)
    for ids in ([3, 1, 4], [5]):
        assert_close_to_scale(model.run(np.array(ids))[0], TABLE[ids] @ WEIGHT @ LAST)
    assert prefaulters_end()
    blocks = [each._made[1].base.nbytes for each in model._shared.derived.values()]
    assert WEIGHT.nbytes <= max(blocks) < 1.1 * (WEIGHT.nbytes + LAST.nbytes)


def test_a_failed_plan_gives_the_pages_back(model):
    with pytest.raises(ZeroDivisionError), model._shared.prefaulting(model.symbol):
        _ = 1 / 0
    assert model._shared._prefaulter.take(2**30) is None
    assert prefaulters_end()


def test_a_slab_fills_the_ready_block_first():
    prefaulter, sizes = slab.Prefaulter(1000), [600, 600, 130, 200]
    ready = prefaulter._blocks[0]
    memory = slab.Slab(sizes, prefaulter)
    pieces = [memory.array((size,), np.dtype("u1")) for size in sizes]
    assert [np.shares_memory(piece, ready) for piece in pieces] == [True, False, True, False]
    for number, piece in enumerate(pieces):
        piece[:] = number
    assert all((piece == n).all() and piece.ctypes.data % 64 == 0 for n, piece in enumerate(pieces))


@pytest.mark.parametrize(
    ("large", "small", "asked"),
    [(0.05, 0.3, []), (1.2, 0.6, [False, False, False, True, True]), (1.2, 1.5, [False, True])],
    ids=["bare metal", "the host has taken the large pages", "it has taken all"],
)
def test_small_pages_are_asked_for_only_while_they_come_quicker(monkeypatch, large, small, asked):
    calls = []
    monkeypatch.setattr(slab, "_PIECE", 2**14)
    monkeypatch.setattr(slab, "choose_pages", lambda address, length, large: calls.append(large))
    monkeypatch.setattr(slab, "_touch", lambda piece: 1e-9 * (small if calls and not calls[-1] else large))
    prefaulter = slab.Prefaulter(2**17)
    assert prefaulters_end()
    slab.Slab([2**18], prefaulter).array((2**18,), np.dtype("u1"))
    assert calls == asked


def test_advice_changes_no_contents():
    block = np.arange(2**20, dtype=np.uint32).view(np.uint8)
    for start, length in [(0, block.nbytes), (1, 100), (4097, 2**21 + 5), (7, 0)]:
        paging.choose_pages(block.ctypes.data + start, length, large=False)
        paging.populate(block.ctypes.data + start, length)
        paging.choose_pages(block.ctypes.data + start, length, large=True)
    np.testing.assert_array_equal(block.view(np.uint32), np.arange(2**20))


@pytest.mark.parametrize("is_in_time", [True, False])
def test_pages_that_loading_gets_go_to_a_prompt_run_and_else_back(model, tmp_path, monkeypatch, is_in_time):
    monkeypatch.setattr(slab, "_PATIENCE", 200 if is_in_time else 0)
    x, a, b = (td.sym.Variable(name) for name in "xab")
    td.Model(x @ a @ b, a=WEIGHT, b=WEIGHT.reshape(2048, 64).repeat(8, 1)).save(tmp_path / "wide.safetensors")
    loaded = td.load(tmp_path / "wide.safetensors")
    (early,) = loaded._shared.tentative
    if not is_in_time:
        assert prefaulters_end() and not early._blocks
    assert_close_to_scale(loaded.run(TABLE[:9])[0], TABLE[:9] @ WEIGHT @ loaded.params["b"].numpy())
    assert (loaded._shared._prefaulter is early) == is_in_time
    assert prefaulters_end() and not early._blocks


@pytest.mark.posix
def test_a_child_that_is_forked_while_pages_are_touched_runs_the_model(tmp_path):
    x, a, b = (td.sym.Variable(name) for name in "xab")
    td.Model(x @ a @ b, a=WEIGHT, b=WEIGHT.T.repeat(8, 1)).save(path := tmp_path / "wide.safetensors")
    code = f"""
        import os, threading, warnings
        import numpy as np
        import treadle as td
        from treadle.executor import shared, slab
        from treadle.formats import arrays
        warnings.simplefilter("ignore", DeprecationWarning)  # of a fork beside threads
        os.environ["TREADLE_SPILL_DIR"] = {str(tmp_path)!r}
        arrays.LEAST_FILE, shared._LARGE, shared.CORES = 1, 1, 2
        touching, forked, parent = threading.Event(), threading.Event(), os.getpid()
        def touch_until_forked(piece):
            if os.getpid() == parent:
                touching.set()
                forked.wait()
            return 0
        slab._touch = touch_until_forked
        model, x = td.load({str(path)!r}), np.ones((3, 64), np.float32)
        assert touching.wait(60)
        if os.fork():
            os.wait()
            forked.set()
        expected = x @ model.params["a"].numpy() @ model.params["b"].numpy()
        print(abs(model.run(x)[0] - expected).max() < 1e-4 * abs(expected).max(), flush=True)
        os._exit(0)
    """
    assert python(code).split() == ["True", "True"]


def test_a_tentative_block_is_touched_no_further_until_it_is_confirmed(monkeypatch):
    touched = []
    monkeypatch.setattr(slab, "_PIECE", 2**14)
    monkeypatch.setattr(slab, "_touch", lambda piece: touched.append(len(piece)) or 0)
    monkeypatch.setattr(slab, "_PATIENCE", 0)
    prefaulter = slab.Prefaulter(2**20, tentative=2**15)
    assert prefaulters_end() and sum(touched) == 2**15 and not prefaulter.confirm(2**20)
    touched.clear()
    monkeypatch.setattr(slab, "_PATIENCE", 200)
    assert slab.Prefaulter(2**20, tentative=2**15).confirm(100_000)
    assert prefaulters_end() and sum(touched) == 100_000
