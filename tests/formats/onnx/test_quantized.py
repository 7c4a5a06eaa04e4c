"""Quantised operators and the files that ONNX Runtime's quantiser writes, judged by ONNX Runtime.

Its products saturate on some processors, so the weights here have seven bits.
"""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper
from onnx_cases import model_of, node, run_in_numpy
from onnxruntime.quantization import QuantFormat, QuantType, quantize_dynamic, quantize_static
from support import normal

import treadle as td
from treadle.formats import ModelFileError
from treadle.formats.onnx.reader import translate

U8, I8, F = np.uint8, np.int8, np.float32


def drawn(dtype, *shape, low=0, high=256):
    shift = 128 if dtype == I8 else 0
    return (np.random.default_rng(shape).integers(low, high, shape) - shift).astype(dtype)


def weights(*shape, dtype=I8):
    return drawn(dtype, *shape, low=65, high=192)


def scales(*shape):
    return F(0.01 + abs(normal(*shape)) / 100)


def in_onnxruntime(model, inputs):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, inputs)


def single(op, x, *stored, outputs=1, domain="com.microsoft", **attrs):
    names = ["" if array is None else f"s{i}" for i, array in enumerate(stored)]
    arrays = {name: array for name, array in zip(names, stored, strict=True) if name}
    results = [f"y{i}" for i in range(outputs)]
    nodes = [node(op, ["x", *names], results, domain=domain, **attrs)]
    model = model_of(nodes, {"x": x}, results, arrays, symbolic=True)
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return model


def check(op, x, *stored, tolerance=1e-5, **attrs):
    """Floats must be close. Of integers, a few that lie halfway may be rounded the other way."""
    model, inputs = single(op, x, *stored, **attrs), {"x": np.asarray(x)}
    for got, wanted in zip(
        run_in_numpy(translate(model), inputs), in_onnxruntime(model, inputs), strict=True
    ):
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
        if wanted.dtype.kind == "f":
            np.testing.assert_allclose(got, wanted, tolerance, tolerance)
        else:
            errors = abs(got.astype(int) - wanted)
            assert errors.max() <= 1 and errors.mean() < 0.02
            assert wanted.size < 3 or len(np.unique(wanted)) > 3, "the case's scales hide its results"


@pytest.mark.parametrize("dtype", [U8, I8])
def test_operators_from_bytes_to_bytes(dtype):
    x, other, zero = drawn(dtype, 2, 5, 6, 7), drawn(dtype, 6, 1), dtype(110 if dtype == U8 else -20)
    given, result, unit = (F(0.0317), zero), (F(0.0413), zero + 5), (F(1 / 256), drawn(dtype, high=1))
    check("QLinearAdd", x, *given, other, F(0.02), zero + 9, *result)
    check("QLinearAdd", x, *given, x[0], F(0.02), zero, F(0.0713), zero)
    check("QLinearMul", x, *given, other, F(0.02), zero + 9, *result)
    check("QLinearSigmoid", x, *given, *unit)
    check("QLinearLeakyRelu", x, *given, *result, alpha=0.2)
    for attrs in [{"opset": 13}, {"opset": 13, "axis": 1}, {"opset": 11, "axis": 2}]:
        check("QLinearSoftmax", x, *given, *unit, **attrs)
    for last in (0, 1):
        check("QLinearGlobalAveragePool", x, *given, F(0.0113), zero, channels_last=last)
        window = {"kernel_shape": [3, 2], "pads": [1, 0, 1, 1], "strides": [2, 1], "channels_last": last}
        check("QLinearAveragePool", x, *given, *result, count_include_pad=last, **window)
    check("QLinearAveragePool", x, *given, *result, kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1)
    check("NhwcMaxPool", x, kernel_shape=[3, 2], strides=[2, 2], auto_pad="SAME_UPPER")
    check("QLinearWhere", normal(*x.shape) > 0, x, *given, other, F(0.02), zero + 9, F(0.0413), zero)
    check("QLinearConcat", F(0.0413), zero, x, *given, x[:, :2], F(0.0413), zero, axis=-3)


def test_zero_points_that_are_left_out_are_0():
    x = drawn(I8, 4, 5)
    (y,) = run_in_numpy(translate(single("QLinearAdd", x, F(2), None, x[0], F(1), None, F(4))), {"x": x})
    np.testing.assert_array_equal(y, I8(np.rint((2.0 * x + x[0]) / 4)), strict=True)


