"""ONNX's sequences and optionals, judged by ONNX Runtime and Python's lists."""

import pickle
import re

import ml_dtypes
import numpy as np
import onnx.parser
import onnxruntime
import pytest
from onnx_cases import assert_same, node_cases, typed_for
from support import normal

import treadle as td
from treadle.formats import ModelFileError
from treadle.formats.onnx.reader import translate


def parsed(text, opset=18):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}, "local" : 1]> {text}')


def assert_same_values(results, expected):
    for result, wanted in zip(results, expected, strict=True):
        if wanted is None:
            assert result is None
        else:
            assert isinstance(result, list) == isinstance(wanted, list)
            assert_same(*((result, wanted) if isinstance(wanted, list) else ([result], [wanted])))


def assert_as_onnx_runtime(text, *feeds):
    model = parsed(text)
    prepared, session = (
        td.onnx_backend.prepare(model),
        onnxruntime.InferenceSession(model.SerializeToString()),
    )
    for feed in feeds:
        assert_same_values(prepared.run(feed), session.run(None, feed))


@pytest.mark.parametrize("name", [name for name in node_cases() if re.search("_seq|_opt", name)])
def test_onnxs_own_cases(name):
    case = node_cases()[name]
    ((inputs, outputs),) = case.data_sets
    assert_same_values(td.onnx_backend.run_model(case.model, inputs), outputs)


RAGGED = [normal(2, 3), np.array(7, np.float32), normal(0, 4), normal(1, 2, 2)]
SOURCES = {
    "packed": ("s = Identity (given)", RAGGED),
    "listed": ("a = Neg (x) b = Transpose (x) s = SequenceConstruct (x, a, b)", None),
    "slices": ("s = SplitToSequence <axis = 1, keepdims = 0> (x)", None),
    "uneven": ("two = Constant <value_int = 2> () s = SplitToSequence <axis = -1> (x, two)", None),
    "sized": ("n = Constant <value_ints = [1, 0, 2]> () s = SplitToSequence <axis = 1> (x, n)", None),
    "mixed": ("t = SequenceInsert (given, x) s = SequenceInsert (t, x, zero)", RAGGED[:1]),
}


def edited(source, nodes, position=None):
    """Return a model that gives `y` and the sequence `s`. It reads a position `p`, which may be fixed."""
    given, fixed = (", int64 p", "") if position is None else ("", f", int64 p = {{{position}}}")
    head = f"g (float[2, 3] x, seq(float[]) given{given}) => (y, s) <int64 zero = {{0}}{fixed}>"
    return td.onnx_backend.prepare(parsed(f"{head} {{ {SOURCES[source][0]} {nodes} }}"))


@pytest.mark.parametrize("is_fixed", [True, False])
@pytest.mark.parametrize("source", SOURCES)
def test_positions_mean_what_they_do_in_a_list(source, is_fixed):
    x, given = normal(2, 3), SOURCES[source][1] or []
    length, items = edited(source, "y = SequenceLength (s)", 0).run([x, given])
    assert length == len(items)
    assert_as_onnx_runtime(
        f"""g (float[2, 3] x, seq(float[]) given) => (seq(float[]) s) <int64 zero = {{0}}>
            {{ {SOURCES[source][0]} }}""",
        {"x": x, "given": given},
    )
    for nodes, extra, expected in [
        ("y = SequenceAt (s, p)", 0, lambda p: items[p]),
        ("y = SequenceErase (s, p)", 0, lambda p: [y for i, y in enumerate(items) if i != p % length]),
        ("y = SequenceInsert (s, x, p)", 1, lambda p: [*items[:p], x, *items[p:]]),
    ]:
        computed = None if is_fixed else edited(source, nodes)
        for p in range(-length - 1, length + extra + 1):

            def run(p=p, nodes=nodes, computed=computed):
                if computed:
                    return computed.run([x, given, np.int64(p)])[0]
                return edited(source, nodes, p).run([x, given])[0]

            if -length <= p < length + extra:
                assert_same_values([run()], [expected(p)])
            else:
                with pytest.raises((IndexError, ModelFileError), match=f"{p} is out of range .* {length}"):
                    run()


