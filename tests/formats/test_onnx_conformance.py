"""ONNX's own node cases. All are translated and run in NumPy; a sample also runs compiled."""

import random

import onnx
import pytest
from onnx_cases import accepted_cases, assert_same, documented_kinds, operator_kinds, run_in_numpy

import treadle as td
from treadle import formats


def failures(cases, run):
    failed = {}
    for case, model, loaded, inputs, outputs in cases:
        try:
            assert_same(run(model, loaded, inputs), outputs, case.rtol, case.atol)
        except Exception as error:
            failed[case.name] = " ".join(repr(error).split())[:300]
    return failed


def test_each_case_is_refused_or_right():
    assert len(accepted_cases()) >= 1100
    assert failures(accepted_cases(), lambda model, loaded, inputs: run_in_numpy(loaded, inputs)) == {}


def test_a_sample_is_right_through_the_backend():
    sample = random.Random(0).sample(accepted_cases(), 60)
    assert failures(sample, lambda model, loaded, inputs: td.onnx_backend.run_model(model, inputs)) == {}


def test_empty_operands_are_right_through_the_backend():
    empty = [item for item in accepted_cases() if "empty_set" in item[0].name or "empty_feat" in item[0].name]
    assert empty
    assert failures(empty, lambda model, loaded, inputs: td.onnx_backend.run_model(model, inputs)) == {}


def test_every_operator_survives_saving(tmp_path):
    def run(model, loaded, inputs):
        formats.write(tmp_path / "model.safetensors", *loaded)
        return run_in_numpy(formats.read(tmp_path / "model.safetensors"), inputs)

    # One case for each combination of ops and kinds of attribute.
    kinds = {
        frozenset((n.op, *map(type, n.attrs.values())) for n in item[2].graph.nodes): item
        for item in accepted_cases()
    }
    assert failures(kinds.values(), run) == {}


def test_the_table_in_the_docs_is_current():
    """If not, run `python tests/onnx_cases.py`. What another release of onnx adds or lacks is left out."""
    actual, documented = operator_kinds(), documented_kinds()
    own = [
        name for name, kind in actual.items() if kind in ("Compiled", "Through NumPy") or name in documented
    ]
    assert {name: documented.get(name) for name in own} == {name: actual[name] for name in own}


@pytest.mark.parametrize(
    "name",
    [
        "bvlc_alexnet",
        "densenet121",
        "inception_v1",
        "inception_v2",
        "resnet50",
        "shufflenet",
        "squeezenet",
        "vgg19",
        "zfnet512",
    ],
)
def test_the_packaged_models_load_with_their_shapes(name):
    path = f"{onnx.__path__[0]}/backend/test/data/light/light_{name}.onnx"
    model, (output,) = td.load(path), onnx.load(path).graph.output
    assert model.output_names == [output.name]
    assert len(model.input_names) == 1
    assert model.symbol.infer_shape()[1] == [tuple(d.dim_value for d in output.type.tensor_type.shape.dim)]
