"""A large model's weights leave resident memory once they are packed, and nothing else shows it."""

import gc
import os
import re
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.helper import make_node
from onnx_cases import model_of
from support import assert_close_to_scale, assert_same, normal, python

import treadle as td
from treadle.formats import arrays
from treadle.host import paging

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux spills")
WEIGHT, IDS = normal(512, 256), np.array([[3, 1, 4]])


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (folder := tmp_path / "spilled").mkdir()
    monkeypatch.setattr(arrays, "LEAST_FILE", 1)
    monkeypatch.setenv("TREADLE_SPILL_DIR", str(folder))
    return folder


def resident(folder):
    """Return the resident bytes of each mapping of a file in the folder."""
    found = re.findall(
        rf"{re.escape(str(folder))}/.*?\nRss: +(\d+)", Path("/proc/self/smaps").read_text(), re.S
    )
    return [1024 * int(size) for size in found]


def saved(folder, weight=WEIGHT, kind="own"):
    """Write a model whose table of embeddings is its output layer too, and return its path."""
    nodes = [
        make_node("Gather", ["table", "ids"], ["rows"]),
        make_node("Transpose", ["table"], ["columns"]),
        make_node("MatMul", ["rows", "columns"], ["y"]),
    ]
    proto = model_of(nodes, {"ids": IDS}, stored={"table": weight})
    proto.graph.input[0].type.tensor_type.shape.dim[1].dim_param = "length"
    if kind == "own":
        td.load(proto).save(path := folder.with_name("model.safetensors"))
    else:
        onnx.save(proto, path := folder.with_name("model.onnx"), save_as_external_data=kind == "external")
    return path


def check(model, weight, ids=IDS):
    assert_close_to_scale(model.run(ids)[0], weight[ids] @ weight.T)


@pytest.mark.parametrize("kind", ["own", "onnx", "external"])
def test_a_packed_weight_leaves_memory_and_does_not_need_its_file(folder, kind):
    model = td.load(saved(folder, weight := normal(8192, 256), kind))
    for path in filter(Path.is_file, folder.parent.iterdir()):
        path.write_bytes(b"")
    check(model, weight)
    check(model, weight, IDS[:, :1])
    (size,) = resident(folder)
    assert size < weight.nbytes / 2
    assert os.listdir(folder) == []
    assert_same(model.params["table"], weight)


def test_a_spilled_weight_can_be_written_and_saved_and_its_file_goes_with_it(folder):
    path, descriptors = saved(folder), len(os.listdir("/proc/self/fd"))
    model, changed = td.load(path), WEIGHT.copy()
    assert len(os.listdir("/proc/self/fd")) <= descriptors
    model.params["table"][:2] = changed[:2] = 3
    check(model, changed)
    model.params["table"][100:300] = changed[100:300] = 2
    check(model, changed)
    model.save(path)
    assert_same(model.params["table"], changed)
    assert len(resident(folder)) == 1
    del model
    gc.collect()
    assert resident(folder) == []
    check(td.load(path), changed)


def test_a_file_that_is_cut_short_while_it_is_read_is_refused(folder):
    (path := folder.with_name("weights")).write_bytes(WEIGHT.tobytes())
    with path.open("rb") as file, arrays.ArrayReader(file) as reader:
        os.truncate(path, WEIGHT.nbytes // 2)
        reader.read_ahead([(0, WEIGHT.shape, WEIGHT.dtype)])
        with pytest.raises(ValueError, match="became shorter"):
            reader.read(0, WEIGHT.shape, WEIGHT.dtype)


def test_the_reader_and_the_copier_share_many_weights_and_each_gets_its_own_bytes(folder):
    weights = [normal(128 + 64 * (n % 5), 130, seed=n) for n in range(40)]
    (path := folder.with_name("weights")).write_bytes(b"".join(x.tobytes() for x in weights))
    starts = np.cumsum([0, *[x.nbytes for x in weights]]).tolist()
    places = [(start, x.shape, x.dtype) for start, x in zip(starts, weights, strict=False)]
    with path.open("rb") as file, arrays.ArrayReader(file) as reader:
        reader.read_ahead(places[5:])
        found = [reader.read(*place) for place in [*places, places[-1]]]
    path.write_bytes(b"")
    assert not np.shares_memory(found[-1], found[-2])
    for array, weight in zip(found, [*weights, weights[-1]], strict=True):
        assert_same(array, weight)
    assert resident(folder)


@pytest.mark.parametrize("batch", [2**17, 2**19, 2**23])
def test_weights_that_are_copied_together_may_overlap_and_have_gaps_and_tables_between(
    folder, monkeypatch, batch
):
    monkeypatch.setattr(arrays, "_BATCH", batch)
    monkeypatch.setattr(paging, "_PIECE", 2**16)  # so that each weight is longer
    (path := folder.with_name("weights")).write_bytes((numbers := normal(2**20)).tobytes())
    shapes = {3: (201, 203), 1000: (129, 131), 50_001: (130, 130), 70_000: (2000, 9), 90_000: (131, 129)}
    shapes |= {200_000: (300, 301), 2**20 - 128 * 129: (128, 129)}
    places = [(4 * start, shape, numbers.dtype) for start, shape in shapes.items()]
    with path.open("rb") as file, arrays.ArrayReader(file) as reader:
        reader.read_ahead(places)
        found = [reader.read(*place) for place in places]
    path.write_bytes(b"")
    for array, start in zip(found, shapes, strict=True):
        assert not array.flags.owndata
        assert_same(array.ravel(), numbers[start : start + array.size])
        array[...] = 0  # which no other may see


def test_a_forked_child_writes_only_its_own_copy(folder):
    code = f"""
        import os
        from treadle.formats import arrays, read
        arrays.LEAST_FILE = 1
        x = read({str(saved(folder, np.ones_like(WEIGHT)))!r}).params["table"]
        if not os.fork():
            x[...] = 2
            os._exit(0)
        os.wait()
        print({str(folder)!r} in open("/proc/self/maps").read(), x.max())
    """
    assert python(code) == "True 1.0"


@pytest.mark.parametrize("obstacle", ["full disk", "none", "no such folder"])
def test_a_weight_that_cannot_be_spilled_stays_in_memory(folder, monkeypatch, obstacle):
    def fail(*arguments):
        raise OSError("no space left")

    if obstacle == "full disk":
        monkeypatch.setattr(os, "pwritev", fail)
    else:
        monkeypatch.setenv("TREADLE_SPILL_DIR", obstacle)
    check(model := td.load(saved(folder)), WEIGHT)
    gc.collect()
    assert resident(folder) == []
    assert_same(model.params["table"], WEIGHT)
