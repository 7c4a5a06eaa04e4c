"""PReLU: its values, its fusion, its gradient and both readers."""

import json

import numpy as np
import onnx.parser
import onnxruntime
import pytest
from model_helpers import operator_cases
from support import assert_close, assert_same, normal, run

import treadle as td
from treadle import sym


def expected(x, slope):
    return np.maximum(x, 0) + np.minimum(x, 0) * slope


def stored_sample_prelu():
    x, slope = sym.Variable("x"), sym.Variable("slope")
    cases = [sym.prelu(x, slope), sym.prelu(x, slope, axis=-1), sym.prelu(x, 0.25)]
    return sym.Group(cases), {"x": normal(2, 3, 3), "slope": normal(3)}


@pytest.mark.parametrize(
    ("shape", "slopes", "axis", "lined_up", "dtype"),
    [
        ((2, 3, 5, 7), (3,), 1, (3, 1, 1), "float32"),
        ((2, 3, 5, 7), (1,), 1, (), "float32"),
        ((2, 3, 5, 7), (3, 5), -2, (3, 5, 1), "float64"),
        ((2, 3, 5), (2, 1, 5), 1, (2, 1, 5), "float16"),
        ((4, 37), (37,), -1, (37,), "int64"),
        ((37,), (37,), 1, (37,), "float32"),
        ((0, 3, 2), (3,), 1, (3, 1), "float32"),
        ((), (), 1, (), "float32"),
    ],
)
def test_values(shape, slopes, axis, lined_up, dtype):
    x, slope = (np.asarray(9 * normal(*sizes), dtype) for sizes in (shape, slopes))
    wanted = expected(x, slope.reshape(lined_up))
    assert_same(run(lambda x, slope: sym.prelu(x, slope, axis), x, slope), wanted)
    assert_same(td.nd.prelu(x, slope, axis), wanted)
    assert_same(run(lambda: sym.prelu(sym.constant(x), slope, axis)), wanted)  # folded by the reference


@pytest.mark.parametrize(
    ("slopes", "axis", "message"),
    [((4,), 1, "broadcast"), ((3,), 3, "out of bounds"), ((2, 3), 0, "no more axes"), ((), "1", "integer")],
)
def test_slopes_that_do_not_fit_are_refused(slopes, axis, message):
    with pytest.raises((ValueError, TypeError), match=message):
        td.nd.prelu(normal(2, 3, 4), normal(*slopes), axis)


def test_slopes_add_no_channels_and_a_bad_axis_is_always_refused():
    with pytest.raises(ValueError, match=r"shape \(2, 1, 4\)"):
        td.nd.prelu(normal(2, 1, 4), normal(3))
    with pytest.raises(ValueError, match="out of bounds"):
        td.nd.prelu(normal(3), normal(3), axis=7)
    with pytest.raises(ValueError, match="out of bounds"):
        sym.prelu(sym.Variable("x"), sym.Variable("slope"), axis=-5).infer_shape(x=(2, 3))


def test_the_shape_of_the_slopes_is_inferred():
    assert sym.prelu(sym.Variable("x"), sym.Variable("slope")).infer_shape(x=(2, 3, 4))[0][1] == (3,)


def test_it_joins_its_neighbours_in_one_loop():
    x, slope = normal(2, 3, 5, 7), normal(3)
    executor = (sym.prelu(sym.Variable("x") + 1, sym.Variable("slope")) * 2).bind(x=x, slope=slope)
    assert len(executor._planner.bound.program.steps) == 1
    assert_same(executor.run()[0], expected(x + 1, slope[:, None, None]) * 2)


@pytest.mark.parametrize("slopes", [(3,), (1,)])
def test_gradients(slopes):
    x, slope, g = normal(2, 3, 5), normal(*slopes), normal(2, 3, 5, seed=1)
    executor = sym.prelu(sym.Variable("x"), sym.Variable("slope")).bind(x=x, slope=slope, grad_req="write")
    executor.forward(is_train=True)
    executor.backward([g])
    assert_close(executor.grad_dict["x"], g * np.where(x > 0, 1, slope[:, None]))
    terms = (g * np.minimum(x, 0)).swapaxes(0, 1).reshape(*slopes, -1)
    assert_close(executor.grad_dict["slope"], terms.sum(1), terms=abs(terms).sum(1))


def test_onnx_reads_it(tmp_path):
    text = """<ir_version: 9, opset_import: ["": 16]>
        g (float[2, 3, 4] x, float[3, 1] slope) => (float[2, 3, 4] y) { y = PRelu(x, slope) }"""
    onnx.save(onnx.parser.parse_model(text), path := tmp_path / "prelu.onnx")
    model, inputs = td.load(path), {"x": normal(2, 3, 4), "slope": normal(3, 1)}
    assert "prelu" in [node.op for node in model.symbol.nodes]
    assert_same(model.run(inputs)[0], onnxruntime.InferenceSession(path).run(None, inputs)[0])


def test_mxnet_reads_it(tmp_path):
    cases = [case for case in operator_cases() if "prelu" in case.line]
    assert cases
    for case in cases:
        (path := tmp_path / "prelu-symbol.json").write_text(json.dumps(case.graph))
        model = td.load(path, case.params)
        assert "prelu" in [node.op for node in model.symbol.nodes]
        assert_close(model.run(case.inputs)[0], case.results[0])
