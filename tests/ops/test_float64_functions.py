"""The float64 elementary functions: their errors against long double, and their special values."""

import itertools

import numpy as np
import pytest
from support import run

import treadle as td
from treadle.kernels import target

COUNT = 100_000
EDGES = [0, 5e-324, 1e-310, 2.0**-1022, 1e-200, 0.5, 0.625, 1, 1.5, 2, 3, 20, 708, 709.78, 709.79, 745.1]
EDGES += [745.2, 746, 2.0**20, 2.0**53 - 1, 2.0**53, 1e300, 1.7e308, np.inf, np.nan]
SPECIAL = np.concatenate([EDGES, np.negative(EDGES)])
ULPS = {"exp": 1, "log": 1.5, "tanh": 1.5, "sin": 1, "cos": 1, "tan": 1, "power": 1.5}
ULPS |= {"arcsin": 1.5, "arccos": 1.5, "arctan": 1.5, "arctan2": 2}


def operands(name, count=COUNT):
    """Return numbers of every size, and more from where the function's reduction is hardest."""
    random = np.random.default_rng(0)

    def spread():
        bits = random.integers(0, 2**64, count, np.uint64).view(np.float64)
        bits[np.isnan(bits)] = np.nan  # not a signalling one, which long double would not keep
        return np.concatenate([bits, *[random.uniform(-end, end, count) for end in (1, 4, 750, 2e6)]])

    if name == "arctan2":
        return spread(), spread()
    if name == "power":
        x = np.concatenate([abs(spread()), random.uniform(0.7, 1.42, count)])
        with np.errstate(all="ignore"):
            y = random.uniform(-750, 750, x.size) / np.log(x)
        return np.concatenate([x, spread()]), np.concatenate([y, random.integers(-9, 9, 5 * count)])
    near_one = 1 + random.normal(size=count) * 10 ** random.uniform(-16, -1, count)
    return (np.concatenate([spread(), near_one, np.arange(7 * count) * (np.pi / 2)]),)


def worst_error(name, *arrays):
    """Return the largest error in units of the last place. Zeros, infinities and NaNs must be exact."""
    actual = getattr(td.nd, name)(*arrays).numpy()
    with np.errstate(all="ignore"):
        exact = getattr(np, name)(*[x.astype(np.longdouble) for x in arrays])
        rounded = exact.astype(np.float64)
        plain = np.isfinite(rounded) & (exact != 0)
        errors = abs(actual[plain] - exact[plain]) / np.spacing(abs(rounded[plain]))
    np.testing.assert_array_equal(actual[~plain], rounded[~plain])
    assert (np.signbit(actual) == np.signbit(rounded))[~np.isnan(rounded)].all()
    return errors.max()


@pytest.mark.skipif(np.finfo(np.longdouble).nmant < 63, reason="long double is too short to judge")
@pytest.mark.parametrize("vectors", ["", "sse"])
@pytest.mark.parametrize("name", ULPS)
def test_errors_and_special_values(name, vectors, monkeypatch):
    if vectors and target().name == "neon":
        pytest.skip("not an x86 processor")
    monkeypatch.setenv("TREADLE_VECTORS", vectors)
    assert worst_error(name, *operands(name)) <= ULPS[name]
    special = np.array(list(itertools.product(SPECIAL, repeat=getattr(np, name).nin)))
    assert worst_error(name, *special.T) <= ULPS[name]


@pytest.mark.parametrize("name", ULPS)
def test_a_result_depends_on_neither_its_place_nor_its_neighbours(name):
    arrays, function = [np.append(x, SPECIAL) for x in operands(name, 500)], getattr(td.nd, name)
    order = np.random.default_rng(1).permutation(arrays[0].size)
    shuffled = function(*[x[order] for x in arrays]).numpy()
    np.testing.assert_array_equal(shuffled, function(*arrays).numpy()[order])


def test_powers_that_a_float_can_hold_are_exact():
    pairs = [(a, b) for a in range(-300, 300) for b in range(54) if abs(a**b) < 2**53]
    assert td.nd.power(*np.array(pairs, float).T).tolist() == [a**b for a, b in pairs]
    assert td.nd.power(2.0, np.arange(-1074.0, 1024)).tolist() == [2.0**n for n in range(-1074, 1024)]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("exponent", [2, 0.5, -1])
def test_plain_powers_have_numpys_bits(exponent, dtype):
    with np.errstate(all="ignore"):
        x = np.append(operands("exp", 5000)[0], SPECIAL).astype(dtype)
        expected = x**exponent
    known = ~np.isnan(expected)
    for actual in (td.array(x) ** exponent).numpy(), run(lambda v: v**exponent, x):
        assert actual[known].tobytes() == expected[known].tobytes()
        assert np.isnan(actual[~known]).all()
