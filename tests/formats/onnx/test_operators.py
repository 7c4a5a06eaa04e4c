"""What ONNX's node cases leave out: old opsets, symbolic shapes and unusual attributes."""

import itertools
import unittest

import numpy as np
import pytest
from onnx import TensorProto, helper
from onnx.backend.test import BackendTest
from onnx.parser import parse_model
from onnx.reference import ReferenceEvaluator
from onnx_cases import assert_same, info, model_of, node, node_cases, run_in_numpy, typed_for

import treadle as td
from treadle.formats import ModelFileError
from treadle.formats.onnx.reader import translate

rng = np.random.default_rng(0)


def floats(*shape):
    return rng.standard_normal(shape).astype(np.float32)


def ints(*values):
    return np.array(values, np.int64)


def single(op, x, *stored, opset=21, outputs=1, **attrs):
    """A model of one node, on symbolic sizes. Its other inputs are stored, or left out if None."""
    names = ["" if array is None else f"s{i}" for i, array in enumerate(stored)]
    results = [f"y{i}" for i in range(outputs)]
    arrays = {name: array for name, array in zip(names, stored, strict=True) if name}
    nodes = [node(op, ["x", *names], results, **attrs)]
    return model_of(nodes, {"x": x}, results, arrays, symbolic=True, opset=opset)


def run(model, **inputs):
    return run_in_numpy(translate(model), inputs)


def check(op, x, *stored, **options):
    model = single(op, x, *stored, **options)
    assert_same(run(model, x=x), ReferenceEvaluator(model).run(None, {"x": x}))


def ops_of(model, **inputs):
    return [step.op for step in typed_for(translate(model), inputs)[0].nodes]


# Old opsets


def test_attributes_that_later_became_inputs():
    x = floats(4, 1, 6)
    for op, attrs, expected in [
        ("Slice", {"starts": [1, -4], "ends": [3, 99], "axes": [0, 2]}, [x[1:3, :, -4:]]),
        ("Squeeze", {"axes": [1]}, [x[:, 0]]),
        ("Unsqueeze", {"axes": [0, 4]}, [x[None, ..., None]]),
        ("Clip", {"min": -0.5}, [np.maximum(x, -0.5)]),
        (
            "Pad",
            {"pads": [0, 0, 1, 0, 0, 2], "value": 7.0},
            [np.pad(x, [(0, 0), (0, 0), (1, 2)], constant_values=7)],
        ),
        ("Split", {"axis": 2, "split": [2, 4]}, [x[..., :2], x[..., 2:]]),
        ("ReduceSum", {"axes": [0, 2], "keepdims": 0}, [x.sum((0, 2))]),
        ("ReduceMax", {}, [x.max(keepdims=True)]),
        ("TopK", {"k": 2}, [np.sort(x)[..., :-3:-1], np.argsort(x)[..., :-3:-1]]),
        ("Upsample", {"scales": [1.0, 2.0, 3.0]}, [x.repeat(2, 1).repeat(3, 2)]),
        ("Dropout", {"ratio": 0.9}, [x]),
    ]:
        assert_same(run(single(op, x, opset=7, outputs=len(expected), **attrs), x=x), expected)


@pytest.mark.parametrize("axis", [0, 1, 2, -1, -2])
def test_old_softmax_joins_the_trailing_axes(axis):
    x = floats(2, 3, 4)
    axes = tuple(range(axis % 3, 3))
    shares = np.exp(x) / np.exp(x).sum(axes, keepdims=True)
    hot = (x == x.max(axes, keepdims=True)).astype(np.float32)
    for op, expected in [("Softmax", shares), ("LogSoftmax", np.log(shares)), ("Hardmax", hot)]:
        assert_same(run(single(op, x, opset=11, axis=axis), x=x), [expected])


