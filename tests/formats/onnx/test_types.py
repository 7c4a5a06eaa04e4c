"""Each operator in the dtypes and ranks that its schema allows, where ONNX's node cases have only float32."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import defs, helper
from onnx.reference import ReferenceEvaluator
from onnx_cases import (
    accepted,
    assert_same,
    model_of,
    node,
    node_cases,
    pinned_outcomes,
    run_in_numpy,
    typed_for,
)
from support import normal

import treadle as td
from treadle.formats.onnx.reader import translate
from treadle.formats.onnx.translator import TRANSLATIONS  # importing that module fills the table

BIG = 2**53 + 1  # the first integer that float64 lacks
NAMED = {"tensor(float16)": "f2", "tensor(double)": "f8", "tensor(int32)": "i4", "tensor(uint64)": "u8"}
NAMED |= {"tensor(int8)": "i1", "tensor(bool)": "?"}


def model_for(op, *arrays, opset=21, outputs=1, ranked=True, **attrs):
    inputs, names = {f"x{i}": np.asarray(x) for i, x in enumerate(arrays)}, [f"y{i}" for i in range(outputs)]
    model = model_of([node(op, list(inputs), names, **attrs)], inputs, names, opset=opset)
    for info in () if ranked else model.graph.input:
        info.type.tensor_type.ClearField("shape")
    return model, inputs


def compiled(op, *arrays, **options):
    model, inputs = model_for(op, *arrays, **options)
    results = td.onnx_backend.run_model(model, inputs)
    assert_same(run_in_numpy(translate(model), inputs), results, 2e-3, 0)
    return results


def half(*values):
    return np.array(values, np.float16)


def named(*case, **options):
    return pytest.param(*case, options, id=f"{case[0]}-{np.asarray(case[1][0]).dtype}")


@pytest.mark.parametrize(
    ("op", "arrays", "options"),
    [
        named("Softmax", [np.zeros((1, 70000), "f2")]),
        named("Softmax", [half(0, *[-17.5] * 400_000)]),
        named("Mean", [half(60000), half(50000)]),
        named("Sum", [half(60000), half(50000), half(-64000)]),
        named("Gemm", [half([300, 300]), half([300], [300])], alpha=0.125),
        named("Gemm", [half([300]), half([300]), half([-60000])]),
        named("Einsum", [half(300), half(300), half(0.125)], equation="i,i,i->i"),
        named("LpNormalization", [half(60000, 50000)]),
        named("ReduceSumSquare", [np.full(3000, 1e-4, "f2")]),
        named("CumSum", [np.ones(3000, "f2"), 0]),
        named("ScatterND", [half(2048), np.zeros((64, 1), int), np.ones(64, "f2")], reduction="add"),
        named("RNN", [half([[300]]), half([[300]]), half([[0]])], hidden_size=1, activations=["Softsign"]),
        named("LayerNormalization", [half([1, 2, 3], [9, 3, 3]), half([1], [6e4]), half([0], [-2e4])]),
        named("GroupNormalization", [half([[-900, 800], [700, 5]]), half(1, 1), half(0, 0)], num_groups=1),
        named("MeanVarianceNormalization", [half(-900, 800, 5)], axes=[0]),
        named("NegativeLogLikelihoodLoss", [np.full((3000, 1), -50, "f2"), np.zeros(3000, int)]),
        named(
            "BatchNormalization",
            [half([-900], [800]), half(1), half(0), np.float32([0]), np.float32([1])],
            training_mode=1,
            outputs=3,
        ),
    ],
)
def test_float16_is_rounded_once(op, arrays, options):
    """Some step of each leaves float16's range or digits, and its result does not."""
    model, inputs = model_for(
        op, *[x.astype("f4") if np.asarray(x).dtype == "f2" else x for x in arrays], **options
    )
    expected = run_in_numpy(translate(model), inputs)[0].astype("f2")
    assert np.isfinite(expected).all()
    assert_same(compiled(op, *arrays, **options)[:1], [expected], 2e-3, 6e-8)


@pytest.mark.parametrize(
    ("op", "arrays", "expected", "options"),
    [
        named("PRelu", [[BIG, -BIG], [3]], [BIG, -3 * BIG]),
        named("PRelu", [np.uint64([2**64 - 1]), np.uint64([2])], [2**64 - 1]),
        named("Pow", [[BIG, -3], np.uint8([1, 35])], [BIG, (-3) ** 35]),
        named("Pow", [np.int32([2, 1, -1, -1]), np.int32([-1, -5, -5, -4])], [0, 1, -1, 1]),
        named("Gemm", [[[BIG]], [[1]], [[BIG]]], [[5 * BIG]], alpha=2.0, beta=3.0),
        named("ReduceMean", [[[BIG, BIG], [2**63 - 1, 2**63 - 3], [-3, 0]], [1]], [[BIG], [2**63 - 2], [-1]]),
        named("ReduceMean", [np.uint64([2**64 - 1, 2**64 - 2])], 2**64 - 2, keepdims=0),
        named("ReduceL2", [np.int32([300_000, 400_000])], [500_000]),
        named("Shrink", [[-6, 0, 3]], [-4, 0, 1], bias=1.5, lambd=1.5),
        named("Shrink", [np.uint64([1, 2**64 - 1])], [0, 2**64 - 3], bias=2.0, lambd=1.5),
        named("Erf", [np.int8([3, -7])], [0, -1], opset=9),
        named("Trilu", [[[1, 2]], 2**63 - 1], [[1, 2]], upper=0),
        named("OneHot", [np.uint64([2**64 - 1, 1]), 2, np.uint64([0, 1])], [[0, 0], [0, 1]]),
    ],
)
def test_integers_are_exact(op, arrays, expected, options):
    (result,) = compiled(op, *arrays, **options)
    assert (result.tolist(), result.dtype) == (expected, np.asarray(arrays[0]).dtype)


