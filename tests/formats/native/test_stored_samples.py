"""What an earlier version saved still opens, and means the same. `python tests/renew.py` adds samples."""

import collections
import contextlib
import inspect
import json

import numpy as np
import pytest
from model_helpers import FIXTURES, in_numpy, typed_by
from safetensors import safe_open
from safetensors.numpy import load_file

import treadle as td
from treadle.formats.native.graph_json import _check_call, _rules
from treadle.graph import stored_name
from treadle.graph.registry import registry

FOLDER = FIXTURES / "format1"
NAMES = sorted(path.name.removesuffix("-arrays.safetensors") for path in FOLDER.glob("*-arrays.safetensors"))
FIRST = ["first_encodings", "first_ops", "first_regions"]


def stored(name):
    model, arrays = td.load(FOLDER / f"{name}.safetensors"), load_file(FOLDER / f"{name}-arrays.safetensors")
    expected = [arrays.pop(f"output {index}") for index in range(len(model.output_names))]
    return model, arrays, expected


def document_of(name):
    with safe_open(FOLDER / f"{name}.safetensors", "np") as file:
        return json.loads(file.metadata()["treadle"])


def nodes_in(graph):
    for node in graph["nodes"]:
        yield node
        for attr in node["attrs"].values():
            yield from nodes_in(attr["graph"]) if isinstance(attr, dict) and "graph" in attr else ()


def sampled(names):
    """Return, by op, the attributes that the files name, and the most operands that they give it."""
    attributes, operands = collections.defaultdict(set), collections.Counter()
    for node in (node for name in names for node in nodes_in(document_of(name))):
        linked = sum(isinstance(attr, dict) and "input" in attr for attr in node["attrs"].values())
        attributes[node["op"]].update(node["attrs"])
        operands[node["op"]] = max(operands[node["op"]], len(node["inputs"]) - linked)
    return attributes, operands


def assert_as_stored(result, expected, note):
    if expected.dtype.kind == "f":
        np.testing.assert_allclose(result, expected, rtol=2e-5, atol=1e-6, strict=True, err_msg=note)
    else:
        np.testing.assert_array_equal(result, expected, strict=True, err_msg=note)


@pytest.mark.parametrize("name", NAMES)
def test_each_case_gives_what_it_gave(name):
    """Compiling hundreds of kernels takes minutes, so a case runs in NumPy wherever its ops can."""
    model, arrays, expected = stored(name)
    for symbol, wanted in zip(model.symbol, expected, strict=True):
        case = td.Model(symbol, model.params)
        inputs = {key: arrays[key].copy() for key in case.input_names}
        ops = [node._definition for node in typed_by(symbol, arrays | model.params).nodes]
        (result,) = in_numpy(case, inputs) if all(op.reference for op in ops) else case.run(inputs)
        if all(op.pure for op in ops):
            assert_as_stored(result, wanted, str(symbol))
        else:  # random draws
            assert (result.dtype, result.shape) == (wanted.dtype, wanted.shape)


@pytest.mark.parametrize("name", ["first_encodings", "first_regions"])
def test_whole_models_run_compiled(name):
    model, arrays, expected = stored(name)
    for output, result, wanted in zip(model.output_names, model.run(arrays), expected, strict=True):
        assert_as_stored(result, wanted, output)


def test_the_marks_on_inputs_keep_their_meaning():
    model, arrays, _ = stored("first_regions")
    assert model.symbol.list_auxiliary_states() == ["mean", "var"]
    assert sorted(model.params) == ["beta", "gamma", "mean", "var", "weight"]
    with pytest.raises(ValueError, match="expected shape"):
        model.run({name: np.concatenate([x, x]) for name, x in arrays.items()})
    assert stored("first_encodings")[0].input_types["declared"] == (np.float64, (None, 2))


def test_the_first_samples_cover_the_ops_and_attributes_of_the_first_release():
    lines = map(str.split, (FOLDER / "first_ops.txt").read_text().splitlines())
    assert sampled(FIRST)[0] == {op: set(attributes) for op, *attributes in lines}


def test_every_op_and_attribute_that_a_file_can_name_has_a_sample():
    attributes, operands = sampled(NAMES)
    lacking = {}
    for op in registry.values():
        name, named = stored_name(op), set()
        composite = [(op.function, 0)] if op.expand and op.function and not hasattr(td.sym, op.name) else []
        for rule, leading in [*_rules(op), *composite]:
            parameters = inspect.signature(rule).parameters.values() if inspect.isfunction(rule) else []
            positional = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
            named.update(positional[leading + operands[name] :])
            named.update(p.name for p in parameters if p.kind is p.KEYWORD_ONLY)
        if name not in attributes:
            lacking[name] = "no sample"
        for key in named - attributes[name]:
            with contextlib.suppress(TypeError):  # a rule that several ops share may take more than this one
                _check_call(op, operands[name], (*attributes[name], key))
                lacking.setdefault(name, f"no sample of {key}")
    assert not lacking, "define stored_sample_NAME() in a file of tests/ops, and run `python tests/renew.py`"