def test_an_operator_that_changed_by_opset_7_is_refused_before_it():
    x = floats(2)
    assert_same(run(single("Relu", x, opset=6), x=x), [np.maximum(x, 0)])
    with pytest.raises(ModelFileError, match="Add of opset 6, which changed by opset 7"):
        translate(single("Add", x, x, opset=6))


# Unusual attributes


@pytest.mark.parametrize("auto_pad", ["SAME_UPPER", "SAME_LOWER", "VALID"])
@pytest.mark.parametrize("sizes", [(8,), (7, 6), (5, 4, 6)])
def test_automatic_padding(auto_pad, sizes):
    x, rank = floats(2, 4, *sizes), len(sizes)
    attrs = {"auto_pad": auto_pad, "strides": [2] * rank}
    check("Conv", x, floats(6, 2, *[3] * rank), floats(6), group=2, **attrs)
    check("ConvTranspose", x, floats(4, 3, *[3] * rank), floats(3), **attrs)
    check("AveragePool", x, kernel_shape=[3] * rank, **attrs)
    check("LpPool", x, kernel_shape=[3] * rank, p=3, auto_pad="VALID")


def test_what_ceil_mode_overhangs_is_not_counted():
    x, attrs = np.ones((1, 1, 5), np.float32), {"kernel_shape": [2], "strides": [2], "ceil_mode": 1}
    assert_same(run(single("AveragePool", x, count_include_pad=1, **attrs), x=x), [x[..., :3]])
    assert_same(run(single("LpPool", x, p=1, **attrs), x=x), [np.float32([[[2, 2, 1]]])])


MAPPINGS = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]


@pytest.mark.parametrize(
    ("mode", "mapping"), list(itertools.product(["nearest", "linear", "cubic"], MAPPINGS))
)
def test_resize(mode, mapping):
    x, attrs = floats(2, 3, 7, 10), {"mode": mode, "coordinate_transformation_mode": mapping}
    check("Resize", x, None, np.float32([1, 1, 2.5, 0.75]), **attrs)
    check("Resize", x, None, None, ints(2, 3, 3, 23), nearest_mode="floor", **attrs)
    if mode != "nearest":
        check("Resize", x, None, None, ints(2, 4), axes=[2, 3], antialias=1, **attrs)
        check("Resize", x, None, None, ints(9, 4), axes=[3, 2], exclude_outside=1, **attrs)


