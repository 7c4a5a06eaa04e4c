"""Treadle's own file: exact round trips, atomic writes, and files that cannot be trusted."""

import json
import math
import os
import random

import numpy as np
import pytest
from model_helpers import FIXTURES, TINY, in_numpy, mutated, operator_cases, tiny_expected
from safetensors import safe_open
from safetensors.numpy import load_file, save_file
from support import assert_close, assert_same, normal, python

import treadle as td
from treadle.formats.native import file as _own
from treadle.formats.native.graph_json import encode
from treadle.sym import Group, Variable


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def again(model, path):
    model.save(path)
    return td.load(path)


def document_of(path):
    with safe_open(path, "np") as file:
        return json.loads(file.metadata()["treadle"])


def test_the_version_1_file_still_loads():
    """It is the tiny checkpoint, converted by the first release. Never write it again."""
    model, (data, expected) = td.load(FIXTURES / "version1.safetensors"), tiny_expected()
    assert document_of(FIXTURES / "version1.safetensors")["version"] == 1
    assert_close(model.run(data=data)[0], expected)


def test_a_round_trip_is_exact(path):
    model, (data, _) = td.load(TINY), tiny_expected()
    loaded = again(model, path)
    first = path.read_bytes()
    loaded.save(path)
    assert path.read_bytes() == first
    assert str(loaded.symbol) == str(model.symbol)
    for listed in ("list_arguments", "list_auxiliary_states", "list_outputs"):
        assert getattr(loaded.symbol, listed)() == getattr(model.symbol, listed)()
    assert_same(loaded.run(data=data)[0], model.run(data=data)[0])
    assert load_file(path).keys() >= model.params.keys()


def test_parameters_of_any_dtype_layout_and_name_come_back_bit_for_bit(path):
    arrays = {code: np.arange(6).reshape(2, 3).astype(code).T for code in "?bhiqBHIQefd"}
    arrays |= {
        "scalar": np.array(-0.0),
        "empty": np.zeros((0, 2)),
        'é\n"': np.uint32([0x7FC00123]).view("f4"),
    }
    arrays["constant:0"] = np.ones(2)
    symbol = Group([*map(Variable, arrays), td.sym.constant([5.0])])
    loaded = again(td.Model(symbol, {name: td.asarray(array) for name, array in arrays.items()}), path)
    for name, array in arrays.items():
        assert_same(loaded.params[name], array)
        assert loaded.params[name].numpy().tobytes() == array.tobytes()
    assert loaded.symbol.outputs[-1].data == 5


def test_attributes_and_numbers_keep_their_kinds(path):
    x, to = Variable("x"), Variable("to", (2,), "int64")
    halves = td.sym.split(x, 2)
    padded = [td.sym.pad(x, 1, constant_values=value) for value in (math.nan, -math.inf, -0.0)]
    model = td.Model(
        Group([x + 1, x + 1.0, x * math.inf, x[::-1, None, ...], x.reshape(to), halves[1], x, *padded])
    )
    loaded = again(model, path)
    assert [repr(node.attrs) for node in loaded.symbol.nodes] == [
        repr(node.attrs) for node in model.symbol.nodes
    ]
    for dtype in ("int8", "float32"):  # a Python number still adapts to its operand
        inputs = {"x": np.arange(1, 5).astype(dtype), "to": np.array([2, 2])}
        firsts = [in_numpy(td.Model(each.symbol[:7]), inputs) for each in (loaded, model)]
        for result, expected in zip(*firsts, strict=True):
            assert_same(result, expected)


def test_a_partitioned_symbol_is_saved_as_its_inner_nodes(path):
    model, (data, expected) = td.load(TINY), tiny_expected()
    partitioned = model.symbol.optimize_for("cpu", data=data.shape)
    assert any(node.subgraph is not None for node in partitioned.nodes)
    loaded = again(td.Model(partitioned, model.params), path)
    assert [node.op for node in loaded.symbol.nodes][:3] == ["conv2d", "batch_norm", "relu"]
    assert_close(loaded.run(data=data)[0], expected)
    with pytest.raises(ValueError, match="expected shape"):  # it was specialised for one shape
        loaded.run(data=data[:1])


def test_a_users_op_loads_where_it_is_registered_and_is_named_elsewhere(path):
    triple = td.ops.register("saved_triple", lambda x: 3 * x)
    assert_same(again(td.Model(triple(Variable("x"), name="t")), path).run(x=normal(2))[0], 3 * normal(2))
    code = f"""
        import treadle as td
        try:
            td.load({str(path)!r})
        except td.ModelFileError as error:
            print(error)
    """
    assert "'saved_triple' at 't'. Register your own with td.ops.register" in python(code)