@pytest.mark.parametrize(("axis", "new_axis"), [(0, 0), (1, 0), (-1, 0), (0, 1), (2, 1), (-1, 1)])
def test_joining_packed_tensors_and_parts(axis, new_axis):
    join = f"ConcatFromSequence <axis = {axis}, new_axis = {new_axis}>"
    shapes = np.tile([2, 3, 4], (3, 1))
    shapes[:, axis] = shapes[:, axis] if new_axis else [2, 0, 3]
    assert_as_onnx_runtime(
        f"""g (seq(float[]) s, float[a, b, c] x, int64[n] sizes) => (float[] y, float[] z, float[] w) {{
            y = {join} (s)
            parts = SplitToSequence <axis = 1> (x, sizes)  z = {join} (parts)
            slices = SplitToSequence <axis = 1, keepdims = 0> (x)  w = {join} (slices) }}""",
        {"s": [normal(*shape) for shape in shapes], "x": normal(2, 6, 4), "sizes": np.array([2, 2, 2])},
        {"s": [normal(1, 2, 3)], "x": normal(3, 5, 2), "sizes": np.array([5])},
    )


def test_sequences_pass_through_functions_branches_and_maps():
    assert_as_onnx_runtime(
        """g (seq(float[]) s, float[n] x, bool c) => (seq(float[]) y, seq(int64[]) sizes, seq(float[]) z) {
            t = local.push (s, x)
            z = If (c) <
                then_branch = a () => (seq(float[]) u) { u = SequenceErase (t) },
                else_branch = b () => (seq(float[]) v) { v = local.push (t, x) }>
            y, sizes = SequenceMap (z, z) <body = m (float[] p, float[] q) => (float[] r, int64[] k) {
                sum = ReduceSum <keepdims = 0> (x)  r = Sum (p, q, sum)  k = Shape (p) }> }
        <domain: "local", opset_import: ["" : 18]>
        push (s, x) => (t) { t = SequenceInsert (s, x) }""",
        *({"s": s, "x": normal(3), "c": np.array(c)} for c in (True, False) for s in (RAGGED, [])),
    )


def test_a_loop_may_read_shorten_or_leave_its_sequences():
    assert_as_onnx_runtime(
        """g (float[k] x, int64 n) => (seq(float[]) a, seq(float[]) b, seq(float[]) c, int64[] lengths)
            <int64 back = {-1}> {
            e = SequenceEmpty ()  twice = Concat <axis = 0> (x, x)  three = SequenceConstruct (x, twice, x)
            a, b, c, lengths = Loop (n, , e, three, e) <body = r (int64 i, bool go, seq(float[]) a0,
                    seq(float[]) b0, seq(float[]) c0)
                    => (bool on, seq(float[]) a1, seq(float[]) b1, seq(float[]) c1, int64 length) {
                on = Identity (go)  last = SequenceAt (b0, back)  b1 = SequenceErase (b0)
                a1 = SequenceInsert (a0, last)  length = SequenceLength (a0)  c1 = Identity (c0) }> }""",
        *({"x": normal(2), "n": np.array(n)} for n in (1, 2, 3)),
    )


def test_optionals_are_none_outside_the_graph():
    prepared = td.onnx_backend.prepare(
        parsed("""g (optional(float[n]) x, optional(seq(float[])) s) => (has, x, s) {
            has = OptionalHasElement (x) }""")
    )
    for x, s in [(None, RAGGED), (normal(2), None), (None, [])]:
        assert_same_values(prepared.run({"x": x, "s": s}), [np.array(x is not None), x, s])


@pytest.mark.parametrize(
    ("nodes", "s", "message"),
    [
        ("y = ConcatFromSequence <axis = 0> (s)", [], "got an empty one"),
        ("y = ConcatFromSequence <axis = 0> (s)", RAGGED[:3], r"but for axis 0, got \(2, 3\) and \(\)"),
        ("y = ConcatFromSequence <axis = 0, new_axis = 1> (s)", RAGGED[::2], "one shape, got"),
        ("y = ConcatFromSequence <axis = 2> (s)", RAGGED[:1], "axis"),
        ("y = OptionalGetElement (none)", [], "holds a value"),
        (
            """e = SequenceEmpty ()
            y = SequenceMap (s, e) <body = m (float[] p, float[] q) => (float[] r) { r = Neg (p) }>""",
            RAGGED,
            r"one length, got \(4, 0\)",
        ),
    ],
)
def test_what_only_a_run_can_tell_is_a_clear_error(nodes, s, message):
    prepared = td.onnx_backend.prepare(
        parsed(f"g (seq(float[]) s, optional(float) none) => (y) {{ {nodes} }}")
    )
    with pytest.raises(ValueError, match=message):
        prepared.run([s, None])


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("y = Identity (s)", "output 'y': expected a tensor, got sequence of float32; td.onnx_backend"),
        ("y = Relu (s)", "cannot be sequence of float32"),
        ("y = SequenceLength (x)", "cannot be float32"),
        ("y = SequenceInsert (s, n)", "expected float32, as in the sequence, got int64"),
        ("e = SequenceEmpty () y = SequenceErase (e)", "position -1 is out of range"),
        ("e = SequenceEmpty () y = ConcatFromSequence <axis = 0> (e)", "got an empty one"),
        ("y = SequenceEmpty <dtype = 8> ()", "string"),
        ("y = Optional ()", "got neither"),
        ("y = If (c) <then_branch = a () => (s) {}, else_branch = b () => (x) {}>", "both branches"),
        ("y = Loop (n, c) <body = r (i, go) => (go, s) {}>", "expected a tensor, got sequence"),
        ("y = Loop (n, c, x) <body = r (i, go, a) => (go, s) {}>", "carried round"),
        ("y = SequenceMap (s) <body = m (a) => (s) {}>", "expected a tensor, got sequence"),
    ],
)
def test_what_cannot_run_is_refused_at_load(nodes, message):
    with pytest.raises(ModelFileError, match=message):
        td.load(parsed(f"g (float[2] x, int64 n, bool c) => (y) {{ s = SequenceConstruct (x) {nodes} }}"))


