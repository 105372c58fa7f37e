"""Pools, resizes, moments and formulas on NumPy arrays."""

import warnings

import numpy as np
import pytest
from gemm.arrays import guarded, normal
from gemm.convolutions import random_window, square, taps
from numpy.testing import assert_allclose, assert_array_equal

from kpgemm.shared import ops as tagged
from kpgemm.shared.ops.formula import Formula, Step
from kpgemm.shared.ops.moments import Moments
from kpgemm.shared.ops.pool import Pool
from kpgemm.shared.ops.resize import Resample, Resize
from kpgemm.shared.ops.window import Window


@pytest.mark.parametrize("seed", range(30))
def test_random_pool_agrees_with_numpy(seed):
    rng = np.random.default_rng(seed)
    window = random_window(rng, 1 + seed % 2)
    x = normal(2, *rng.integers(13, 30, window.rank).tolist(), int(rng.choice([1, 16, 37, 115])))
    for op, fill, reduce in [
        (Pool("max", window), -np.inf, np.max),
        (Pool("average", window), np.nan, np.nanmean),
        (Pool("average", window, counts_padding=True), 0, np.mean),
    ]:
        assert tagged.parse(op.tags) == op
        with warnings.catch_warnings(action="error"):
            expected = reduce(list(taps(x, window, fill)), axis=0)
        assert_allclose(tagged.run(op, guarded(x), threads=3), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("size", "padding", "counts_padding", "expected"),
    [
        (2, (0, 0), False, [1.5, 3.5, 5]),
        (2, (0, 0), True, [1.5, 3.5, 5]),
        (2, (1, 1), True, [0.5, 2.5, 4.5]),
        (3, (0, 1), True, [2, 4, 2.5]),
    ],
)
def test_last_window_may_hang_over_the_padding(size, padding, counts_padding, expected):
    op = Pool("average", Window((size,), (2,), (1,), padding), True, counts_padding)
    x = np.arange(1, 6, dtype=np.float32).reshape(1, 5, 1)
    assert_allclose(tagged.run(op, x).ravel(), expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("mode", "counts_window", "length", "expected"),
    [
        ("max", False, 4, [4]),
        ("average", False, 4, [2.5]),
        ("average", True, 4, [10 / 8]),
        ("average", True, 3, []),  # short by a whole stride
    ],
)
def test_only_window_may_be_larger_than_the_image(mode, counts_window, length, expected):
    op = Pool(mode, Window((8,), (5,), (1,), (0, 0)), counts_window=counts_window)
    x = np.arange(1, length + 1, dtype=np.float32).reshape(1, -1, 1)
    assert (tagged.parse(op.tags), op.version) == (op, 4 if counts_window else 3)
    assert_array_equal(tagged.run(op, guarded(x)).ravel(), expected)


def test_whole_windows_give_no_output_on_a_small_image():
    op = Pool("max", Window((8,), (5,), (1,), (0, 0)), whole_windows=True)
    assert (tagged.parse(op.tags), op.version) == (op, 4)
    assert tagged.run(op, normal(1, 4, 3)).shape == (1, 0, 3)


@pytest.mark.parametrize(("mode", "expected"), [("max", -np.inf), ("average", 0)])
def test_global_pool_of_an_empty_image(mode, expected):
    assert_array_equal(tagged.run(Pool(mode, None), normal(1, 0, 2)), [[[expected] * 2]])


@pytest.mark.parametrize("shape", [(3, 50, 21), (2, 7, 9, 130)])
@pytest.mark.parametrize(("mode", "reduce"), [("max", np.max), ("average", np.mean)])
def test_global_pool(shape, mode, reduce):
    x = normal(*shape)
    expected = reduce(x, axis=tuple(range(1, x.ndim - 1)), keepdims=True)
    assert_allclose(tagged.run(Pool(mode, None), guarded(x)), expected, atol=1e-6)


