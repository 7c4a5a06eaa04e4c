"""ONNX's own node cases: exactly the pinned ones are refused, and the rest are right in NumPy and compiled.

After a change in what is supported, or for a new release of onnx, run `python tests/onnx_cases.py`.
"""

import collections

import numpy as np
import onnx
import pytest
from onnx_cases import (
    DOCS,
    accepted,
    accepted_cases,
    assert_same,
    documented_kinds,
    node_cases,
    operator_kinds,
    outcome,
    pinned_outcomes,
    run_in_numpy,
)

import treadle as td
from treadle import formats

PARTS = 12  # so that workers can share the compiling, and no test comes near its time limit


def failures(cases, run):
    failed = {}
    for case, model, loaded, inputs, outputs in cases:
        try:
            assert_same(run(model, loaded, inputs), outputs, case.rtol, case.atol)
        except Exception as error:
            failed[case.name] = " ".join(repr(error).split())[:300]
    return failed


def test_exactly_the_pinned_cases_are_refused():
    """Another release of onnx may add cases or drop a few, but a pinned case never changes its outcome."""
    release, pinned = pinned_outcomes()
    found = {name: outcome(name) for name in node_cases()}
    shared = found.keys() & pinned.keys()
    assert {name: found[name] for name in shared if found[name] != pinned[name]} == {}
    assert found.keys() == pinned.keys() if onnx.__version__ == release else len(shared) > 0.98 * len(pinned)


def test_each_accepted_case_is_right_in_numpy():
    assert failures(accepted_cases(), lambda model, loaded, inputs: run_in_numpy(loaded, inputs)) == {}


@pytest.mark.parametrize("part", range(PARTS))
def test_each_accepted_case_is_right_compiled(part):
    names = sorted(node_cases())  # neighbours share their kernels
    cases = list(
        filter(None, map(accepted, names[len(names) * part // PARTS : len(names) * (part + 1) // PARTS]))
    )
    assert cases
    assert failures(cases, lambda model, loaded, inputs: td.onnx_backend.run_model(model, inputs)) == {}


def test_each_case_with_sequences_or_optionals_is_right_through_the_backend():
    cases = [case for name, case in node_cases().items() if not accepted(name) and outcome(name) == "passes"]
    for case in cases:
        inputs, outputs = case.data_sets[0]
        np.testing.assert_equal(list(td.onnx_backend.run_model(case.model, inputs)), outputs, case.name)
    assert cases or pinned_outcomes()[0] != onnx.__version__


def test_the_counts_in_the_docs_are_the_pinned_ones():
    release, pinned = pinned_outcomes()
    counts = collections.Counter(pinned.values())
    assert (
        f"Of the {len(pinned):,} node cases in onnx {release.rpartition('.')[0]}, {counts['passes']:,} pass "
        f"and the other {counts['refused']:,} are refused"
    ) in DOCS.read_text()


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
    """If not, run `python tests/renew.py`. What another release of onnx adds or lacks is left out."""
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