def test_a_position_out_of_range_does_no_harm_in_a_branch_not_taken():
    model = td.load(
        parsed("""g (float[2] x, bool c) => (y) <int64 far = {3}> {
            s = SequenceConstruct (x)
            t = If (c) <then_branch = a () => (u) { u = SequenceErase (s, far) },
                else_branch = b () => (s) {}>
            y = ConcatFromSequence <axis = 0> (t) }""")
    )
    assert_same(model.run(x=(x := normal(2)), c=False), [x])
    with pytest.raises(ValueError, match="position 3 is out of range"):
        model.run(x=x, c=True)


def test_a_narrow_type_leaves_a_scan_of_opset_8_and_enters_a_sequence():
    model = parsed(
        """g (float[1, 2] s, float[1, 3, 2] x) => (last, parts) {
            last, rows = Scan (, s, x) <num_scan_inputs = 1, body = b (a, row) => (sum, rounded) {
                sum = Add (a, row)  rounded = local.round (row) }>
            parts = local.split (rows) }
        <domain: "local", opset_import: ["" : 24]>
        round (x) => (y) { y = Cast <to = 16> (x) }
        <domain: "local", opset_import: ["" : 24]>
        split (x) => (y) { y = SplitToSequence <keepdims = 0> (x) }""",
        opset=8,
    )
    s, x = normal(1, 2), normal(1, 3, 2)
    expected = [s + x.sum(1), list(x.astype(ml_dtypes.bfloat16))]
    assert_same_values(td.onnx_backend.run_model(model, [s, x]), expected)


APPENDING = """g (float[n, k] x, int64 rounds) => (float[] y) <int64 back = {-1}, int64[1] zero = {0}> {
    rows = SplitToSequence <keepdims = 0> (x)  first = SequenceAt (rows, back)  s = SequenceConstruct (first)
    n = SequenceLength (rows)
    t = Loop (COUNT, , s) <body = r (int64 i, bool go, seq(float[]) a) => (bool on, seq(float[]) b) {
        on = Identity (go)  row = SequenceAt (rows, i)  BODY  b = SequenceInsert (a, new) }>
    y = JOIN }"""
BODIES = {
    "equal": "new = Neg (row)",
    "from the last": "last = SequenceAt (a, back)  new = Add (last, row)",
    "uneven": "end = Unsqueeze (i, zero)  new = Slice (row, zero, end)",
}
JOINS = ["ConcatFromSequence <axis = -1> (t)", "SequenceAt (t, back)"]


def appending(body, join, count):
    return APPENDING.replace("BODY", BODIES[body]).replace("JOIN", join).replace("COUNT", count)


@pytest.mark.parametrize("join", JOINS)
@pytest.mark.parametrize("body", BODIES)
def test_a_loop_that_appends_survives_saving(body, join, tmp_path):
    proto = parsed(appending(body, join, "rounds"))
    model, session = td.load(proto), onnxruntime.InferenceSession(proto.SerializeToString())
    model.save(tmp_path / "model.safetensors")
    for copy in model, td.load(tmp_path / "model.safetensors"), pickle.loads(pickle.dumps(model)):
        for rounds in 0, 1, 4:
            feed = {"x": normal(4, 3), "rounds": np.array(rounds)}
            assert_same(copy.run(feed), session.run(None, feed))


@pytest.mark.parametrize("body", ["equal", "from the last"])
def test_appending_and_concatenating_has_all_its_sizes_at_bind(body):
    loaded = translate(parsed(appending(body, JOINS[0], "n")))
    graph, _ = typed_for(loaded, {"x": normal(4, 3), "rounds": np.array(0)})
    assert graph._is_final
    assert graph.outputs[0].shape == (15,)
