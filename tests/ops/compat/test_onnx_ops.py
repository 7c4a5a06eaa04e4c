"""The ops behind ONNX's narrow types, dropout and features. tests/formats/onnx judges their results."""

import numpy as np
import pytest
from support import normal

from treadle import sym
from treadle.graph import apply


def stored_sample_narrow_types_and_features():
    x, tokens, regions = sym.Variable("x"), sym.Variable("tokens", dtype="int64"), sym.Variable("regions")
    cases = [
        *(apply("round_mantissa", x, bits=2, lowest=-1, mode=mode) for mode in ("rint", "ceil", "floor")),
        apply("masked_dropout", x, p=0.25, training=True, seed=3),
        apply("masked_dropout", x, p=0.25, training=False, seed=None),
        apply("roi_align_max", x, regions, size=(2, 2), scale=0.5, samples=2, aligned=True),
        apply("count_ngrams", tokens, np.array([[1, 2], [2, 2]]), np.array([2, 0]), size=3, skips=1),
        apply("select_features", x, tokens),
        apply("mel_filters", x, bands=3, length=16, rate=8000, low=0.0, high=4000.0),
        apply("mel_triangles", x, bands=2, length=16, rate=8000, low=100.0, high=3000.0),
    ]
    inputs = {"x": normal(1, 2, 4, 4), "tokens": np.array([1, 2, 2, 2])}
    return sym.Group(cases), inputs | {"regions": np.float32([[0, 1, 0, 6, 7]])}


@pytest.mark.parametrize("wrong", [{"mode": "exit"}, {"bits": 24}, {"bits": "1"}, {"lowest": -128}])
def test_rounding_checks_what_goes_into_its_expression(wrong):
    attrs = {"bits": 2, "lowest": -1, "mode": "rint"} | wrong
    with pytest.raises((ValueError, TypeError), match="expected"):
        apply("round_mantissa", sym.Variable("x", (2,), "float32"), **attrs)
