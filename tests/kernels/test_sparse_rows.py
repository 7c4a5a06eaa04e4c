"""Products that skip zeros: against NumPy in float64, and bit for bit against the register tile."""

import numpy as np
import pytest
from support import assert_close, normal

import treadle as td
from treadle.kernels import Kernel
from treadle.lowering.products import matmul

pytestmark = pytest.mark.usefixtures("either_width")
x, w, bias, residual = map(td.sym.Variable, ["x", "w", "bias", "residual"])


def sparse(*shape, density=0.3, dtype="float32"):
    """Return an array with zeros of both signs."""
    return normal(*shape, dtype=dtype) * (np.random.default_rng(5).random(shape) < density)


def run_with(change, symbol, fed=(), **arrays):
    """Run a graph with a function applied to each tile that the lowering chooses."""
    choose = matmul.choose_tile
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(matmul, "choose_tile", lambda *args: change(choose(*args)))
        return symbol.bind(arrays).run({name: arrays[name] for name in fed})[0]


def either_way(symbol, fed=(), **arrays):
    skipping = run_with(lambda tile: tile, symbol, fed, **arrays)
    plain = run_with(lambda tile: tile._replace(bands=None), symbol, fed, **arrays)
    np.testing.assert_array_equal(skipping, plain)
    assert (np.signbit(skipping) == np.signbit(plain))[~np.isnan(plain)].all()
    return skipping


@pytest.mark.parametrize(("density", "is_skipped"), [(0.0, True), (0.3, True), (0.9, False), (1.0, False)])
def test_zeros_are_skipped_only_where_there_are_many(density, is_skipped):
    def spoiled(tile):
        return tile._replace(
            kernel=Kernel("products.register_tile", "strips", "int32", *tile.kernel.key[3][1:])
        )

    a, b = sparse(48, 256, density=density), normal(256, 128, seed=1)
    result = run_with(spoiled, x @ w + bias, x=a, w=b, bias=b[0])
    assert np.allclose(result, a @ b + b[0], atol=1e-3) == is_skipped


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("rows", "depth", "columns"),
    [(2, 64, 128), (7, 63, 64), (50, 65, 192), (13, 33, 250), (301, 700, 384), (5, 31, 128), (24, 1, 128)],
)
def test_edges_of_chunks_and_bands(dtype, rows, depth, columns):
    a, b = sparse(rows, depth, dtype=dtype), normal(depth, columns, dtype=dtype, seed=1)
    for fed in ((), ["w"]):  # packed ahead, and packed or read in place by the run
        assert_close(either_way(x @ w, fed, x=a, w=b), a.astype(np.float64) @ b, terms=abs(a) @ abs(b))


def test_epilogues_and_groups():
    a, b, c, d = sparse(3, 40, 130), normal(3, 130, 128, seed=1), normal(128, seed=2), normal(3, 40, 128)
    total, terms = a.astype(np.float64) @ b + c + d, abs(a) @ abs(b) + abs(c) + abs(d)
    for function, expected in [(td.sym.relu, np.maximum(total, 0)), (td.sym.tanh, np.tanh(total))]:
        result = either_way(function(x @ w + bias + residual), x=a, w=b, bias=c, residual=d)
        assert_close(result, expected, terms=terms)


@pytest.mark.parametrize(("side", "stride", "groups"), [(1, 1, 1), (1, 2, 1), (3, 2, 1), (3, 2, 2)])
def test_convolutions(side, stride, groups):
    a, b = sparse(2, 80 * groups, 9, 11), normal(128 * groups, 80, side, side, seed=1)
    attrs = {"stride": stride, "padding": side // 2, "groups": groups}
    expected, terms = (
        td.graph.get("conv2d").reference(f(a), f(b), dilation=1, **attrs) for f in (np.positive, abs)
    )
    assert_close(either_way(td.sym.conv2d(x, w, **attrs), x=a, w=b), expected, terms=terms)


@pytest.mark.parametrize("special", [np.inf, -np.inf, np.nan])
def test_zero_times_a_weight_that_is_not_finite_is_nan(special):
    a, b = sparse(30, 150, density=0.1), normal(150, 256, seed=1)
    b[63, 5] = b[149, 255] = b[64, 130] = a[3, 70] = special
    with np.errstate(invalid="ignore"):
        expected = (a.astype(np.float64)[:, :, None] * b).sum(1)
    np.testing.assert_allclose(either_way(x @ w, x=a, w=b), expected, atol=1e-4)


def test_a_sum_that_underflows_has_one_sign():
    a, b = np.zeros((8, 128), np.float32), np.ones((128, 128), np.float32)
    a[:, 0], b[0] = 1e-30, -1e-30
    assert not either_way(x @ w + bias, x=a, w=b, bias=-np.zeros(128, np.float32)).view(np.int32).any()


def test_rows_of_very_different_densities():
    a, b = sparse(200, 300, density=np.linspace(0, 1.3, 200)[:, None]), normal(300, 128, seed=1)
    for rows in (a, a[::-1].copy()):
        assert_close(either_way(x @ w, x=rows, w=b), rows.astype(np.float64) @ b, terms=abs(rows) @ abs(b))
