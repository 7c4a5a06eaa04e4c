"""The table that files and pickles share."""

import treadle as td
from treadle.graph.serialisation import read_rows, to_table

A, B = map(td.sym.Variable, "ab")


def test_leaves_are_numbered_first_and_results_in_turn():
    left, right = td.sym.split(A, 2)
    symbol = td.sym.Group([right * 2, left])
    leaves, rows, outputs = to_table(symbol, B.outputs)
    assert [leaf.name for leaf in leaves] == ["b", "a", "constant"]
    assert [(row.op.name, row.inputs) for row in rows] == [("split", [1]), ("multiply", [4, 2])]
    assert outputs == [5, 3]
    read_rows(leaves, rows)
    assert str(td.Symbol([leaves[number] for number in outputs])) == str(symbol)
