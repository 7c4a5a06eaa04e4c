"""td.load from bytes, open files and ModelProtos."""

import io
import json

import numpy as np
import pytest
from model_helpers import FIXTURES, TINY
from onnx_cases import model_of, node
from safetensors.numpy import save
from support import assert_same, normal

import treadle as td

X, W = normal(2, 3), normal(3)
PROTO = model_of([node("Add", ["x", "w"], ["y"])], {"x": X}, stored={"w": W})


@pytest.fixture(params=["onnx", "own"])
def data(request, tmp_path):
    if request.param == "onnx":
        return PROTO.SerializeToString()
    td.load(PROTO).save(tmp_path / "model.safetensors")
    return (tmp_path / "model.safetensors").read_bytes()


@pytest.mark.parametrize("kind", [bytes, bytearray, memoryview, io.BytesIO])
def test_the_contents_tell_the_format(data, kind):
    source = kind(data)
    model = td.load(source)
    if kind is bytearray:
        source[:] = bytes(len(source))
    assert_same(model.run(X)[0], X + W)
    model.params["w"][...] = 0
    assert_same(model.run(X)[0], X)


def test_a_proto_is_left_as_it_was():
    before = PROTO.SerializeToString()
    td.load(PROTO).params["w"][...] = 0
    assert PROTO.SerializeToString() == before


def test_bytes_give_every_dtype_as_the_file_does():
    path = FIXTURES / "format1" / "first_encodings.safetensors"
    from_path, from_bytes = td.load(path), td.load(path.read_bytes())
    assert str(from_bytes.symbol) == str(from_path.symbol)
    for name, array in from_path.params.items():
        assert_same(from_bytes.params[name], array.numpy())


def test_an_open_file_is_named_in_errors(data, tmp_path):
    (tmp_path / "cut").write_bytes(data[:-20])
    with (tmp_path / "cut").open("rb") as file, pytest.raises(td.ModelFileError, match=r"cut: .*damaged"):
        td.load(file)


def document(**members):
    x = {"name": "x", "shape": [None, 2]} | members.pop("x", {})
    graph = {"version": 1, "inputs": [x], "nodes": [], "outputs": [{"name": "x", "value": ["input", 0]}]}
    return save({}, {"treadle": json.dumps(graph | members)})


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"", "no bytes"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"<!DOCTYPE html><html>", "a web page"),
        (b"PK\x03\x04" + bytes(30), "a zip archive"),
        (b"\xff" * 40, "expected an ONNX model"),
        (TINY.read_bytes(), "by the path of its -symbol.json"),
        (save({"w": W}), "tensors but no graph"),
        (document(x={"names": ["n"]}), "input 'x': expected names for the axes"),
        (document(x={"labels": [1, None]}), "expected a string for a size's name"),
        (document(values={"y": ["node", 0, 0]}), "value 'y': .*out of range"),
        (document(declared={"x": {"dtype": "str"}}), "output 'x': expected a dtype"),
    ],
    ids=range(11),
)
def test_bytes_that_are_no_model(contents, message):
    with pytest.raises(td.ModelFileError, match=f"^the model's bytes: .*{message}"):
        td.load(contents)


def test_other_sources_are_refused():
    with pytest.raises(TypeError, match="mode 'rb'"):
        td.load(io.StringIO("text"))
    with pytest.raises(
        TypeError, match=r"a path, bytes, a binary file or an onnx\.ModelProto, got GraphProto"
    ):
        td.load(PROTO.graph)
    with pytest.raises(ValueError, match="only an MXNet"):
        td.load(PROTO, {"w": np.ones(3)})