def test_an_inexact_scale_keeps_sizes_and_ties():
    x, attrs = floats(10), {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    for tenths in (6, 7):
        model = single("Resize", x, None, np.float32([tenths / 10]), **attrs)
        assert_same(run(model, x=x), [x[np.arange(tenths) * 10 // tenths]])


def test_resizing_spreads_no_nan_through_taps_of_no_weight():
    x = np.float32([1, 2, np.nan])
    model = single(
        "Resize", x, None, None, ints(5), mode="linear", coordinate_transformation_mode="align_corners"
    )
    assert_same(run(model, x=x), [np.float32([1, 1.5, 2, np.nan, np.nan])])


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("align", [0, 1])
def test_grid_sample(mode, padding, align):
    grid = floats(2, 3, 6, 2)
    if (mode, padding) == ("cubic", "border"):
        grid = grid.clip(-1, 1)  # beyond that, ONNX's reference differs from ONNX Runtime, which we follow
    check(
        "GridSample",
        floats(2, 2, 4, 5),
        grid,
        mode=mode,
        padding_mode=padding,
        align_corners=align,
    )


def test_slices_beyond_the_ends():
    x, far = floats(5), 2**63 - 1
    for start, end, step, expected in [
        (far, -far, -1, x[::-1]),
        (-far, far, far, x[:1]),
        (-9, -far, -2, x[:1]),
        (3, 1, 1, x[:0]),
        (-2, 0, -2, x[3:0:-2]),
    ]:
        assert_same(run(single("Slice", x, ints(start), ints(end), None, ints(step)), x=x), [expected])


def test_negative_padding_crops():
    x = floats(5)
    assert_same(run(single("Pad", x, ints(-2, 2), mode="edge"), x=x), [x[[2, 3, 4, 4, 4]]])


def test_integer_division_rounds_towards_zero():
    x = ints(7, -7, 7, -7, 2**62 + 1)
    assert_same(run(single("Div", x, ints(2, 2, -2, -2, 1)), x=x), [ints(3, -3, -3, 3, 2**62 + 1)], 0, 0)


def test_dynamic_quantisation_feeds_an_integer_product():
    nodes = [
        node("DynamicQuantizeLinear", ["x"], ["q", "scale", "zero"]),
        node("MatMulInteger", ["q", "w", "zero"], ["y"]),
    ]
    x = floats(2, 3, 4)
    model = model_of(nodes, {"x": x}, stored={"w": rng.integers(-128, 128, (4, 5), np.int8)}, symbolic=True)
    assert_same(run(model, x=x), ReferenceEvaluator(model).run(None, {"x": x}), 0, 0)


def test_quantised_matmul_with_a_zero_point_for_each_row_and_column():
    a, b = rng.integers(0, 256, (3, 3), np.uint8), rng.integers(-128, 128, (3, 3), np.int8)
    expected = (a.astype(np.int32) - a[0, :, None]) @ (b.astype(np.int32) - b[0])
    assert_same(run(single("MatMulInteger", a, b, a[0], b[0]), x=a), [expected], 0, 0)


@pytest.mark.parametrize(("op", "gates", "outputs"), [("RNN", 1, 2), ("GRU", 3, 2), ("LSTM", 4, 3)])
def test_recurrent_layers_stop_at_each_length(op, gates, outputs):
    """Each row and direction equals a forward layer run alone on that row's steps."""
    x, lengths = floats(5, 3, 4), np.int32([5, 2, 4])
    weights = [floats(2, gates * 3, 4), floats(2, gates * 3, 3), floats(2, gates * 6)]
    model = single(op, x, *weights, lengths, outputs=outputs, hidden_size=3, direction="bidirectional")
    y, last, *_ = run(model, x=x)
    for (row, length), (way, step) in itertools.product(enumerate(lengths), enumerate([1, -1])):
        steps = x[:length, row : row + 1][::step]
        alone = single(op, steps, *[w[way : way + 1] for w in weights], outputs=2, hidden_size=3)
        expected_y, expected_last = ReferenceEvaluator(alone).run(None, {"x": steps})
        assert_same([y[:length, way, row], last[way, row]], [expected_y[::step, 0, 0], expected_last[0, 0]])
        assert not y[length:, way, row].any()


def test_stft_takes_a_real_signal_without_its_last_axis():
    x, window = floats(2, 50), np.hanning(20).astype(np.float32)
    (y,) = run(single("STFT", x, np.array(5), window, onesided=1), x=x)
    expected = np.fft.rfft(np.lib.stride_tricks.sliding_window_view(x, 20, 1)[:, ::5] * window)
    assert_same([y], [np.stack([expected.real, expected.imag], -1)])


def test_draws_follow_their_attributes():
    x = np.zeros((1, 2), np.float32)
    nodes = [
        node("RandomNormal", [], ["normal"], shape=[4000], mean=3.0, scale=0.5),
        node("RandomUniform", [], ["uniform"], shape=[4000], low=2.0, high=4.0),
        node("RandomNormalLike", ["x"], ["like"]),
        node("Multinomial", ["x"], ["drawn"], sample_size=4000),
    ]
    td.random.seed(0)
    model = model_of(nodes, {"x": x}, ["normal", "uniform", "like", "drawn"])
    normal, uniform, like, drawn = td.onnx_backend.run_model(model, np.log(np.float32([[1, 3]])))
    moments = [normal.mean(), normal.std(), uniform.min(), uniform.max(), drawn.mean()]
    np.testing.assert_allclose(moments, [3, 0.5, 2, 4, 0.75], atol=0.04)
    assert (like.shape, drawn.dtype) == (x.shape, np.int32)


# Shapes at bind


def test_shape_arithmetic_follows_each_input():
    nodes = [
        node("Shape", ["x"], ["shape"]),
        node("Gather", ["shape", "one"], ["width"]),
        node("Div", ["width", "two"], ["half"]),
        node("Unsqueeze", ["half", "zeros"], ["halves"]),
        node("Concat", ["zeros", "halves", "rest"], ["sizes"], axis=0),
        node("Reshape", ["x", "sizes"], ["y"]),
    ]
    stored = {"one": np.int64(1), "two": np.int64(2), "zeros": ints(0), "rest": ints(-1)}
    prepared = td.onnx_backend.prepare(model_of(nodes, {"x": floats(1, 2)}, stored=stored, symbolic=True))
    assert not prepared.model.params
    for x in (floats(3, 4), floats(1, 10), floats(3, 4)):
        assert_same(prepared.run([x]), [x.reshape(len(x), -1, 2)])


def test_axes_that_are_inputs_may_change_between_runs():
    x = floats(2, 3)
    prepared = td.onnx_backend.prepare(
        model_of([node("ReduceSum", ["x", "axes"], ["y"])], {"x": x, "axes": ints(0)})
    )
    for axis in (0, 1, 0):
        assert_same(prepared.run([x, ints(axis)]), [x.sum(axis, keepdims=True)])


# Layers that exporters spell out


def spelled_layer_norm(axes=(-1,), centre="x"):
    return [
        node("ReduceMean", [centre], ["mean"], axes=axes),
        node("Sub", ["x", "mean"], ["centred"]),
        node("Pow", ["centred", "two"], ["squares"]),
        node("ReduceMean", ["squares"], ["var"], axes=axes),
        node("Add", ["var", "eps"], ["padded"]),
        node("Sqrt", ["padded"], ["std"]),
        node("Div", ["centred", "std"], ["unit"]),
        node("Mul", ["gamma", "unit"], ["scaled"]),
        node("Add", ["scaled", "beta"], ["y"]),
    ]


def spelled_gelu(divisor):
    return [
        node("Div", ["x", divisor], ["scaled"]),
        node("Erf", ["scaled"], ["erf"]),
        node("Add", ["erf", "one"], ["gate"]),
        node("Mul", ["x", "gate"], ["gated"]),
        node("Mul", ["gated", "half"], ["y"]),
    ]


@pytest.mark.parametrize(
    ("nodes", "op"),
    [
        (spelled_layer_norm(), "layer_norm"),
        (spelled_layer_norm(axes=[0]), None),
        (spelled_layer_norm(centre="gamma"), None),
        (spelled_gelu("root"), "gelu"),
        (spelled_gelu("two"), None),
    ],
)
def test_layers_are_recognised_and_near_misses_are_not(nodes, op):
    numbers = {"one": 1, "two": 2, "half": 0.5, "root": 2**0.5, "eps": 0.1}
    stored = {"gamma": floats(4), "beta": floats(4)} | {k: np.float32(v) for k, v in numbers.items()}
    x = floats(4, 4)
    model = model_of(nodes, {"x": x}, stored=stored, opset=11, symbolic=True)
    assert_same(run(model, x=x), ReferenceEvaluator(model).run(None, {"x": x}))
    assert ops_of(model, x=x) == [op] if op else len(ops_of(model, x=x)) == len(nodes)


# Functions and control flow


def test_local_functions_take_attributes_defaults_and_absent_inputs():
    leaky = node("LeakyRelu", ["a"], ["leaked"])
    leaky.attribute.append(helper.make_attribute_ref("alpha", 1, ref_attr_name="slope"))
    body = [leaky, node("Clip", ["leaked", "low"], ["b"])]
    function = helper.make_function("local", "Act", ["a", "low"], ["b"], body, [helper.make_opsetid("", 21)])
    function.attribute_proto.append(helper.make_attribute("slope", 0.5))
    nodes = [
        node("Act", ["x"], ["y"], domain="local"),
        node("Act", ["x", "low"], ["z"], domain="local", slope=2.0),
    ]
    x = np.float32([-4, -1, 3])
    model = model_of(nodes, {"x": x}, ["y", "z"], {"low": np.float32(-3)}, functions=[function])
    assert_same(run(model, x=x), [np.float32([-2, -0.5, 3]), np.float32([-3, -2, 3])])


# The backend's interface


def test_the_backend_interface():
    backend, x = td.onnx_backend, floats(3)
    outputs = backend.run_node(node("Add", ["a", "b"], ["sum"]), [x, x])
    assert_same([outputs[0], outputs["sum"]], [x + x, x + x])
    model = single("Relu", x)
    assert backend.supports_device("CPU") and backend.is_compatible(model)
    assert not backend.supports_device("CUDA") and not backend.is_compatible(single("RegexFullMatch", x))
    with pytest.raises(ValueError, match="expected the device 'CPU'"):
        backend.prepare(model, "CUDA")
    with pytest.raises(TypeError, match=r"td\.load reads a file"):
        backend.prepare("model.onnx")


def test_onnxs_own_runner_drives_the_backend():
    node_cases()  # made here, where their warnings are expected
    runner = BackendTest(td.onnx_backend)
    suite = unittest.TestSuite([case for case in runner.test_suite if "test_relu_cpu" in case.id()])
    result = suite.run(unittest.TestResult())
    assert (result.testsRun, result.errors, result.failures, result.skipped) == (1, [], [], [])


def test_inputs_keep_their_order_and_defaults_can_be_replaced():
    x = floats(2)
    model = model_of([node("Sub", ["a", "w"], ["y"])], {"unused": x, "w": x, "a": x}, ["y", "a"], {"w": x})
    model.graph.input.append(info("rankless", x))
    model.graph.input[-1].type.tensor_type.ClearField("shape")
    loaded = td.onnx_backend.prepare(model).model
    assert (loaded.input_names, loaded.output_names) == (["unused", "a", "rankless"], ["y", "a"])
    assert_same(loaded.run([x, 3 * x, x]), [2 * x, 3 * x])
    assert_same(loaded.run(unused=x, a=3 * x, rankless=x, w=2 * x), [x, 3 * x])


def test_nodes_keep_their_names():
    nodes = [node("Cast", ["x"], ["a"], "to float", to=TensorProto.FLOAT), node("Elu", ["a"], ["y"], "act")]
    names = [step.name for step in translate(model_of(nodes, {"x": ints(1)})).graph.nodes]
    assert (names[0], names[-1]) == ("to float", "act")
    assert len(set(names)) == len(names) and all(name.startswith("act/") for name in names[1:-1])


@pytest.mark.parametrize("is_transformed", [False, True])
def test_the_exported_angle_is_a_true_phase_only_of_a_fourier_transform(is_transformed):
    text = f"""
        <ir_version: 8, opset_import: ["" : 17]>
        g (float[1, 4, 2] x) => (float[1, 4] y)
          <int64 first = {{0}}, int64 second = {{1}}, float zero = {{0}}, float pi = {{3.14159274}}> {{
            z = {"DFT" if is_transformed else "Identity"} (x)
            re = Gather <axis = 2> (z, first)
            im = Gather <axis = 2> (z, second)
            ratio = Div (im, re)
            slope = Atan (ratio)
            up = Add (slope, pi)
            down = Sub (slope, pi)
            above = Greater (im, zero)
            turned = Where (above, up, down)
            left = Less (re, zero)
            y = Where (left, turned, slope)
        }}
    """
    x = np.float32([[[-1, 0], [0, 0], [-1, 0], [0, 0]]])
    expected = np.abs(np.angle(np.fft.fft(x[..., 0]))) if is_transformed else [[-np.pi, np.nan] * 2]
    np.testing.assert_allclose(td.load(parse_model(text)).run(x)[0], expected, atol=1e-6)
