"""The table that files, pickles and bodies share."""

import numpy as np
import pytest

import treadle as td
from treadle.graph import FromInput, apply
from treadle.graph.serialisation import decode_body, encode_body, read_rows, to_table

A, B = map(td.sym.Variable, "ab")


def body_of(outputs, *inputs):
    return encode_body([x.outputs[0] for x in outputs], [x.outputs[0] for x in inputs])


def test_leaves_are_numbered_first_and_results_in_turn():
    left, right = td.sym.split(A, 2)
    symbol = td.sym.Group([right * 2, left])
    leaves, rows, outputs = to_table(symbol, B.outputs)
    assert [leaf.name for leaf in leaves] == ["b", "a", "constant"]
    assert [(row.op.name, row.inputs) for row in rows] == [("split", [1]), ("multiply", [4, 2])]
    assert outputs == [5, 3]
    read_rows(leaves, rows)
    assert str(td.Symbol([leaves[number] for number in outputs])) == str(symbol)


def test_a_body_is_spelled_as_saved_files_hold_it():
    body = body_of([td.sym.exp(td.sym.reshape(A, B, name="r"), name="e")], B, A)
    assert body == ((("reshape", "r", (1,), (), (("shape", 0),)), ("exp", "e", (2,), (), ())), (3,))
    (first, _), outputs = decode_body(body)
    assert (first.inputs, first.attrs, outputs) == ([1, 0], {"shape": FromInput(1)}, (3,))


@pytest.mark.parametrize(
    ("row", "error"),
    [
        (("exp", "e", (1,), (), ()), IndexError),  # its own result
        (("os.system", "e", (0,), (), ()), ValueError),
        (("exp", 1, (0,), (), ()), TypeError),
        (("branch", "b", (0,), (), (("budget", 0),)), ValueError),
    ],
)
def test_a_damaged_body_is_refused(row, error):
    body = ((row,), (1,))
    with pytest.raises(error, match="branch"):
        apply("branch", A, condition=True, then=body, otherwise=body, count=1).simple_bind(a=(2,))


def test_a_body_tells_its_dtypes_before_any_shape_is_known():
    sides = {"then": body_of([A > A, A], A), "otherwise": body_of([A, A], A), "count": 2}
    assert apply("branch", A, condition=True, **sides).infer_type(a="int8")[1] == [bool, np.int8]
    loop = {"body": body_of([A, B], A, B), "carried": 1, "count": 2}
    counted = apply("counted_loop", A, rounds=3, enabled=True, **loop)
    assert counted.infer_type(a="int8")[1] == [np.int8, np.int64]
    scanned = apply("scan_loop", A, B, inputs=((0, False),), outputs=((0, False),), **loop)
    assert scanned.infer_type(a="int8", b="float16")[1] == [np.int8, np.float16]
