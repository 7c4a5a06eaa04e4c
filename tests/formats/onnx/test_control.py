"""ONNX's If, Loop and Scan, and its operators whose sizes follow from values."""

import pickle

import numpy as np
import onnxruntime
import pytest
from onnx.parser import parse_model
from onnx_cases import assert_same, graph_of, model_of, node

import treadle as td

rng = np.random.default_rng(0)
HEADER = '<ir_version: 8, opset_import: ["" : 18]>'


def floats(*shape):
    return rng.standard_normal(shape).astype(np.float32)


def ints(*values):
    return np.array(values, np.int64)


def run(model, **inputs):
    return td.load(model).run(inputs)


def like_onnx_runtime(text, *calls):
    """Return a model, having checked it and a pickled copy on each mapping of inputs."""
    proto = parse_model(HEADER + text)
    model, session = td.load(proto), onnxruntime.InferenceSession(proto.SerializeToString())
    for inputs in calls:
        assert_same(model.run(inputs), session.run(None, inputs))
    assert_same(pickle.loads(pickle.dumps(model)).run(calls[0]), session.run(None, calls[0]))
    return model


def test_the_branch_not_taken_need_not_fit():
    squeezed = graph_of([node("Squeeze", ["x", "zeros"], ["a"])], outputs=["a"])
    scaled = graph_of([node("Mul", ["x", "w"], ["b"])], outputs=["b"], stored={"w": np.float32([1, 2, 3])})
    nodes = [
        node("Shape", ["x"], ["rows"], end=1),
        node("Equal", ["rows", "ones"], ["single"]),
        node("If", ["single"], ["y"], then_branch=squeezed, else_branch=scaled),
    ]
    many, one = floats(2, 3), floats(1, 3)
    prepared = td.onnx_backend.prepare(
        model_of(nodes, {"x": many}, stored={"zeros": ints(0), "ones": ints(1)})
    )
    assert_same(prepared.run([many]), [many * np.float32([1, 2, 3])])
    assert_same(prepared.run([one]), [one[0]])


def looping(nodes, again="go", rounds="n", name="y"):
    formals = {f"{name}_i": np.int64(0), "go": True, f"{name}_in": floats(2)}
    body = graph_of(nodes, formals, [again, f"{name}_out", f"{name}_in"])
    return node("Loop", [rounds, "", "x"], [name, f"{name}_all"], body=body)


@pytest.mark.parametrize("rounds", [0, 1, 4])
def test_a_loop_carries_and_stacks(rounds):
    inputs = {"x": floats(2), "n": np.array(rounds)}
    model = model_of([looping([node("Add", ["y_in", "x"], ["y_out"])])], inputs, ["y", "y_all"])
    multiples = inputs["x"] * np.arange(1, rounds + 2, dtype=np.float32)[:, None]
    assert_same(run(model, **inputs), [multiples[-1], multiples[:-1]])


def test_a_loop_may_end_its_inputs_with_an_empty_condition():
    text = """
        <ir_version: 8, opset_import: ["" : 18]>
        squares (int64 n) => (int64[N] y) {
            y = Loop (n, "") <body = step (int64 i, bool c) => (bool d, int64 o) {
                d = Identity (c)
                o = Mul (i, i)
            }>
        }
    """
    assert td.onnx_backend.run_model(parse_model(text), {"n": np.array(4)})[0].tolist() == [0, 1, 4, 9]


@pytest.mark.parametrize("history", ["", ", float[R] totals"])
def test_a_loop_stops_on_its_condition_or_its_count(history):
    text = f"""
        g (float[N] x, int64 most, bool start) => (float[N] y{history})
          <float one = {{1}}, float top = {{900}}> {{
            y{", totals" * bool(history)} = Loop (most, start, x) <body = step (int64 i, bool c, float[N] a)
                    => (bool more, float[N] b{", float total" * bool(history)}) {{
                b = Add (a, one)
                total = ReduceSum <keepdims = 0> (b)
                more = Less (total, top)
            }}>
        }}
    """
    cases = [
        (2, 2**63 - 1, True),
        (3, 2**63 - 1, True),
        (3, 70, True),
        (5, 1, True),
        (4, 9, False),
        (4, -1, True),
    ]
    calls = [{"x": floats(n), "most": np.array(most), "start": np.array(start)} for n, most, start in cases]
    assert like_onnx_runtime(text, *calls).statistics().lowerings <= 2


def test_a_carried_value_may_grow():
    text = """
        g (float[1, 3] x, int64 n) => (float[R, 3] y) {
            y = Loop (n, "", x) <body = step (int64 i, bool c, float[R, 3] a) => (bool d, float[S, 3] b) {
                d = Identity (c)
                mean = ReduceMean (a, first)
                row = Sin (mean)
                b = Concat <axis = 0> (a, row)
            }>
        }
    """.replace("y) {", "y) <int64[1] first = {0}> {")
    model = like_onnx_runtime(text, *[{"x": floats(1, 3), "n": np.array(n)} for n in (60, 0, 1, 7)])
    assert model.statistics().lowerings < 10


def test_a_body_may_slice_by_its_counter():
    text = """
        g (float[N] x) => (float[R] y) <int64[1] first = {0}, int64[1] one = {1}> {
            n = Size (x)
            y = Loop (n, "") <body = step (int64 i, bool c) => (bool d, float o) {
                d = Identity (c)
                start = Unsqueeze (i, first)
                stop = Add (start, one)
                front = Slice (x, first, stop)
                o = ReduceSum <keepdims = 0> (front)
            }>
        }
    """
    assert like_onnx_runtime(text, {"x": floats(40)}, {"x": floats(25)}).statistics().lowerings < 12


