"""The kernel of Fourier transforms, against NumPy's in float64."""

import numpy as np
import pytest
from guard_pages import fence_working_memory, fenced_copy
from support import assert_same, normal

from treadle.graph import apply
from treadle.sym import Variable

# Each radix, the largest one, and then a convolution, two stages, and a convolution in two stages.
LENGTHS = [1, 2, 3, 4, 5, 6, 14, 16, 45, 77, 254, 400, 131, 262, 2048, 4096, 4100, 6561, 2053, 4106]
KINDS = {"real": (1, False, False), "complex": (2, False, False), "onesided": (1, False, True)}
KINDS |= {"inverse": (2, True, False), "inverse of real": (1, True, False), "to real": (2, True, True)}


def fourier(x, axis=1, length=None, inverse=False, onesided=False):
    return apply("fourier", x, axis=axis, length=length, inverse=inverse, onesided=onesided)


def check(result, x, axis=1, length=None, inverse=False, onesided=False):
    wide = x.astype(np.float64)
    signal = wide[..., 0] + 1j * wide[..., 1] if x.shape[-1] == 2 else wide[..., 0]
    y = getattr(np.fft, "i" * inverse + "r" * onesided + "fft")(signal, length, axis)
    expected = y[..., None] if inverse and onesided else np.stack([y.real, y.imag], -1)
    assert (result.dtype, result.shape) == (x.dtype, expected.shape)
    assert abs(result - expected).max() <= 8 * np.finfo(x.dtype).eps * abs(expected).max()


def run(x, *args, **attrs):
    executor = fourier(Variable("x"), *args, **attrs).bind(x=x)
    assert all(step.kernel for step in executor._planner.bound.program.steps)
    return executor.run(x=x)[0]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("kind", KINDS)
def test_every_method_at_its_length_and_with_fewer_or_more_samples(kind, dtype, monkeypatch):
    fence_working_memory(monkeypatch, dtype == "float32")
    parts, *flags = KINDS[kind]
    for length in LENGTHS:
        for signals, given in [(19, length), (1, length // 3 + 1), (3, length + 5)]:
            x = fenced_copy(normal(signals, given, parts, dtype=dtype))
            check(run(x, 1, length, *flags), x, 1, length, *flags)


def test_a_stage_that_needs_two_stages_itself():
    x = normal(2, 47**3, 2)
    check(run(x), x)


@pytest.mark.parametrize("inverse", [False, True])
@pytest.mark.parametrize("length", [1, 2, 7, 12, 400, 131, 262, 4100, 4106])
def test_the_real_bins_of_a_real_signal_have_an_imaginary_part_of_plus_zero(length, inverse):
    for onesided in {False, not inverse}:
        y = run(normal(9, length, 1), inverse=inverse, onesided=onesided)
        parts = y[:, [0] if length % 2 else [0, length // 2], 1]
        assert not parts.any() and not np.signbit(parts).any()


def test_the_inverse_to_a_real_signal_does_not_read_the_imaginary_parts_of_real_bins():
    x = normal(2, 5, 2)
    y = run(x, inverse=True, onesided=True)
    x[:, [0, 4], 1] = np.nan
    assert_same(run(x, inverse=True, onesided=True), y)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_any_axis_and_layout(axis, dtype):
    whole = normal(6, 10, 21, 2, dtype=dtype)
    for x in (whole, np.asfortranarray(whole), whole[::-1, ::2, 1:, ::-1], whole[..., 1:]):
        check(run(x, axis), x, axis)
        check(run(x, axis, 4100), x, axis, 4100)
    check(run(whole[0, 0], 0), whole[0, 0], 0)


def test_nothing_to_transform():
    assert run(normal(0, 8, 2)).shape == (0, 8, 2)
    assert_same(run(normal(2, 0, 2), length=3), np.zeros((2, 3, 2), "f4"))


@pytest.mark.parametrize("length", [60, 131, 4100])
def test_a_signal_has_the_same_bits_among_any_others_and_one_plan_serves_them(length):
    x = normal(150, length, 2)
    x[1] = np.nan
    executor = fourier(Variable("x")).bind(x=x)
    (whole,) = executor.run()
    for count in (2, 3, 8, 17, 40, 77, 1):
        assert_same(executor.run(x=x[-count:])[0], whole[-count:])
    assert executor.statistics().lowerings <= 4


@pytest.mark.parametrize("windowed", [False, True])
@pytest.mark.parametrize("parts", [1, 2])
def test_frames_of_signals_of_any_length_share_a_plan(parts, windowed, monkeypatch):
    fence_working_memory(monkeypatch, True)
    window = normal(20) if windowed else None
    cut = apply("frames", Variable("x"), window, step=7, length=20)
    executor = fourier(cut, 2, onesided=parts == 1).bind(x=normal(2, 50, parts))
    for batch, samples in [(3, 90), (2, 55), (5, 333), (4, 1000), (7, 69), (1, 20), (3, 26), (1, 300)]:
        if samples == 20:
            assert executor.statistics().lowerings <= 3
        x = fenced_copy(normal(batch, samples, parts))
        expected = np.stack([x[:, start : start + 20] for start in range(0, samples - 19, 7)], 1)
        check(
            executor.run(x=x)[0], expected * window[:, None] if windowed else expected, 2, onesided=parts == 1
        )


@pytest.mark.parametrize(
    ("attrs", "message"),
    [({"step": 0, "length": 4}, "the step"), ({"step": 1, "length": 9}, "at most 8 samples, got 9")],
)
def test_frames_that_do_not_fit_are_refused(attrs, message):
    with pytest.raises(ValueError, match=message):
        apply("frames", normal(1, 8), **attrs)


def test_a_step_beyond_the_signal_leaves_one_frame():
    x = normal(2, 8)
    assert_same(apply("frames", x, step=2**62, length=4), x[:, None, :4, None])
