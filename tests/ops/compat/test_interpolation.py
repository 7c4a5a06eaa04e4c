"""The kernels of grid sampling and RoiAlign, against their NumPy references, between guard pages."""

import itertools

import numpy as np
import pytest
from guard_pages import fence_working_memory, fenced_copy
from support import normal

import treadle as td
import treadle.ops  # fills the registry
from treadle.graph import apply, get
from treadle.sym import Variable

WILD = [np.nan, np.inf, -np.inf, 1e30, -1e30]


def check(op, x, places, **attrs):
    arrays = {"x": td.asarray(fenced_copy(x)), "places": td.asarray(fenced_copy(places))}
    executor = apply(op, Variable("x"), Variable("places"), **attrs).bind(arrays)
    assert all(step.kernel for step in executor._planner.bound.program.steps)
    with np.errstate(all="ignore"):
        expected = get(op).reference(x.astype(np.float64), places, **attrs).astype(x.dtype)
    tolerance = 2e-3 if x.dtype == np.float16 else 1e-5
    np.testing.assert_allclose(executor.run()[0], expected, tolerance, tolerance, strict=True)


@pytest.fixture(autouse=True, params=[True, False])
def guard_pages(request, monkeypatch):
    fence_working_memory(monkeypatch, request.param)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_grid_sample(mode, padding):
    cases = [((2, 1, 7), "f4"), ((2, 3, 5, 1), "f2"), ((1, 37, 6, 9), "f4"), ((2, 70, 3, 4, 5), "f8")]
    for (shape, dtype), align in itertools.product(cases, [False, True]):
        rank = len(shape) - 2
        grid = 1.5 * normal(shape[0], 40, *[3] * (rank - 1), rank)
        if rank == 1 and padding != "reflection":
            grid[0, : len(WILD), 0] = WILD
        check(
            "grid_sample", normal(*shape, dtype=dtype), grid, mode=mode, padding=padding, align_corners=align
        )


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_wild_points_are_reflected_to_some_pixel(mode):
    grid = np.float32([*itertools.product(WILD, repeat=2)]).reshape(1, 5, 5, 2)
    symbol = apply("grid_sample", *map(Variable, "xg"), mode=mode, padding="reflection", align_corners=False)
    (result,) = symbol.bind(x=np.ones((1, 3, 4, 5), np.float32), g=grid).run()
    assert np.isfinite(result).all()


ALIGN = {"size": (3, 4), "scale": 0.5, "groups": 1}


@pytest.mark.parametrize("samples", [0, 1, 3])
@pytest.mark.parametrize("aligned", [False, True])
def test_roi_align(samples, aligned):
    rng = np.random.default_rng(samples)
    regions = np.column_stack([rng.integers(-1, 2, 60), rng.uniform(-12, 45, (60, 4))]).astype(np.float32)
    regions[0] = 1, -9000, -9000, 9000, 9000
    for channels, dtype in [(1, "f4"), (45, "f4"), (5, "f8")]:
        x = normal(2, channels, 13, 17, dtype=dtype)
        check("mx_roi_align", x, regions.astype(dtype), samples=samples, aligned=aligned, **ALIGN)
        attrs = {"size": ALIGN["size"], "scale": ALIGN["scale"], "samples": samples, "aligned": aligned}
        check("roi_align_max", x - 3, regions[1:].astype(dtype), **attrs)  # mostly negative, so zeros matter
        x = normal(2, 12 * channels, 13, 17, dtype=dtype)
        check("mx_roi_align", x, regions.astype(dtype), groups=12, **attrs)


def test_half_precision_images_with_single_precision_regions():
    x, regions = normal(2, 3, 9, 9, dtype="f2"), np.float32([[1, 0.3, 2, 11, 9.5]])
    attrs = ALIGN | {"samples": 2, "aligned": True}
    (result,) = apply("mx_roi_align", *map(Variable, "xr"), **attrs).bind(x=x, r=regions).run()
    expected = get("mx_roi_align").reference(x.astype("f4"), regions, **attrs)
    np.testing.assert_allclose(result, expected, 1e-5, 1e-5, strict=True)


def test_groups_of_channels_must_match_the_bins():
    with pytest.raises(ValueError, match=r"one for each of \(3, 4\) bins, got 6"):
        check(
            "mx_roi_align", normal(1, 6, 5, 5), normal(1, 5), samples=1, aligned=True, **ALIGN | {"groups": 6}
        )


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("shape", [(2, 6, 7, 9), (1, 34, 1, 5)])
def test_mxnet_s_samplers(shape, dtype):
    x, grid = normal(*shape, dtype=dtype), normal(shape[0], 2, 5, 6, dtype=dtype)
    grid[0, 0, 0, : len(WILD)] = grid[0, 1, 1, : len(WILD)] = WILD
    check("mx_bilinear_sample", x, grid)
    offsets = np.rint(8 * normal(shape[0], 2 * 6 * 2, shape[2], (shape[3] + 1) // 2, dtype=dtype)) / 4
    offsets[0, : len(WILD), 0, 0] = WILD
    window = {"kernel": (3, 2), "stride": (1, 2), "padding": 1, "dilation": (1, 2)}
    check("mx_deformed_taps", x, offsets, groups=2, **window)


@pytest.mark.parametrize(
    ("region", "message"),
    [
        ([2, 0, 0, 1, 1], "one of 2 images"),
        ([np.nan, 0, 0, 1, 1], "one of 2 images"),
        ([0, 0, np.inf, 1, 1], "finite corners"),
        ([0, 0, 0, 1e9, 1], "at most 4096 samples"),
    ],
)
def test_a_bad_region_is_named(region, message):
    symbol = apply("mx_roi_align", *map(Variable, "xr"), samples=0, aligned=True, **ALIGN)
    with pytest.raises(ValueError, match=message):
        symbol.bind(x=normal(2, 3, 5, 5), r=np.float32([region])).run()
