"""The ops that ONNX's and ONNX Runtime's transformer operators become: their samples, checks and sizes.

`tests/formats/onnx/test_microsoft.py` judges their values.
"""

import numpy as np
import pytest
from support import assert_close, assert_same, normal, run

import treadle as td
from treadle import sym
from treadle.graph import apply

GROUPED = {"heads": 2, "shared_heads": 1, "causal": True, "scale": None, "interleaved": False}


def stored_sample_onnx_transformers():
    x, past, table = sym.Variable("x"), sym.Variable("past"), sym.Variable("table")
    lasts = sym.Variable("lasts", dtype="int32")
    grouped = {"given": ("past_key", "past_value", "cos", "sin"), "total": 5, "softcap": 0.5, "window": 3}
    options = {"given": ("mask",), "heads": 2, "causal": True, "scale": 0.5, "hidden": -3.0}
    cases = [
        apply("bounded", lasts, low=0, high=9, what="lasts"),
        apply("trailing_rms_norm", x, x[0, 0], start=1, eps=0.5),
        apply("rotary_at", x, table, -table, lasts, heads=2, features=4, interleaved=True),
        *apply("multi_head_attention", x, -x, x * 2, lasts - 3, **options),
        *apply("group_query_attention", x, lasts, past, -past, table, -table, **grouped, **GROUPED),
    ]
    inputs = {"x": normal(1, 2, 16), "past": normal(1, 1, 3, 4), "table": normal(6, 2)}
    return sym.Group(cases), inputs | {"lasts": np.int32([4])}


def test_bounded_names_what_is_out_of_bounds():
    def bounded(x):
        return apply("bounded", x, low=-1, high=3, what="a length")

    assert_same(run(bounded, np.int32([[-1, 3], [0, 2]]).T), np.int64([[-1, 0], [3, 2]]))
    for wrong in (-2, 4):
        with pytest.raises(ValueError, match=f"expected a length to be from -1 to 3, got {wrong}"):
            run(bounded, np.int32([0, wrong]))


@pytest.mark.parametrize(
    ("x", "table", "options", "message"),
    [
        ((1, 2, 16), (6, 2), {"heads": 3}, "16 features of the input to divide into 3 heads"),
        ((1, 2, 16), (6, 2), {"heads": 2}, "angles for 8 features, got 2 pairs"),
        ((1, 2, 16), (6, 8), {"heads": 2, "features": 16}, "at most the 8 features"),
        ((1, 2, 16), (1, 6, 2), {}, "the cosines with 2 dimensions"),
        ((2, 16), (6, 2), {}, "the input with 3 dimensions"),
    ],
)
def test_tables_that_do_not_fit_the_heads(x, table, options, message):
    options = {"heads": 0, "features": 0, "interleaved": False} | options
    with pytest.raises(ValueError, match=message):
        run(
            lambda x, t, at: apply("rotary_at", x, t, t, at, **options),
            normal(*x),
            normal(*table),
            np.int64([0]),
        )


def test_a_stream_decodes_on_one_lowering_what_a_prompt_gives_at_once():
    x, keys, values = map(sym.Variable, ("x", "keys", "values"))
    mask, table = sym.Variable("mask", dtype="int64"), sym.constant(normal(40, 2))
    attrs = {"given": ("past_key", "past_value", "cos", "sin"), "softcap": 0.0, "window": -1, **GROUPED}
    operands = x, mask.sum(1) - 1, keys, values, table, -table
    results = apply("group_query_attention", *operands, total=sym.shape(mask)[1], **attrs)
    model, empty = td.Model(sym.Group(list(results)), {}), np.zeros((1, 1, 0, 1), np.float32)
    tokens, ones = normal(1, 40, 16), np.ones((1, 40), np.int64)
    whole = model.run(x=tokens, mask=ones, keys=empty, values=empty)[0]

    stream = model.stream(
        dict(zip(model.output_names[1:], ["keys", "values"], strict=True)), {"keys": empty, "values": empty}
    )
    lowerings = []
    for step in range(40):
        y = stream.run(x=tokens[:, step : step + 1], mask=ones[:, : step + 1])[0]
        assert_close(y, whole[:, step : step + 1], terms=1)
        lowerings.append(model.statistics().lowerings)
    assert lowerings[-1] == lowerings[2]
