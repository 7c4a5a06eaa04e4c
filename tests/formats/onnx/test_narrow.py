"""bfloat16, float8 and the types under 8 bits, judged by ml_dtypes and ONNX's reference."""

import pickle

import ml_dtypes
import numpy as np
import onnx
import onnx.parser
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from onnx_cases import model_of, node, run_in_numpy
from support import normal

import treadle as td
from treadle.formats import ModelFileError
from treadle.formats.onnx.narrow import BFLOAT16, E8M0, FORMATS
from treadle.formats.onnx.reader import translate

INTEGERS = [dtype for dtype in FORMATS if "int" in dtype.name]
FLOATS = [dtype for dtype in FORMATS if dtype not in [*INTEGERS, E8M0]]
code_of = helper.np_dtype_to_tensor_dtype


def all_values(dtype):
    with np.errstate(invalid="ignore"):
        return np.arange(2 ** FORMATS[dtype].bits).astype(f"u{dtype.itemsize}").view(dtype).astype("f4")


def hard_cases(dtype):
    """Return every value, every tie, the neighbours of both, and numbers out of range."""
    values = all_values(dtype)
    values = np.unique(values[np.isfinite(values)]).astype("f8")
    ends = [1.5 * values[-1] - 0.5 * values[-2], 3e38, np.inf, 1e-45, 0]
    with np.errstate(over="ignore"):
        x = np.concatenate([values, (values[1:] + values[:-1]) / 2, ends, np.negative(ends)]).astype("f4")
        return np.concatenate([x, np.nextafter(x, np.inf), np.nextafter(x, -np.inf), np.float32([np.nan])])


def assert_identical(result, expected):
    assert result.dtype == expected.dtype
    result, expected = result.astype("f8"), expected.astype("f8")
    np.testing.assert_array_equal(result, expected)
    numbers = ~np.isnan(expected)
    np.testing.assert_array_equal(np.signbit(result[numbers]), np.signbit(expected[numbers]))


def cast(x, dtype, **attrs):
    """Return what Cast gives, having checked that the kernel and the op's reference agree."""
    model = model_of([node("Cast", ["x"], ["y"], to=code_of(dtype), **attrs)], {"x": x}, opset=28)
    (held,) = td.load(model).run(x)
    assert_identical(run_in_numpy(translate(model), {"x": x})[0], held)
    return held


def parsed(text):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 25]> {text}')


@pytest.mark.parametrize("saturate", [0, 1])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_floats_round_as_in_ml_dtypes(dtype, saturate):
    x, largest = hard_cases(dtype), float(ml_dtypes.finfo(dtype).max)
    expected = (x.clip(-largest, largest) if saturate and "float8" in dtype.name else x).astype(dtype)
    if FORMATS[dtype].bits < 8:
        expected[np.isnan(x)] = 0  # ml_dtypes gives a zero too, but with the other sign
    assert_identical(cast(x, dtype, saturate=saturate), expected.astype("f4"))


@pytest.mark.parametrize("mode", ["up", "down", "nearest"])
def test_powers_of_two_round_as_in_onnx(mode):
    x = hard_cases(E8M0)
    x = x[(x >= 2.0**-127) & (x <= 2.0**127)]
    expected = numpy_helper.to_float8e8m0(x, round_mode=mode).astype("f4")
    assert_identical(cast(x, E8M0, round_mode=mode), expected)


def test_powers_of_two_out_of_range_follow_the_table_of_cast():
    x = np.float32([0, 1e-44, 3e38, np.inf, np.nan])
    assert_identical(cast(x, E8M0), np.float32([2.0**-127, 2.0**-127, 2.0**127, 2.0**127, np.nan]))
    assert np.isnan(cast(x, E8M0, saturate=0, round_mode="nearest")).all()


def test_wide_numbers_are_rounded_once():
    assert cast(np.float64([1 + 2**-8 + 2**-40, 1e300]), BFLOAT16).tolist() == [1 + 2**-7, np.inf]
    assert cast(np.int32([2**30 + 2**22 + 1]), BFLOAT16).tolist() == [2**30 + 2**23]


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integers_keep_their_low_bits(dtype):
    x = np.arange(-300, 300, dtype="i4")
    assert cast(x, dtype).tolist() == x.astype(dtype).astype(int).tolist()


@pytest.mark.parametrize("where", ["raw", "fields", "external"])
@pytest.mark.parametrize("dtype", FORMATS, ids=str)
def test_initializers_are_read_exactly(dtype, where, tmp_path):
    values = all_values(dtype)
    weight = np.resize(values[np.isfinite(values) & (values != 0)], 67).astype(dtype)  # an odd count
    model = model_of([node("Cast", ["w"], ["y"], to=TensorProto.FLOAT)], stored={"w": weight}, opset=28)
    if where == "fields":
        model.graph.initializer[0].CopyFrom(helper.make_tensor("w", code_of(dtype), [67], weight))
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=where == "external", size_threshold=0)
    assert_identical(run_in_numpy(td.formats.read(tmp_path / "m.onnx"), {})[0], weight.astype("f4"))


