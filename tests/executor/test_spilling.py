"""A large model's weights leave resident memory once they are packed, and nothing else shows it."""

import gc
import os
import re
import sys
from pathlib import Path

import numpy as np
import pytest
from support import assert_close_to_scale, assert_same, normal, python

import treadle as td
from treadle.executor import spilling

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux spills")
WEIGHT, IDS = normal(512, 256), np.array([[3, 1, 4]])


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(spilling, "LEAST_TOTAL", 1)
    monkeypatch.setenv("TREADLE_SPILL_DIR", str(tmp_path))
    return tmp_path


def resident(folder):
    """Return the resident bytes of each mapping of a file in the folder."""
    found = re.findall(
        rf"{re.escape(str(folder))}/.*?\nRss: +(\d+)", Path("/proc/self/smaps").read_text(), re.S
    )
    return [1024 * int(size) for size in found]


def tied(weight=WEIGHT):
    table = td.sym.Variable("table")
    return td.Model(td.sym.linear(td.sym.take(table, td.sym.Variable("ids"), 0), table), table=weight)


def check(model, weight, ids=IDS):
    assert_close_to_scale(model.run(ids)[0], weight[ids] @ weight.T)


@pytest.mark.parametrize("is_loaded", [False, True])
def test_neither_a_prompt_nor_a_token_brings_a_packed_weight_back(folder, is_loaded):
    weight, path = normal(8192, 256), folder / "model.safetensors"
    model = tied(weight)
    if is_loaded:
        model.save(path)
        model = td.load(path)
        path.write_bytes(b"")
    check(model, weight)
    check(model, weight, IDS[:, :1])
    (size,) = resident(folder)
    assert size < weight.nbytes / 2
    assert os.listdir(folder) == [path.name] * is_loaded
    assert_same(model.params["table"], weight)


def test_a_spilled_weight_can_be_written_and_its_file_goes_with_it(folder):
    model, changed = tied(), WEIGHT.copy()
    check(model, WEIGHT)
    model.params["table"][100:300] = changed[100:300] = 2
    check(model, changed)
    assert len(resident(folder)) == 1
    del model
    gc.collect()
    assert resident(folder) == []


def test_a_forked_child_writes_only_its_own_copy(folder):
    code = f"""
        import os, numpy as np
        from treadle.executor.spilling import spill
        x = np.ones(2**18)
        spill(x)
        if not os.fork():
            x[...] = 2
            os._exit(0)
        os.wait()
        print({str(folder)!r} in open("/proc/self/maps").read(), x.max())
    """
    assert python(code) == "True 1.0"


@pytest.mark.parametrize("obstacle", ["shared with NumPy", "none", "no such folder"])
def test_a_weight_that_cannot_be_spilled_stays_in_memory(folder, monkeypatch, obstacle):
    if obstacle != "shared with NumPy":
        monkeypatch.setenv("TREADLE_SPILL_DIR", obstacle)
    check(model := tied(td.asarray(WEIGHT.copy()) if obstacle == "shared with NumPy" else WEIGHT), WEIGHT)
    assert resident(folder) == []
    assert_same(model.params["table"], WEIGHT)
