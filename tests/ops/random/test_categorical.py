"""multinomial: its distribution, its extremes and its refusals."""

import itertools
import runpy
from pathlib import Path

import numpy as np
import pytest
from scipy import stats
from support import assert_same, run

import treadle as td
from treadle.ops.random import categorical as _sampling

FLOATS = ["float16", "float32", "float64"]
MODES = {"without": (1, False), "tree": (3, True), "table": (200, True)}
ALMOST_ONE = 1 - 2.0**-53
EXAMPLE = runpy.run_path(str(Path(__file__).parents[3] / "examples" / "generate.py"))


@pytest.fixture(autouse=True)
def seeded():
    td.random.seed(0)


@pytest.fixture
def forced(monkeypatch):
    """A multinomial whose generator gives the numbers that the test chooses."""

    def sample(weights, count, replacement, numbers):
        def fill(lowering, out):
            lowering.copy(lowering.constant(numbers, np.float64), out)

        monkeypatch.setattr(_sampling, "fill_uniform", fill)
        return run(lambda w: td.sym.multinomial(w, count, replacement), weights)

    return sample


def draw(weights, count, replacement=False):
    return td.nd.multinomial(td.asarray(np.asarray(weights)), count, replacement).numpy()


def assert_follows(picks, weights):
    weights = np.asarray(weights, np.float64) / np.max(weights)
    counts = np.bincount(picks.ravel(), minlength=len(weights))
    assert not counts[weights == 0].any()
    assert (
        stats.chisquare(counts[weights > 0], weights[weights > 0] / weights.sum() * picks.size).pvalue > 1e-4
    )


def patchy(*shape, dtype="float32"):
    rng = np.random.default_rng(shape)
    return (rng.integers(1, 9, shape) * (rng.random(shape) < 0.6)).astype(dtype)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("size", [7, 300, 4200])
