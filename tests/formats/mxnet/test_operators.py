"""Every operator against what MXNet 1.9.1 computed: see fixtures/operator_cases.txt."""

import json

import numpy as np
import pytest
from model_helpers import FIXTURES, in_numpy, operator_cases
from support import assert_close_to_scale

import treadle as td
from treadle.formats.mxnet.table import OPERATORS

CASES = operator_cases()

# Compiling every case would take minutes, and each op's kernels have their own tests.
COMPILED = (
    "target_shape=(5,6)",
    "multi_input_mode",
    "ROIPooling",
    "MultiBoxDetection",
    "center_crop",
    "gluon_rnn",
)


def load(case, folder):
    path = folder / "case-symbol.json"
    path.write_text(json.dumps(case.graph))
    return td.load(path, case.params)


def check(results, case):
    assert [result.dtype for result in results] == [result.dtype for result in case.results]
    for result, expected in zip(results, case.results, strict=True):
        assert_close_to_scale(
            result.astype(float), expected.astype(float), 2e-3 if expected.dtype == "f2" else 1e-5
        )


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.line[:70])
def test_an_operator_matches_mxnet_before_and_after_saving(case, tmp_path):
    model = load(case, tmp_path)
    model.save(tmp_path / "own.safetensors")
    for each in (model, td.load(tmp_path / "own.safetensors")):
        assert sorted(each.input_names) == sorted(case.inputs)
        assert each.output_names == case.outputs
        check(in_numpy(each, case.inputs), case)


@pytest.mark.parametrize(
    "case", [case for case in CASES if any(word in case.line for word in COMPILED)], ids=lambda c: c.line[:70]
)
def test_an_operator_matches_mxnet_when_bound(case, tmp_path):
    check(load(case, tmp_path).run(case.inputs), case)


def test_the_fixture_is_up_to_date():
    lines = (FIXTURES / "operator_cases.txt").read_text().splitlines()
    assert [case.line for case in CASES] == [line for line in lines if not line.startswith("#")]


def test_every_translation_has_a_case(tmp_path):
    load(CASES[0], tmp_path)
    used = {
        OPERATORS[node["op"]].function for c in CASES for node in c.graph["nodes"] if node["op"] != "null"
    }
    assert [name for name, operator in OPERATORS.items() if operator.function not in used] == []


@pytest.mark.parametrize("op", ["Convolution", "Deconvolution"])
def test_channels_last_equals_the_transposed_channels_first_case(op, tmp_path):
    """MXNet runs this layout only on a GPU."""
    case = next(case for case in CASES if f"| {op}(a, kernel=(3,2)" in case.line)
    graph = json.loads(json.dumps(case.graph))
    graph["nodes"][-1]["attrs"]["layout"] = "NHWC"
    params = {name: np.moveaxis(a, 1, -1) if a.ndim == 4 else a for name, a in case.params.items()}
    model = load(case._replace(graph=graph, params=params), tmp_path)
    (result,) = in_numpy(model, {"a": np.moveaxis(case.inputs["a"], 1, -1)})
    assert_close_to_scale(np.moveaxis(result, -1, 1), case.results[0])
