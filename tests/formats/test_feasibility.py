"""Loading refuses a model that fits no sizes, and never one that fits some."""

import itertools
import json

import numpy as np
import onnx.parser
import pytest
from onnx import numpy_helper
from onnx_cases import accepted_cases, typed_for

import treadle as td
from treadle.formats import feasibility
from treadle.graph import TensorType, bodies_of


def model_of(inputs, nodes, **stored):
    """A tuple stands for ones of that shape, and a list or a number for itself."""
    text = f'<ir_version: 10, opset_import: ["" : 21]> model ({inputs}) => (y) {{ {nodes} }}'
    model = onnx.parser.parse_model(text)
    for name, value in stored.items():
        array = np.ones(value, np.float32) if isinstance(value, tuple) else np.asarray(value)
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    return model


IMAGES, ROWS, STEPS = "float[n, 3, h, w] x", "float[n, 6] x", "float[t, n, 3] x"
FLAT = "s = Shape <end = 1> (x)  to = Concat <axis = 0> (s, rest)  f = Reshape (x, to)  y = MatMul (f, a)"
BRANCHES = """y = If (c) <then_branch = g () => (p) { p = MatMul (x, a) },
                         else_branch = g () => (q) { q = MatMul (x, b) }>"""
LOOP = "y = Loop (k, , x) <body = g (i, c, v) => (d, u) { d = Identity (c)  u = MatMul (v, a) }>"
SCAN = "y = Scan <num_scan_inputs = 1, scan_input_axes = [1], body = g (v) => (u) { u = MatMul (v, a) }> (x)"

# The inputs, the nodes, stored values with which they run, a change with which they never do, and the error.
CASES = [
    (IMAGES, "y = Conv (x, a)", {"a": (4, 3, 1, 1)}, {"a": (4, 2, 1, 1)}, "channels|weight"),
    (IMAGES, 'y = Conv <auto_pad = "SAME_UPPER"> (x, a)', {"a": (4, 3, 3, 3)}, {"a": (4, 5, 3, 3)}, "weight"),
    (IMAGES, "y = ConvTranspose (x, a)", {"a": (3, 4, 1, 1)}, {"a": (3, 4, 1)}, "dimensions"),
    (
        IMAGES, "p = GlobalAveragePool (x)  f = Flatten (p)  y = Gemm (f, a)",
        {"a": (3, 2)}, {"a": (4, 2)}, "got 3 and 4",
    ),
    (IMAGES, "y = InstanceNormalization (x, a, a)", {"a": (3,)}, {"a": (4,)}, r"\(4,\)"),
    (IMAGES, "y = ReduceSum (x, a)", {"a": [3]}, {"a": [4]}, "axis 4"),
    (IMAGES, "y = Pad (x, a)", {"a": [1] * 8}, {"a": [1] * 6}, "8 paddings"),
    (IMAGES, "y = Slice (x, i, i, a)", {"i": [0], "a": [-4]}, {"a": [-5]}, "axis -5"),
    (IMAGES, "y = Resize (x, , a)", {"a": (4,)}, {"a": (3,)}, "4 scales"),
    (
        IMAGES, "r = Resize (x, , s)  y = Conv (r, a)",
        {"s": (4,), "a": (1, 3, 1, 1)}, {"a": (1, 2, 1, 1)}, "weight",
    ),
    ("float[n, 2, 3] x", FLAT, {"rest": [-1], "a": (6, 2)}, {"a": (5, 2)}, "got 6 and 5"),
    (ROWS, "y = Reshape (x, a)", {"a": [2, 6]}, {"a": [2, 7]}, "elements"),
    (ROWS, "y = Expand (x, a)", {"a": [1, 6]}, {"a": [1, 4]}, "broadcast"),
    (ROWS, "y, z = Split <axis = 1> (x, a)", {"a": [2, 4]}, {"a": [2, 3]}, "add up to 6"),
    (ROWS, "y, z = TopK (x, a)", {"a": [6]}, {"a": [7]}, "at most"),
    (ROWS, "y = Einsum <equation = \"ij,jk\"> (x, a)", {"a": (6, 2)}, {"a": (5, 2)}, "5"),
    (ROWS, "y = GatherElements (x, a)", {"a": [[0]]}, {"a": [0]}, "2 dimensions"),
    (ROWS, "i = NonZero (x)  y = MatMul (a, i)", {"a": [[1, 1]]}, {"a": [[1, 1, 1]]}, "got 3 and 2"),
    (STEPS, "y = LSTM (x, a, r)", {"a": (1, 20, 3), "r": (1, 20, 5)}, {"a": (1, 3, 20)}, "W .*transpose it"),
    (STEPS, "y = GRU (x, a, r)", {"a": (1, 15, 3), "r": (1, 15, 5)}, {"r": (1, 5, 15)}, "R .*transpose it"),
    (STEPS, "y = RNN (x, a, r)", {"a": (1, 5, 3), "r": (1, 5, 5)}, {"a": (5, 3)}, "W of shape"),
    (
        STEPS, "p = Pad (x, none)  y = LSTM (p, a, r, b)",
        {"none": [0] * 6, "a": (1, 20, 3), "r": (1, 20, 5), "b": (1, 40)}, {"b": (1, 20)}, "bias",
    ),
    (ROWS + ", bool c", BRANCHES, {"a": (6, 2), "b": (5, 2)}, {"a": (4, 2)}, "got 6 and 4"),
    (ROWS, LOOP, {"k": 0, "a": (5, 5)}, {"k": 2}, "got 6 and 5"),
    ("float[n, 4, 6] x", SCAN, {"a": (6, 2)}, {"a": (5, 2)}, "got 6 and 5"),
]  # fmt: skip