def test_draws_follow_the_weights(size, mode, dtype):
    weights, (count, replacement) = patchy(size, dtype=dtype), MODES[mode]
    picks = draw(np.broadcast_to(weights, (60_000 // count, size)), count, replacement)
    assert picks.dtype == np.int64
    assert_follows(picks, weights)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("size", [1, 15, 16, 17, 128, 129, 256, 257, 4096, 4097, 2**21 + 3])
def test_a_draw_inverts_the_running_sum(forced, size, mode):
    count, replacement = MODES[mode]
    weights = patchy(3, size)
    weights[:, size // 2] = 1
    weights[0, size // 2 + 1 :] = 0
    numbers = np.random.default_rng(size).integers(0, 2**20, (3, count)) / 2**20  # so that all is exact
    sums = weights.cumsum(axis=1, dtype=np.float64)
    expected = [row.searchsorted(u * row[-1], side="right") for row, u in zip(sums, numbers, strict=True)]
    assert_same(forced(weights, count, replacement, numbers), np.array(expected))


def test_each_draw_without_replacement_inverts_the_sum_of_what_is_left(forced):
    weights = patchy(5000, dtype="float64")
    numbers = np.random.default_rng(0).integers(0, 2**20, np.count_nonzero(weights)) / 2**20
    left, expected = weights.copy(), []
    for number in numbers:
        expected.append(left.cumsum().searchsorted(number * left.sum(), side="right"))
        left[expected[-1]] = 0
    assert_same(forced(weights, len(numbers), False, numbers), np.array(expected))


@pytest.mark.parametrize("places", [[0, 1, 2, 3, 4], [0, 15, 16, 255, 299]])
@pytest.mark.parametrize("length", [2, 3])
def test_ordered_tuples_without_replacement(places, length):
    values, weights = np.array([1.0, 5, 2, 0.5, 3]), np.zeros(places[-1] + 1, np.float32)
    weights[places] = values
    chances = np.zeros((5,) * length)
    for order in map(list, itertools.permutations(range(5), length)):
        left = values.sum() - values[order].cumsum() + values[order]
        chances[tuple(order)] = np.prod(values[order] / left)
    picks = np.searchsorted(places, draw(np.broadcast_to(weights, (50_000, len(weights))), length))
    assert_follows(np.ravel_multi_index(picks.T, chances.shape), chances.ravel())


@pytest.mark.parametrize("count", [2, 200])
def test_successive_draws_with_replacement_are_independent(count):
    weights = np.array([1, 2, 3], np.float32)
    pairs = draw(np.broadcast_to(weights, (40_000 // count, 3)), count, True).reshape(-1, 2)
    assert_follows(pairs @ [3, 1], np.outer(weights, weights).ravel())


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("number", [0.0, 2.0**-53, 0.5, ALMOST_ONE])
def test_one_hot_weights_give_the_hot_index_at_the_generators_extremes(forced, number, mode, dtype):
    limits, (count, replacement) = np.finfo(dtype), MODES[mode]
    for size, hot in itertools.product([1, 6, 290], [limits.smallest_subnormal, 1, limits.max]):
        weights = np.where(np.eye(size, dtype=bool), hot, -0.0).astype(dtype)
        assert_same(forced(weights, count, replacement, number), np.arange(size)[:, None].repeat(count, 1))


@pytest.mark.parametrize("mode", MODES)
def test_rounding_never_picks_a_zero_weight(forced, mode):
    rng, (count, replacement) = np.random.default_rng(1), MODES[mode]
    weights = 10 ** rng.uniform(-20, 0, (3000, 300)) * (rng.random((3000, 300)) < 0.2)
    sums = weights.cumsum(axis=1)
    edges = np.take_along_axis(sums / sums[:, -1:], rng.integers(0, 300, (3000, count)), 1)
    for numbers in (0.0, ALMOST_ONE, np.minimum(edges, ALMOST_ONE), np.nextafter(edges, 0)):
        assert np.take_along_axis(weights, forced(weights, count, replacement, numbers), 1).all()


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("mode", MODES)
def test_any_magnitude(mode, dtype):
    limits, (count, replacement) = np.finfo(dtype), MODES[mode]
    ratios = patchy(40, dtype=dtype)
    for unit in (limits.smallest_subnormal, limits.max / 8):
        picks = draw(np.broadcast_to(ratios * unit, (20_000 // count, 40)), count, replacement)
        assert_follows(picks, ratios)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_smallest_weights_keep_their_ratio_once_the_largest_are_taken(dtype):
    limits, weights = np.finfo(dtype), np.zeros(40, dtype)
    weights[[0, 20, 21]] = limits.max, limits.max, 1
    weights[[1, 39]] = limits.smallest_subnormal, 3 * limits.smallest_subnormal
    picks = draw(np.broadcast_to(weights, (5000, 40)), 5)
    assert_follows(picks[:, 0], np.bincount([0, 20]))
    assert (picks[:, 2] == 21).all()
    assert_follows(picks[:, 3], np.bincount([1, 39, 39, 39]))


@pytest.mark.parametrize("mode", MODES)
def test_each_of_more_than_2_to_the_24_categories_can_be_drawn(forced, mode):
    size, (count, replacement) = 2**24 + 37, MODES[mode]
    wanted = np.array([0, 2**24 - 1, 2**24, 2**24 + 1, size - 1])[:, None]
    weights = np.broadcast_to(np.ones(size, np.float16), (5, size))
    assert_same(forced(weights, count, replacement, (wanted + 0.5) / size), wanted.repeat(count, 1))


def test_three_positive_weights_of_six():
    weights = np.array([0, 1e-30, 0, 1e30, 1, 0], np.float32)
    assert_same(np.sort(draw(np.tile(weights, (500, 1)), 3)), np.tile([1, 3, 4], (500, 1)))
    with pytest.raises(ValueError, match=r"4 positive weights .* got 3 in row 0"):
        draw(weights, 4)


def test_as_many_draws_as_categories():
    weights = np.linspace(1, 2, 300_000, dtype=np.float32)
    assert_same(np.sort(draw(weights, 300_000)), np.arange(300_000))
    assert_follows(draw(weights, 300_000, True) // 1000, weights.reshape(300, -1).sum(axis=1))


@pytest.mark.parametrize("mode", MODES)
def test_layout_does_not_show_and_the_weights_are_unchanged(mode):
    base = patchy(40, 90)
    for weights in (base.T, base[::-1, ::-1], base[::2, 5:], base[3], base[:, 2]):
        td.random.seed(3)
        picks = draw(weights, *MODES[mode])
        td.random.seed(3)
        assert_same(picks, draw(weights.copy(), *MODES[mode]))
    assert_same(base, patchy(40, 90))


def test_no_rows():
    assert_same(draw(np.ones((0, 4), np.float32), 2), np.empty((0, 2), np.int64))


def samples(backend=None):
    td.random.seed(11)
    w = td.sym.Variable("w")
    draws = [td.sym.multinomial(w * 2 + 1, *mode) for mode in [(40, False), (40, True), (3000, True)]]
    executor = td.sym.Group(draws).bind(w=np.random.default_rng(0).random((50, 9000), "f4"), backend=backend)
    pushed = [*executor.forward(), td.random.multinomial(np.ones(2**21, np.float32), 9), *executor.forward()]
    return np.concatenate([array.numpy().ravel() for array in pushed])


@pytest.mark.parametrize("workers", [1, 2, 8])
def test_one_seed_gives_one_sample_on_any_engine_and_backend(workers):
    with td.engine.NaiveEngine():
        expected = samples("none")
    with td.engine.ThreadedEngine(workers=workers):
        assert_same(samples(), expected)


def test_the_vector_width_does_not_show(monkeypatch):
    expected = samples()
    monkeypatch.setenv("TREADLE_VECTORS", "neon")
    assert_same(samples(), expected)


def test_each_run_and_each_node_draws_afresh_even_from_constants():
    weights = td.sym.constant(np.ones(1000, np.float32))
    executor = td.sym.Group([td.sym.multinomial(weights, 20), td.sym.multinomial(weights, 20)]).bind({})
    assert len({picks.tobytes() for picks in executor.run() + executor.run()}) == 4


def spoiled(value, dtype="float32"):
    weights = np.ones((900, 300), dtype)
    weights[[401, 899], 299 if value else slice(None)] = value
    return weights


REFUSED = [
    (np.ones((), "f4"), 1, True, "1 or 2 dimensions"),
    (np.ones((2, 2, 2), "f4"), 1, True, "1 or 2 dimensions"),
    (np.ones(3, "i8"), 1, True, "float64 weights, got int64"),
    (np.ones(3, bool), 1, True, "float64 weights, got bool"),
    (np.ones(3, "f4"), 0, True, "at least 1, got 0"),
    (np.ones(3, "f4"), -1, False, "at least 1, got -1"),
    (np.ones(3, "f4"), 1.5, False, "an integer"),
    (np.ones(3, "f4"), 1, "no", "True or False"),
    (np.ones(3, "f4"), 4, False, "at most 3 samples"),
    (np.ones((2, 0), "f4"), 1, True, "at least one category"),
    (np.tri(3, dtype="f8")[::-1], 2, False, "got 1 in row 2"),
    *[
        (spoiled(value, dtype), *MODES[mode], message)
        for mode, dtype in zip(MODES, FLOATS, strict=True)
        for value, message in [
            (-0.5, "got -0.5 in row 401, category 299"),
            (np.nan, "got nan in row 401"),
            (np.inf, "got inf in row 401"),
            (-np.inf, "got -inf in row 401"),
            (0, "row 401 sums to zero"),
        ]
    ],
    (np.array([1e308, 1e308, -5e-324]), 1, False, "got -5e-324 in row 0"),
    (np.array([1e308, 1e308, np.inf]), 2, True, "got inf in row 0"),
]


@pytest.mark.parametrize(("weights", "count", "replacement", "message"), REFUSED)
def test_a_refusal_is_the_same_everywhere(weights, count, replacement, message):
    with pytest.raises(ValueError, match=message):
        _sampling.check_weights(weights, count, replacement)
    for engine in (td.engine.NaiveEngine(), td.engine.ThreadedEngine(workers=2)):
        with engine:
            with pytest.raises(ValueError, match=message):
                draw(weights, count, replacement)
            with pytest.raises(ValueError, match=message):
                run(lambda w: td.sym.multinomial(w, count, replacement), weights)


def test_an_executor_works_again_after_bad_weights():
    executor = td.sym.multinomial(td.sym.Variable("w"), 1).simple_bind(w=(2,))
    with pytest.raises(ValueError, match="sums to zero"):
        executor.run()
    assert executor.run(w=np.array([0, 1], np.float32))[0].tolist() == [1]


def test_the_example_samples_the_top_p_at_its_temperature():
    logits = np.pad(np.float32([1, 3, 0, 2, 2.5]), (0, 60), constant_values=-9)
    model = td.Model(EXAMPLE["sampler"](td.sym.Variable("logits"), 0.5, 0.95))
    assert_follows(model.run(np.tile(logits, (20_000, 1)))[0], np.exp(logits / 0.5) * (logits >= 2))
