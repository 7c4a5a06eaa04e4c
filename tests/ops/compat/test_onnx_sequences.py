"""The ops behind ONNX's sequences and optionals. tests/formats/onnx judges their results."""

import numpy as np
import pytest
from support import normal

from treadle import nd, sym
from treadle.graph import apply


def stored_sample_sequences():
    x, one = sym.Variable("x"), sym.Variable("one", dtype="int64")
    sizes, common = apply("part_sizes", x, split=(1, 2), axis=1)
    elements, table = apply("pack_parts", x, sizes, axis=1, keepdims=True)
    join = {"axis": 1, "new_axis": False}
    rows = apply("packed_rows", elements, table, row=apply("joined_row", table, **join), **join)
    cases = [
        apply("stretch", x, one, count=apply("part_size", sizes, one, common=common), axis=1),
        apply("block_order", sizes, rows=2, total=3, inverse=False),
        apply("unpack", elements, one, row=apply("shape_row", x[0])[0]),
        apply("sequence_place", -one, one + 2, is_insertion=True),
        apply("with_rows", x, x[:1] * 2, one),
        apply("without_rows", x, one, count=1),
        apply("join_rows", rows, table, axis=1),
        apply("same_length", one, lengths=(2, 2)),
        apply("if_present", x, present=True),
    ]
    return sym.Group(cases), {"x": normal(2, 3), "one": np.array(1)}


@pytest.mark.parametrize("widths", [[1, 1], [4, -1], [2**62, 2**62, 2**62, 2**62 + 3]])
def test_widths_are_checked_before_any_memory_is_taken(widths):
    with pytest.raises(ValueError, match="add up to 3"):
        apply("block_order", nd.array(np.array(widths)), rows=2, total=3, inverse=False).tolist()
