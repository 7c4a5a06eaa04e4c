"""Philox, and the uniform and normal numbers made from it."""

import numpy as np
import pytest
from scipy import stats
from support import assert_same

import treadle as td
from treadle.kernels.cpu.philox import philox

FLOATS = ["float16", "float32", "float64"]


@pytest.fixture(autouse=True)
def seeded():
    td.random.seed(0)


@pytest.mark.parametrize(
    "line",  # counter, key and result, from Random123's known answers
    [
        "00000000 00000000 00000000 00000000 00000000 00000000 6627e8d5 e169c58d bc57ac4c 9b00dbd8",
        "ffffffff ffffffff ffffffff ffffffff ffffffff ffffffff 408f276d 41c83b0e a20bc7c6 6d5451fd",
        "243f6a88 85a308d3 13198a2e 03707344 a4093822 299f31d0 d16cfe09 94fdcceb 5001e420 24126ea1",
    ],
)
def test_philox_gives_the_known_answers(line):
    words = [int(word, 16) for word in line.split()]
    assert philox(words[:4], words[4:6]) == words[6:]


@pytest.mark.parametrize("vectors", ["", "neon"])
def test_the_kernel_is_philox_on_each_elements_position(vectors, monkeypatch):
    monkeypatch.setenv("TREADLE_VECTORS", vectors)
    seed, size = int(np.random.SeedSequence(0).generate_state(1, np.uint64)[0]), 40_003

    def blocks(run):
        state = philox([run, 0, 0, 0], [seed, seed >> 32])
        words = philox([np.arange(size, dtype=np.uint64), 0, *state[2:]], state[:2])
        return np.stack(words, axis=1).astype("<u4").ravel()

    assert_same(td.nd.uniform(size=size), (blocks(0)[:size] / 2**32).astype(np.float32))
    assert_same(td.nd.uniform(size=size, dtype="float64"), (blocks(1).view("<u8")[:size] >> 11) / 2**53)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("name", "law"), [("uniform", stats.uniform(-1, 4)), ("normal", stats.norm(-1, 3))])
def test_neighbours_are_independent_and_follow_the_law(name, law, dtype):
    sample = getattr(td.random, name)(-1, 3, (500, 200), dtype).numpy()
    assert (sample.shape, sample.dtype) == ((500, 200), dtype)
    bins = np.minimum(law.cdf(sample.astype(np.float64)) * 10, 9).astype(int).reshape(-1, 2)
    assert stats.chisquare(np.bincount(bins @ [10, 1], minlength=100)).pvalue > 1e-4


def test_normal_has_its_tails():
    counts, edges = np.histogram(td.nd.normal(size=4_000_000), [-9, -4, -3, -2, 0, 2, 3, 4, 9])
    assert stats.chisquare(counts, np.diff(stats.norm.cdf(edges)) * 4_000_000).pvalue > 1e-4


@pytest.mark.parametrize("dtype", FLOATS)
def test_rounding_does_not_leave_the_interval(dtype):
    step = float(np.finfo(dtype).eps)
    assert set(td.nd.uniform(1, 1 + 2 * step, 999, dtype).numpy().tolist()) == {1, 1 + step}
    assert set(td.nd.uniform(2, 2, 9, dtype).numpy().tolist()) == {2}
    sample = td.nd.uniform(0.7, 0.701, 9999, dtype).numpy().astype(np.float64)
    assert 0.7 <= sample.min() <= sample.max() < 0.701


def test_the_whole_range_of_float32():
    largest = float(np.finfo(np.float32).max)
    sample = td.nd.uniform(-largest, largest, 9999).numpy() / largest
    assert stats.kstest(sample, stats.uniform(-1, 2).cdf).pvalue > 1e-4


@pytest.mark.parametrize("name", ["uniform", "normal"])
def test_symbols_and_arrays(name):
    assert isinstance(getattr(td.random, name)(), td.NDArray)
    assert [getattr(td.nd, name)(size=size).numpy().shape for size in (None, 3, (2, 0))] == [(), (3,), (2, 0)]
    make = getattr(td.sym, name)
    executor = td.sym.Group([make(size=9), make(size=9, dtype=np.float32)]).bind({})
    assert len({array.tobytes() for array in executor.run() + executor.run()}) == 4
    like = make(size=td.sym.shape(td.sym.Variable("x")))
    assert like.simple_bind(x=(2, 5)).run()[0].shape == (2, 5)


@pytest.mark.parametrize("name", ["uniform", "normal"])
def test_engine_width_and_size_do_not_show(name, monkeypatch):
    def sample(size):
        td.random.seed(5)
        return getattr(td.nd, name)(size=size).numpy()

    with td.engine.NaiveEngine():
        expected = sample(500_001)
    monkeypatch.setenv("TREADLE_VECTORS", "neon")
    with td.engine.ThreadedEngine(workers=8):
        assert_same(sample(500_001), expected)
        assert_same(sample(7), expected[:7])


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("uniform", {"low": 1, "high": 0}, "not negative"),
        ("uniform", {"low": -1e308, "high": 1e308, "dtype": "float64"}, "high - low to be finite"),
        ("uniform", {"high": 1e6, "dtype": "float16"}, "finite in float16"),
        ("uniform", {"high": np.nan}, "high to be one number"),
        ("uniform", {"low": [0, 1]}, "low to be one number"),
        ("uniform", {"dtype": "int32"}, "got int32"),
        ("normal", {"scale": -1}, "not negative"),
        ("normal", {"size": -1}, "not negative"),
        ("normal", {"size": (2, None)}, "size of integers"),
        ("normal", {"size": 2**60}, "at most"),
    ],
)
def test_refusals(name, arguments, message):
    for module in (td.nd, td.sym):
        with pytest.raises(ValueError, match=message):
            getattr(module, name)(**arguments)