@pytest.mark.parametrize("dtype", [U8, I8, np.uint16, np.int16])
def test_quantising_and_dequantising(dtype):
    zeros = np.arange(3, 8).astype(dtype)
    check("QuantizeLinear", normal(4, 5), F(0.03), zeros[0])
    check("QuantizeLinear", normal(5, 4), scales(5), zeros, axis=0)
    check("DequantizeLinear", drawn(dtype, 4, 5), scales(5), zeros)
    check("DequantizeLinear", drawn(dtype, 4, 5), F(0.03))


@pytest.mark.parametrize("x", [normal(3, 20), abs(normal(3, 20)), -abs(normal(3, 20))])
def test_dynamic_quantisation(x):
    check("DynamicQuantizeLinear", x, outputs=3, domain="")


@pytest.mark.parametrize("dtype", [U8, I8])
@pytest.mark.parametrize("each", [(), (9,)])
def test_matrix_products(dtype, each):
    a, b, b_scale = drawn(U8, 2, 6, 20), weights(20, 9, dtype=dtype), scales(*each)
    b_zero, bias = drawn(dtype, *each, low=125, high=131), normal(9)
    check("MatMulIntegerToFloat", a, b, F(0.02), b_scale, U8(120), b_zero, bias)
    check("MatMulIntegerToFloat", a, b, F([0.02]), b_scale)
    check("DynamicQuantizeMatMul", normal(2, 6, 20), b, b_scale, b_zero, bias)
    check("DynamicQuantizeMatMul", normal(20), b, b_scale)
    left, c = (F(0.02), U8(120)), drawn(np.int32, 9) * 9
    check("QGemm", a[0], *left, b, b_scale, b_zero, c, alpha=0.5)
    check("QGemm", a[0].T, *left, b.T, b_scale, b_zero, c, F(0.1), U8(99), transA=1, transB=1)
    check("QGemm", a[0], *left, b, b_scale, b_zero, None, F(0.1), U8(99))
    check("QLinearMatMul", a, *left, b, b_scale, b_zero, F(0.1), U8(99), domain="")


@pytest.mark.parametrize("attrs", [{"channels_last": 1}, {"channels_last": 0}, {"domain": ""}])
def test_convolutions(attrs):
    x, w, bias = drawn(U8, 2, 6, 5, 6), weights(4, 3, 3, 2), drawn(np.int32, 4) * 9
    operands = F(0.02), U8(120), w, scales(4), np.zeros(4, I8), F(0.1), U8(99), bias
    check("QLinearConv", x, *operands, group=2, auto_pad="SAME_LOWER", strides=[2, 1], **attrs)


@pytest.mark.parametrize(("each", "direction"), [((1,), "forward"), ((2, 16), "bidirectional")])
def test_dynamic_lstm(each, direction):
    w, r, quantisation = weights(each[0], 5, 16), weights(each[0], 4, 16), (scales(*each), np.zeros(each, I8))
    operands = w, r, normal(each[0], 32), None, None, None, None, *quantisation, *quantisation
    attrs = {"direction": direction, "hidden_size": 4, "outputs": 3}
    check("DynamicQuantizeLSTM", normal(3, 2, 5), *operands, tolerance=0.03, **attrs)


@pytest.mark.parametrize("each", [(), (48,)])
def test_attention(each):
    x, zero = drawn(U8, 2, 5, 16), np.zeros(each, I8)
    operands = weights(16, 48), normal(48), F(0.005), scales(*each)
    for mask in (None, np.int32([3, 5]), np.int32([[1, 1, 0, 1, 0], [1] * 5])):
        check("QAttention", x, *operands, mask, U8(120), zero, num_heads=2)
    past = normal(2, 2, 2, 3, 8)
    check("QAttention", x, *operands, None, U8(120), zero, past, num_heads=2, unidirectional=1, outputs=2)


@pytest.mark.parametrize("has_segments", [True, False])
def test_embeddings_with_their_layer_norm(has_segments):
    ids, mask = drawn(np.int32, 2, 4, high=9), np.int32([[1, 1, 0, 0], [1, 1, 1, 1]])
    shapes = (9, 20), (6, 20), (2, 20), (20,), (20,)
    stored = [[drawn(U8, *shape) for shape in shapes], list(scales(5)), list(U8([100, 110, 120, 130, 140]))]
    for items in stored:
        items[2] = items[2] if has_segments else None
    operands = ids % 2 if has_segments else None, *stored[0], mask, *stored[1], *stored[2]
    check("QEmbedLayerNormalization", ids, *operands, epsilon=1e-5, outputs=2)