def test_no_rounds_give_the_right_dtype_after_saving(tmp_path):
    text = """
        g (int32[N] x, int64 n) => (int32[R, S] y) <int64[1] first = {0}> {
            y = Loop (n, "") <body = step (int64 i, bool c) => (bool c, int32[S] part) {
                stop = Unsqueeze (i, first)
                part = Slice (x, first, stop)
            }>
        }
    """
    td.load(parse_model(HEADER + text)).save(tmp_path / "loop.safetensors")
    (y,) = td.load(tmp_path / "loop.safetensors").run(x=np.int32([1, 2]), n=0)
    assert (y.dtype, len(y)) == (np.int32, 0)


def test_loops_nest_and_are_not_unrolled():
    inner = looping([node("Neg", ["z_in"], ["z_out"])], name="z")
    inputs = {"x": np.float32([1, 2]), "n": np.array(1001)}
    model = td.load(model_of([looping([inner, node("Add", ["y_in", "z"], ["y_out"])])], inputs))
    assert_same(model.run(inputs), [inputs["x"] * -1000])


def test_a_branch_that_cannot_fit_its_constants_fails_only_when_taken():
    text = """
        g (float[1] x, bool c) => (float y) {
            k = Constant <value = float[2] {1, 2}> ()
            y = If (c) <
                then_branch = t () => (float o) { i = Constant <value = int64 {5}> ()  o = Gather (k, i) },
                else_branch = e () => (float o) { i = Constant <value = int64 {0}> ()  o = Gather (x, i) }>
        }
    """
    model = td.load(parse_model(HEADER + text))
    assert model.run(x=np.float32([7]), c=False)[0] == 7
    with pytest.raises(ValueError, match="index 5 is out of range"):
        model.run(x=np.float32([7]), c=True)


def test_an_unsupported_attribute_in_a_branch_is_refused_at_load():
    bad = graph_of([node("DepthToSpace", ["x"], ["a"], blocksize=2, mode="other")], outputs=["a"])
    nodes = [node("If", ["c"], ["y"], then_branch=bad, else_branch=graph_of([], outputs=["x"]))]
    with pytest.raises(td.ModelFileError, match="other"):
        td.load(model_of(nodes, {"x": floats(1, 4, 2, 2), "c": True}))


def test_computed_values_serve_as_sizes_without_a_plan_for_each():
    text = """
        g (float[N] x) => (float[A] best, int64[B] range, float[C] part, float[D, 2] table, float[E, 3] wide)
          <float zero = {0}, int64 start = {0}, int64 step = {1}, int64[1] first = {0}, int64[1] two = {2},
           int64[1] three = {3}> {
            mask = Greater (x, zero)
            flags = Cast <to = 7> (mask)
            k = ReduceSum (flags)
            count = Squeeze (k)
            best, places = TopK (x, k)
            range = Range (start, count, step)
            part = Slice (x, first, k)
            twice = Concat <axis = 0> (part, part)
            pairs = Concat <axis = 0> (k, two)
            table = Reshape (twice, pairs)
            sizes = Concat <axis = 0> (k, three)
            wide = Expand (zero, sizes)
        }
    """
    model = like_onnx_runtime(text, *[{"x": floats(n)} for n in range(100, 140)])
    assert model.statistics().lowerings <= 6


def test_a_size_may_follow_from_a_random_draw():
    text = """
        g (float[N] x) => (float[N] draws, float[K] kept) <float half = {0.5}> {
            draws = RandomNormalLike (x)
            mask = Greater (draws, half)
            kept = Compress (draws, mask)
        }
    """
    model = td.load(parse_model(HEADER + text))
    runs = [model.run(x=floats(200)) for _ in range(4)]
    for draws, kept in runs:
        np.testing.assert_array_equal(kept, draws[draws > 0.5])
    assert len({len(kept) for _, kept in runs}) > 1


@pytest.mark.parametrize("centred", [0, 1])
def test_suppression_keeps_what_onnx_runtime_keeps(centred):
    text = f"""
        g (float[B, N, 4] boxes, float[B, C, N] scores, int64[1] most, float[1] overlap, float[1] floor)
                => (int64[K, 3] y) {{
            y = NonMaxSuppression <center_point_box = {centred}> (boxes, scores, most, overlap, floor)
        }}
    """
    calls = [
        {"boxes": abs(floats(2, n, 4)), "scores": floats(2, 3, n), "most": ints(most)}
        | {"overlap": np.float32([overlap]), "floor": np.float32([floor])}
        for n, most, overlap, floor in [
            (300, 2**63 - 1, 0.5, -9),
            (50, 4, 0.1, 0),
            (70, 9, 0.3, 9),
            (9, 0, 0.2, 0),
        ]
    ]
    like_onnx_runtime(text, *calls)


def test_scan_along_other_axes_and_backwards():
    body = graph_of(
        [node("Add", ["total", "item"], ["next"])], {"total": floats(2), "item": floats(2)}, ["next"] * 2
    )
    walks = {
        "scan_input_axes": [1],
        "scan_input_directions": [1],
        "scan_output_axes": [-1],
        "scan_output_directions": [1],
    }
    x = floats(2, 5)
    nodes = [node("Scan", ["start", "x"], ["last", "y"], body=body, num_scan_inputs=1, **walks)]
    model = model_of(nodes, {"x": x}, ["last", "y"], {"start": np.zeros(2, np.float32)})
    assert_same(run(model, x=x), [x.sum(1), x[:, ::-1].cumsum(1)[:, ::-1]])