def test_an_attribute_that_json_cannot_hold_is_refused(path):
    op = td.ops.register("saved_callback", lambda x, f: f(x), shape=lambda x, f: x, dtype=lambda x, f: x)
    with pytest.raises(TypeError, match=r"saved_callback.*cannot be saved"):
        td.Model(op(Variable("x"), f=abs)).save(path)


def test_a_failed_write_leaves_the_old_file_and_nothing_else(path, monkeypatch):
    def fail(tensors, draft, metadata):
        draft.write_bytes(b"half")
        raise OSError("no space left")

    path.write_bytes(b"old")
    monkeypatch.setattr(_own, "save_file", fail)
    with pytest.raises(OSError, match="no space"):
        td.load(TINY).save(path)
    assert (os.listdir(path.parent), path.read_bytes()) == ([path.name], b"old")


def test_the_file_is_as_readable_as_any_other_new_one(path, tmp_path):
    td.load(TINY).save(path)
    (tmp_path / "other").touch()
    assert path.stat().st_mode == (tmp_path / "other").stat().st_mode


def test_a_target_that_cannot_work_is_refused(tmp_path):
    with pytest.raises(ValueError, match="only its own format"):
        td.load(TINY).save(tmp_path / "model.onnx")
    with pytest.raises(FileNotFoundError, match="no folder"):
        td.load(TINY).save(tmp_path / "absent" / "model.safetensors")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda d, t: d.update(version=3), "upgrade Treadle"),
        (lambda d, t: t.pop("conv_bias"), "missing parameters: 'conv_bias'"),
        (lambda d, t: t.update(conv_bias=normal(9)), "'conv_bias': expected shape"),
        (lambda d, t: t.update(conv_bias=np.zeros(4)), "expected float32, got float64"),
        (lambda d, t: d["nodes"][0].update(op="os.system"), "unknown ops: 'os.system'"),
        (lambda d, t: d["nodes"][0]["attrs"].pop("groups"), "groups"),
        (lambda d, t: d["nodes"][1]["attrs"].update(novel=1), "novel"),
        (lambda d, t: d["nodes"][2]["attrs"].update(subgraph=1), "subgraph"),
        (lambda d, t: d["nodes"][2]["attrs"].update(x={"input": 5}), "come last"),
        (lambda d, t: d["nodes"][2].update(inputs=[["node", 2, 0]]), "earlier nodes"),
        (lambda d, t: d["nodes"][2].update(inputs=[["input", -1]]), "out of range"),
        (lambda d, t: d["nodes"][2].update(op="add", inputs=[["input", 0]] * 3), "expected 2 operands"),
        (lambda d, t: d["inputs"][0].update(dtype="O"), "expected a dtype"),
        (lambda d, t: d["inputs"][0].update(shape=[2**40, 2**40]), "at most 2"),
    ],
)
def test_a_tampered_file_is_refused(change, cause, path):
    td.load(TINY).save(path)
    document, tensors = document_of(path), load_file(path)
    change(document, tensors)
    save_file(tensors, path, {"treadle": json.dumps(document)})
    with pytest.raises(td.ModelFileError, match=rf"model\.safetensors: .*{cause}"):
        td.load(path)


def test_a_file_that_is_cut_short_or_holds_only_weights_is_refused(path):
    whole = (FIXTURES / "version1.safetensors").read_bytes()
    for contents in [*(whole[:size] for size in range(1, len(whole), 97)), b"\xff" * 8 + whole[8:]]:
        path.write_bytes(contents)
        with pytest.raises(td.ModelFileError, match="cut short"):
            td.load(path)
    save_file({"w": normal(2)}, path)
    with pytest.raises(td.ModelFileError, match="no graph"):
        td.load(path)


def test_fuzzed_graphs_load_or_are_refused(path, tmp_path):
    draw, refused = random.Random(0), 0
    for case in draw.sample(operator_cases(), 100):
        (tmp_path / "net.json").write_text(json.dumps(case.graph))
        document, constants = encode(td.load(tmp_path / "net.json", case.params).symbol, case.params)
        for _ in range(10):
            save_file({**case.params, **constants}, path, {"treadle": json.dumps(mutated(document, draw))})
            try:
                td.load(path)
            except td.ModelFileError:
                refused += 1
    assert 0 < refused < 1000