def inputs_for(model, size):
    types = model.input_types.items()
    return {name: np.ones([size if n is None else n for n in x.shape], x.dtype) for name, x in types}


@pytest.mark.parametrize(("inputs", "nodes", "stored", "change", "message"), CASES)
def test_what_fits_no_size_is_refused(inputs, nodes, stored, change, message, monkeypatch):
    model = td.load(model_of(inputs, nodes, **stored))
    assert len(model.run(inputs_for(model, 2))) == 1
    with pytest.raises(td.ModelFileError, match=message):
        td.load(model_of(inputs, nodes, **stored | change))

    monkeypatch.setattr(feasibility._Checker, "graph", lambda *args: None)
    for size in range(8):
        with pytest.raises((ValueError, IndexError)):
            model = td.load(model_of(inputs, nodes, **stored | change))
            model.run(inputs_for(model, size))


@pytest.mark.parametrize(
    ("inputs", "nodes", "stored", "shapes"),
    [
        (ROWS, "y = Reshape (x, a)", {"a": [-1, 7]}, [(7, 6)]),
        (ROWS, "y = Reshape (x, a)", {"a": [0, 7]}, [(0, 6)]),
        ("float[1, 6] x", "y, z = Split (x, a)", {"a": [1, 2]}, [(3, 6)]),
        (ROWS, "s = Squeeze (x)  y = Transpose <perm = [0]> (s)", {}, [(1, 6)]),
        ("float[n] x, float[n] z", "c = Concat <axis = 0> (x, z) y = Reshape (c, a)", {"a": [3]}, [1, 2]),
        (ROWS + ", int64 k", LOOP, {"a": (5, 5)}, [(2, 6), ()]),
        ("float[n, t, 6] x", SCAN, {"a": (5, 2)}, [(2, 0, 6)]),
    ],
)  # fmt: skip
def test_what_fits_only_some_sizes_loads_and_runs(inputs, nodes, stored, shapes):
    model = td.load(model_of(inputs, nodes, **stored))
    types = model.input_types.values()
    assert len(model.run([np.zeros(shape, x.dtype) for shape, x in zip(shapes, types, strict=True)])) == 1


@pytest.mark.parametrize(
    ("op", "attrs", "shapes"),
    [
        ("Convolution", {"kernel": "(1, 1)", "num_filter": "4"}, [(4, 3, 1, 1), (4, 4, 1, 1), (4, 3, 1, 1)]),
        ("FullyConnected", {"num_hidden": "4"}, [(4, 3), (4, 4), (4, 3)]),
    ],
)
def test_mxnet_s_layers_must_fit_each_other_at_some_rank_of_the_input(op, attrs, shapes, tmp_path):
    nodes = [{"op": "null", "name": name, "inputs": []} for name in ("data", "a", "b")]
    for name, inputs in [("first", [[0, 0], [1, 0]]), ("second", [[3, 0], [2, 0]])]:
        nodes.append({"op": op, "name": name, "inputs": inputs, "attrs": attrs | {"no_bias": "True"}})
    (path := tmp_path / "net-symbol.json").write_text(json.dumps({"nodes": nodes, "heads": [[4, 0]]}))
    a, fitting, other = (np.ones(shape, np.float32) for shape in shapes)
    (y,) = td.load(path, {"a": a, "b": fitting}).run(np.ones((2, 3, 1, 1), np.float32))
    np.testing.assert_array_equal(y, 12)
    with pytest.raises(td.ModelFileError, match=r"second.*\(4, 3"):
        td.load(path, {"a": a, "b": other})


def test_what_is_found_of_onnx_s_cases_with_open_sizes_holds_of_their_results():
    """Integers that are given stay known, since most are axes and shapes."""
    seen, cases = 0, [each for each in accepted_cases() if len(each[2].graph.nodes) < 20][::3]
    for (case, _, loaded, inputs, _), has_ranks in itertools.product(cases, [True, False]):
        if any(map(bodies_of, loaded.graph.nodes)):
            continue
        typed, arrays = typed_for(loaded, inputs)
        facts = []
        for index, value in enumerate(loaded.graph.inputs):
            array = arrays[value.name]
            shape = (None,) * array.ndim if has_ranks else array.shape if index else None
            known = feasibility._of_constant(td.graph.constant(array))
            is_setting = index and array.dtype == np.int64 and array.ndim < 2
            facts.append(known if is_setting else feasibility._of_type(TensorType(array.dtype, shape)))
        for found, value in zip(
            feasibility._Checker().graph(loaded.graph, facts), typed.outputs, strict=True
        ):
            if found.shape is not None and value.shape is not None:
                seen += 1
                assert len(found.shape) == len(value.shape), case.name
                for n, size in zip(found.shape, value.shape, strict=True):
                    assert size is None or (n == size if isinstance(n, int) else n.low <= size <= n.high), (
                        case.name
                    )
    assert seen > len(cases)