def test_an_integer_product_wraps_as_its_accumulator_does():
    a = np.full((1, 40000), 255, np.uint8)
    assert compiled("MatMulInteger", a, a.T)[0].tolist() == [[255 * 255 * 40000 - 2**32]]


@pytest.mark.parametrize("ranked", [True, False])
@pytest.mark.parametrize("training", [0, 1])
@pytest.mark.parametrize("shape", [(3,), (3, 1, 1)])
def test_batch_norm_takes_a_vector_for_one_channel(shape, training, ranked):
    x = np.float32([1, 2, 6]).reshape(shape)
    options = {"training_mode": training, "outputs": 1 + 2 * training, "ranked": ranked}
    y, *running = compiled("BatchNormalization", x, *np.float32([[2], [1], [5], [4]]), **options)
    mean, var = (x.mean(), x.var()) if training else (5, 4)
    assert_same([y], [(x - mean) / (var + 1e-5) ** 0.5 * 2 + 1])
    assert_same(running, np.float32([[4.5 + mean / 10], [3.6 + var / 10]])[: 2 * training])


@pytest.mark.parametrize(("opset", "dtype"), [(7, "f2"), (9, "f2"), (10, bool), (13, bool)])
def test_dropouts_mask_has_its_opsets_dtype(opset, dtype):
    assert_same(compiled("Dropout", half(1, 2), opset=opset, outputs=2), [half(1, 2), np.ones(2, dtype)])


def test_an_empty_sequence_ends_as_in_onnx_runtime():
    x, w, r, bias, h = (normal(*shape) for shape in ((3, 2, 2), (1, 8, 2), (1, 8, 2), (1, 16), (1, 2, 2)))
    model, inputs = model_for("LSTM", x, w, r, bias, np.int32([0, 2]), h, h, hidden_size=2, outputs=3)
    expected = onnxruntime.InferenceSession(model.SerializeToString()).run(None, inputs)
    assert_same(run_in_numpy(translate(model), inputs), expected)


def test_celu_keeps_a_scalars_shape():
    model, inputs = model_for("Celu", np.float32(-1), alpha=2.0)
    assert_same(run_in_numpy(translate(model), inputs), ReferenceEvaluator(model).run(None, inputs))


@pytest.mark.parametrize(
    ("op", "x", "expected"),
    [("Elu", [200, 0], [1, 1]), ("Celu", [200, 0], [1, 1]), ("LpNormalization", [0, 0], [0, 0])],
)
def test_the_side_not_taken_puts_no_nan_into_a_gradient(op, x, expected):
    model, inputs = model_for(op, np.float32(x))
    executor = td.onnx_backend.prepare(model).model.symbol.bind(inputs, grad_req="write")
    executor.forward(is_train=True)
    executor.backward()
    assert executor.grad_dict["x0"].tolist() == expected


def one_case_of_each_kind():
    """Return ONNX's cases of one node, one for each operator and number of inputs and outputs."""
    kinds = {}
    for name, outcome in pinned_outcomes()[1].items():
        case = node_cases().get(name)
        if case and outcome == "passes" and len(case.model.graph.node) == 1:
            (step,) = case.model.graph.node
            if step.op_type in TRANSLATIONS and not any(
                attribute.HasField("g") for attribute in step.attribute
            ):
                kinds.setdefault((step.op_type, len(step.input), len(step.output)), name)
    return list(filter(None, map(accepted, kinds.values())))  # sequences pass through the backend alone


def retyped(case, history):
    """Yield a case's node in each opset that changed it, with several dtypes for its first input."""
    _, model, _, inputs, _ = case
    (step,) = model.graph.node
    for schema in (schema for schema in history if schema.name == step.op_type and not schema.domain):
        if not step.input or len(step.input) > schema.max_input:
            continue
        known = node(step.op_type, step.input, step.output)
        known.attribute.extend(
            attribute for attribute in step.attribute if attribute.name in schema.attributes
        )
        formals = [schema.inputs[min(i, len(schema.inputs) - 1)] for i in range(len(step.input))]
        alike = {
            name for name, x in zip(step.input, formals, strict=True) if x.type_str == formals[0].type_str
        }
        for text in sorted(formals[0].types & NAMED.keys()):
            arrays = {n: np.ones(x.shape, NAMED[text]) if n in alike else x for n, x in inputs.items()}
            names = [name for name in step.output if name]
            yield model_of([known], arrays, names, opset=max(schema.since_version, 7), symbolic=True), arrays


def test_every_output_has_the_dtype_that_onnx_infers():
    checked, wrong, history = 0, [], defs.get_all_schemas_with_history()
    for model, inputs in (item for case in one_case_of_each_kind() for item in retyped(case, history)):
        try:
            inferred = onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True)
            loaded = translate(model)
            typed = typed_for(loaded, inputs)[0]
        except (onnx.shape_inference.InferenceError, ValueError, TypeError):  # no valid model, or refused
            continue
        for info, *values in zip(inferred.graph.output, loaded.graph.outputs, typed.outputs, strict=True):
            checked, code = checked + 1, info.type.tensor_type.elem_type
            if code and {value.dtype for value in values} != {helper.tensor_dtype_to_np_dtype(code)}:
                wrong.append((model.graph.node[0].op_type, model.opset_import[0].version, info.name, code))
    assert wrong == []
    assert checked > 2200