def test_inputs_that_do_not_go_together_are_refused():
    x, pair = drawn(U8, 3, 3), (F(1), U8(0))
    for model, message in [
        (single("QLinearConcat", F(1), U8(0), x, *pair, x, axis=0), "in threes"),
        (single("QGemm", x, *pair, x, *pair, None, F(1)), "both y_scale and y_zero_point"),
        (single("QLinearSigmoid", x, F([1, 2, 3]), U8(0), *pair), "reshape"),
        (single("MatMulInteger", x, x, U8(0), drawn(U8, 4), domain=""), "broadcast"),
    ]:
        with pytest.raises(ModelFileError, match=message):
            translate(model)


# Whole files


def network():
    """A residual block, a depthwise convolution, a pool and two dense layers."""
    nodes = [
        node("Conv", ["x", "w1", "b1"], ["c1"], pads=[1] * 4),
        node("Relu", ["c1"], ["r1"]),
        node("Conv", ["r1", "w2", "b1"], ["c2"], pads=[1] * 4),
        node("Add", ["c2", "r1"], ["sum"]),
        node("Conv", ["sum", "w3"], ["c3"], group=16),
        node("GlobalAveragePool", ["c3"], ["pooled"]),
        node("Flatten", ["pooled"], ["flat"]),
        node("Gemm", ["flat", "w4", "b4"], ["hidden"], transB=1),
        node("MatMul", ["hidden", "w5"], ["y"]),
    ]
    shapes = {"w1": (16, 3, 3, 3), "w2": (16, 16, 3, 3), "w3": (16, 1, 3, 3), "w4": (20, 16), "w5": (20, 10)}
    stored = {name: normal(*shape) / 5 for name, shape in (shapes | {"b1": (16,), "b4": (20,)}).items()}
    model = model_of(nodes, {"x": normal(1, 3, 8, 8)}, stored=stored, symbolic=True)
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, ["x0", 10]))
    return model


class Calibration:
    def __init__(self):
        self.batches = iter([{"x": normal(4, 3, 8, 8)}])

    def get_next(self):
        return next(self.batches, None)


def check_file(path, products):
    model, file = td.load(path), onnx.load(path)
    for x in (normal(2, 3, 8, 8), normal(3, 3, 7, 9)):
        (expected,) = in_onnxruntime(file, {"x": x})
        np.testing.assert_allclose(model.run(x=x)[0], expected, atol=0.02 * abs(expected).max())
    assert model.statistics().lowerings == 1
    fused = [node for node in model.bind(x=x.shape).symbol.nodes if node.attrs.get("by") == "integer_product"]
    assert len(fused) == products


@pytest.mark.parametrize(
    ("form", "activations", "per_channel", "products"),
    [
        (QuantFormat.QDQ, QuantType.QInt8, True, 4),
        (QuantFormat.QDQ, QuantType.QUInt8, False, 4),
        (QuantFormat.QOperator, QuantType.QUInt8, True, 5),
    ],
)
def test_statically_quantised_files_run_on_integer_products(
    tmp_path, form, activations, per_channel, products
):
    options = {"activation_type": activations, "per_channel": per_channel, "reduce_range": True}
    quantize_static(network(), tmp_path / "model.onnx", Calibration(), form, **options)
    check_file(tmp_path / "model.onnx", products)


def test_a_dynamically_quantised_file_runs_on_integer_products(tmp_path):
    quantize_dynamic(network(), tmp_path / "model.onnx", weight_type=QuantType.QUInt8)
    check_file(tmp_path / "model.onnx", 5)


def test_the_optimiser_s_layer_norm_is_read_in_an_opset_that_lacks_it():
    x = normal(3, 8)
    model = model_of([node("LayerNormalization", ["x", "g"], ["y"])], {"x": x}, stored={"g": x[0]}, opset=11)
    (y,) = run_in_numpy(translate(model), {"x": x})
    np.testing.assert_allclose(y, in_onnxruntime(model, {"x": x})[0], atol=1e-5)