@pytest.mark.parametrize("place", range(4))
def test_largest_of_a_window_with_a_nan_is_nan(place):
    x = normal(1, 2, 2, 2)
    x[0, place // 2, place % 2, 0] = np.nan
    assert_array_equal(tagged.run(Pool("max", square(2, 2)), x).ravel(), x.max(axis=(0, 1, 2)))


def resized_axis(x, axis, scale, mode):
    size = x.shape[axis]
    if mode == "nearest":
        return x.repeat(scale, axis)
    centres = (np.arange(size * scale) + 0.5) / scale - 0.5
    places = centres if mode == "linear" else np.linspace(0, size - 1, size * scale)
    return np.apply_along_axis(lambda line: np.interp(places, np.arange(size), line), axis, x)


@pytest.mark.parametrize("mode", ["nearest", "linear", "linear-corners"])
@pytest.mark.parametrize(
    ("shape", "scales"),
    [((2, 5, 7, 19), (2, 2)), ((1, 1, 4, 16), (3, 1)), ((2, 9, 3), (4,)), ((1, 30, 9, 64), (2, 5))],
)
def test_resize_agrees_with_numpy(mode, shape, scales):
    op, x = Resize(mode, scales), normal(*shape)
    assert tagged.parse(op.tags) == op
    expected = x
    for axis, scale in enumerate(scales, 1):
        expected = resized_axis(expected, axis, scale, mode)
    assert_allclose(tagged.run(op, guarded(x), threads=3), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("op", "shape", "message"),
    [
        (Pool("max", square(2)), (1, 4, 4), "cannot take 3 axes"),
        (Pool("max", square(5, padding=(0, 0, 0, 0))), (1, 2, 8, 1), "too short"),
        (Pool("average", Window((3,), (3,), (1,), (0, 0)), False, True), (1, 2, 4), "again"),
        (Pool("median", None), (1, 2, 4), "damaged"),
        (Resize("nearest", (2, 2)), (1, 4, 4), "cannot take 3 axes"),
        (Resize("nearest", (2, 0)), (1, 4, 4, 1), "damaged"),
    ],
)
def test_bad_input_is_refused(op, shape, message):
    with pytest.raises(ValueError, match=message):
        tagged.run(op, normal(*shape))


LINEAR = Resample(1, "linear", "half_pixel")
SUM = Formula(2, (Step("add", (0, 1)),))


@pytest.mark.parametrize(
    ("op", "shapes", "message"),
    [
        (LINEAR, [(1, 0, 4), (0, 0, 3)], "empty image"),
        (LINEAR, [(1, 2, 4), (0, 3)], "needs sizes"),
        (Resample(1, "linear", "half_pixel", True), [(1, 2, 4), (0, 0, 3), (1,)], "needs sizes"),
        (Resample(3, "linear", "half_pixel"), [(1, 2, 2, 2, 4), (0, 0, 3, 3, 3)], "damaged"),
        (Moments(4, 3), [(1, 2, 4)], "damaged"),
        (Moments(4, 2), [(1, 2, 6)], "channels are 4"),
        (SUM, [(2, 3), (2, 4)], "do not broadcast"),
        (Formula(1, SUM.steps), [(2,)], "damaged"),  # a step reads its own result
        (Formula(2, SUM.steps * 17), [(2,), (2,)], "damaged"),
    ],
)
def test_ops_of_version_4_refuse_bad_input(op, shapes, message):
    with pytest.raises(ValueError, match=message):
        tagged.run(op, *(normal(*shape) for shape in shapes))


@pytest.mark.parametrize("scale", [0, -1, np.nan, np.inf, 1e-40])
def test_damaged_scales_read_nothing_outside_the_image(scale):
    op, x = Resample(1, "ceil", "asymmetric", scaled=True), guarded(normal(1, 3, 1))
    assert np.isin(tagged.run(op, x, normal(0, 0, 7), np.float32([1, 1, scale])), x).all()


def test_moments_do_not_depend_on_the_rest_of_the_batch():
    op, x = Moments(24, 3), normal(3, 70, 90, 24)
    assert_array_equal(tagged.run(op, x, threads=3)[1:2], tagged.run(op, x[1:2], threads=1))