def test_packed_data_of_the_wrong_size_is_refused():
    model = model_of([node("Identity", ["w"], ["y"])], stored={"w": np.zeros(5, ml_dtypes.int4)})
    model.graph.initializer[0].raw_data = bytes(5)
    with pytest.raises(ModelFileError, match="expected 3 bytes for int4"):
        td.load(model)


@pytest.mark.parametrize("dtype", FORMATS, ids=str)
def test_the_backend_takes_and_returns_the_narrow_type(dtype):
    x = all_values(dtype)[:200].astype(dtype)
    assert_identical(td.onnx_backend.run_node(node("Cast", ["x"], ["y"], to=code_of(dtype)), [x])[0], x)


def test_each_operator_is_rounded_and_the_model_survives_saving(tmp_path):
    x, w = normal(4, 9).astype(BFLOAT16), normal(4, 9, seed=1).astype(BFLOAT16)
    nodes = [node("Mul", ["x", "w"], ["a"]), node("Neg", ["a"], ["b"]), node("Add", ["b", "x"], ["y"])]
    model = td.load(model_of(nodes, {"x": x}, stored={"w": w}))
    assert {model.input_types["x"].dtype, model.output_types["y"].dtype} == {np.dtype("f4")}
    assert_identical(model.run(x, outputs=["a"])[0], (x * w).astype("f4"))
    model.save(tmp_path / "m.safetensors")
    for each in (model, td.load(tmp_path / "m.safetensors"), pickle.loads(pickle.dumps(model))):
        for given in (x, normal(4, 9)):
            assert_identical(each.run(given)[0], (x - x * w).astype("f4"))


def test_gradients_pass_through_the_roundings():
    model = td.load(parsed("g (bfloat16[2] x) => (bfloat16[2] y) { y = Mul (x, x) }"))
    executor = model.symbol.bind({"x": np.float32([3, -5])}, grad_req="write")
    executor.forward(is_train=True)
    executor.backward()
    assert executor.grad_dict["x"].tolist() == [6, -10]


@pytest.mark.parametrize("scale_type", [np.dtype("f4"), BFLOAT16], ids=str)
@pytest.mark.parametrize("name", ["int4", "uint2", "float8_e4m3fn", "float4_e2m1fn"])
def test_blocks_are_quantised_as_in_the_reference(name, scale_type):
    x, scale = (normal(3, 8) * 4).astype(scale_type), (abs(normal(3, 2)) + 0.1).astype(scale_type)
    zero = np.full((3, 2), "int" in name).astype(getattr(ml_dtypes, name))
    nodes = [
        node("QuantizeLinear", ["x", "scale", "zero"], ["q"], block_size=4),
        node("DequantizeLinear", ["q", "scale", "zero"], ["y"], block_size=4),
    ]
    model = model_of(nodes, {"x": x}, ["q", "y"], {"scale": scale, "zero": zero}, opset=25)
    expected = ReferenceEvaluator(model).run(None, {"x": x})
    for result, wanted in zip(td.onnx_backend.run_model(model, x), expected, strict=True):
        assert result.dtype == wanted.dtype
        np.testing.assert_array_equal(result.astype("f4"), wanted.astype("f4"))


@pytest.mark.parametrize(
    "control",
    [
        """yes = Constant <value = bool {1}> ()
        z = If (yes) <then_branch = t () => (bfloat16[8] a) { b = Mul (x, x)  a = Mul (b, x) },
                      else_branch = e () => (bfloat16[8] c) { c = Identity (x) }>""",
        """two = Constant <value = int64 {2}> ()
        z = Loop (two, "", x) <body = b (int64 i, bool go, bfloat16[8] a) => (bool on, bfloat16[8] c) {
            on = Identity (go)  c = Mul (a, x) }>""",
        """z = Scan (x) <num_scan_inputs = 1, body = b (bfloat16 a) => (bfloat16 c) {
            d = Mul (a, a)  c = Mul (d, a) }>""",
    ],
    ids=["If", "Loop", "Scan"],
)
def test_subgraphs_keep_the_type(control):
    model = parsed(f"g (bfloat16[8] x) => (bfloat16[8] y) {{ {control}  y = Add (z, x) }}")
    x = normal(8).astype(BFLOAT16)
    assert_identical(td.onnx_backend.run_model(model, x)[0], x * x * x + x)


@pytest.mark.parametrize(
    ("nodes", "cause"),
    [
        ("y = Add (x, wide)", "expected bfloat16 for B, got float32"),
        ("q = Cast <to = 22> (x)  y = Add (q, q)", "cannot be int4"),
        ("y = BitCast <to = 6> (x)", "elements of bfloat16 are not supported"),
        ('y = Cast <to = 24, round_mode = "odd"> (x)', "got 'odd'"),
        (
            """y = If (flag) <then_branch = t () => (bfloat16[2] a) { a = Identity (x) },
                              else_branch = e () => (float[2] b) { b = Identity (wide) }>""",
            "from both branches",
        ),
    ],
)
def test_a_narrow_type_is_not_taken_for_the_one_that_holds_it(nodes, cause):
    model = parsed(f"g (bfloat16[2] x, float[2] wide, bool flag) => (bfloat16[2] y) {{ {nodes} }}")
    model.opset_import[0].version = 26
    with pytest.raises(ModelFileError, match=cause):
        td.load(model)
