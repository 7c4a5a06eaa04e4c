"""Asking a model for some outputs or inner values by name, and for the types of its outputs."""

import pickle

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest
from model_helpers import TINY, tiny_expected
from support import assert_close, assert_same, normal

import treadle as td
from treadle import sym

# The arithmetic from `mean` to `normed` is read as one layer norm.
TEXT = """
    <ir_version: 8, opset_import: ["" : 17]>
    two (float[batch, 3] x, float[rows, 3] z) => (float[batch, 3] logits, float[rows, 3] other)
    <float[3] gamma = {1, 2, 3}, float[3] beta = {0, 1, 0}, float two = {2}, float eps = {0.001}> {
        mean = ReduceMean <axes = [-1]> (x)
        centred = Sub (x, mean)
        squares = Pow (centred, two)
        variance = ReduceMean <axes = [-1]> (squares)
        padded = Add (variance, eps)
        deviation = Sqrt (padded)
        unit = Div (centred, deviation)
        scaled = Mul (unit, gamma)
        normed = Add (scaled, beta)
        same = Identity (normed)
        fixed = Constant <value_ints = [1, 2]> ()
        logits = Relu (same)
        other = Neg (z)
    }
"""
INPUTS = {"x": normal(2, 3), "z": normal(4, 3)}


def proto():
    model = onnx.parser.parse_model(TEXT)
    for index, node in enumerate(model.graph.node):
        node.name = f"node{index}"
    return model


def by_onnx_runtime(names):
    model = proto()
    model.graph.output.extend(onnx.ValueInfoProto(name=n) for n in names if n not in ("logits", "other"))
    return onnxruntime.InferenceSession(model.SerializeToString()).run(names, INPUTS)


@pytest.fixture(params=["loaded", "saved", "pickled"])
def model(request, tmp_path):
    model = td.load(proto())
    if request.param == "saved":
        model.save(tmp_path / "model.safetensors")
        return td.load(tmp_path / "model.safetensors")
    return pickle.loads(pickle.dumps(model)) if request.param == "pickled" else model


def test_every_value_of_a_file_is_found_by_its_name(model):
    assert "layer_norm" in [node.op for node in model.symbol.nodes]
    names = [node.output[0] for node in proto().graph.node][::-1]
    for result, expected in zip(model.run(INPUTS, outputs=names), by_onnx_runtime(names), strict=True):
        assert_close(result, expected, terms=1)
    part = td.Model(model.symbol.get_internals()["centred"], model.params)
    assert (part.input_names, part.output_names) == (["x"], ["centred"])
    assert_close(part.run(INPUTS["x"], outputs=["mean"])[0], by_onnx_runtime(["mean"])[0], terms=1)
    with pytest.raises(ValueError, match="unknown output 'logits'"):
        part.run(INPUTS["x"], outputs=["logits"])
    with pytest.raises(KeyError):
        model.symbol["centred"]


def test_a_selection_needs_only_its_inputs_and_accepts_all():
    model, z = td.load(proto()), INPUTS["z"]
    for inputs in ({"z": z}, z, INPUTS, [INPUTS["x"], z], {"x": "never read", "z": z}):
        assert_same(model.run(inputs, outputs=["other"])[0], -z)
    assert [len(executor.arg_dict) for executor in model._executors.values()] == [1]
    assert_same(model.run(outputs="fixed")[0], np.array([1, 2]))
    with pytest.raises(ValueError, match="missing input 'x'"):
        model.run(z=z, outputs=["logits"])
    with pytest.raises(ValueError, match="unknown input 'y'"):
        model.run(y=z, z=z, outputs=["other"])
    assert len(model.run(INPUTS, outputs=None)) == len(model.run(INPUTS, outputs=model.output_names)) == 2


def test_inputs_parameters_and_repeats_come_as_new_arrays():
    model = td.load(proto())
    x, gamma, again = model.run(INPUTS, outputs=["x", "gamma", "gamma"])
    assert_same(x, INPUTS["x"])
    assert not np.shares_memory(x, INPUTS["x"]) and not np.shares_memory(gamma, again)
    model.params["gamma"][...] = 7
    assert_same(model.run(INPUTS, outputs=["x", "gamma", "gamma"])[1], np.full(3, 7, "float32"))


@pytest.mark.parametrize(
    ("outputs", "error", "message"),
    [
        (["logit"], ValueError, r"unknown output 'logit' \(did you mean 'logits'\?\)"),
        ([], ValueError, "at least one name"),
        ([0], TypeError, "a list of names"),
        ({"logits"}, TypeError, "a list of names"),
    ],
)
def test_bad_selections(outputs, error, message):
    with pytest.raises(error, match=message):
        td.load(proto()).run(INPUTS, outputs=outputs)


async def test_run_async_selects_too():
    assert_same((await td.load(proto()).run_async(z=INPUTS["z"], outputs=["other"]))[0], -INPUTS["z"])


def test_an_input_may_be_called_outputs():
    model, x = td.Model(sym.exp(sym.negative(sym.Variable("outputs"), name="minus"))), normal(3)
    assert_close(model.run(outputs=x)[0], np.exp(-x))
    assert_close(model.run(outputs=x.tolist())[0], np.exp(-x))
    assert_same(model.run({"outputs": x}, outputs=["minus"])[0], -x)


def test_an_input_keeps_the_dtype_that_the_whole_model_gives_it():
    ids = sym.Variable("ids")
    model = td.Model(sym.Group([sym.take(np.ones(4), ids, 0), sym.negative(ids, name="minus")]))
    assert_same(model.run(ids=[1, 2], outputs=["minus_output"])[0], np.array([-1, -2]))


def test_names_are_found_under_a_new_head():
    loaded = td.load(proto())
    model = td.Model(loaded.symbol["other"] * 2, loaded.params)
    assert_same(model.run(INPUTS["z"], outputs=["other"])[0], -INPUTS["z"])


def test_mxnets_names(tmp_path):
    model, (data, _) = td.load(TINY), tiny_expected()
    model.save(tmp_path / "tiny.safetensors")
    name = next(node.name for node in model.symbol.nodes if node.op == "conv2d")
    (expected,) = td.Model(model.symbol.get_internals()[name], model.params).run(data)
    for result in td.load(tmp_path / "tiny.safetensors").run(data, outputs=[name, f"{name}_output"]):
        assert_close(result, expected, terms=1)


def test_the_executors_of_selections_are_bounded():
    x = sym.Variable("x")
    model = td.Model(sym.Group([sym.add(x, step, name=f"plus{step}") for step in range(12)]))
    model.run(x=np.zeros(1))
    for step in [*range(12), 0]:
        assert model.run(x=np.zeros(1), outputs=[f"plus{step}"])[0] == step
    assert len(model._executors) == 9 and None in model._executors


def test_output_types(model):
    assert model.output_types == {"logits": (np.float32, ("batch", 3)), "other": (np.float32, ("rows", 3))}
    assert td.Model(sym.Variable("x", (None, 3)).argmax(1, name="best")).output_types == {
        "best_output": (np.int64, (None,))
    }


def test_a_wrong_declaration_of_an_output_gives_way():
    model = proto()
    model.graph.output[0].type.tensor_type.shape.dim[1].dim_value = 5
    model.graph.output[1].type.tensor_type.elem_type = onnx.TensorProto.STRING
    assert list(td.load(model).output_types.values()) == [(np.float32, (None, 3))] * 2
