import numpy as np
import pytest
from gemm.arrays import normal, pack_regardless
from numpy.testing import assert_allclose, assert_array_equal

import kpgemm

BOUNDS = {"f32-fast": 1e-5, "f16-weights": 1e-3, "bf16-weights": 1e-2, "bf16": 1e-2}


def fast(w):
    return pack_regardless(w, "f32-fast")


def error_in_norm(got, x, w, axis=None):
    want = x.astype(float) @ w
    return np.max(np.linalg.norm(got - want, axis=axis) / np.linalg.norm(want, axis=axis))


@pytest.mark.parametrize("precision", BOUNDS)
@pytest.mark.parametrize(("m", "k", "n"), [(1, 767, 27), (5, 64, 333), (67, 4099, 301)])
def test_error_is_within_the_bound(precision, m, k, n):
    x, w = normal(m, k), normal(k, n) * np.float32(0.02)
    assert error_in_norm(x @ kpgemm.pack_rhs(w, precision=precision), x, w) < BOUNDS[precision]


@pytest.mark.parametrize("precision", ["f16-weights", "bf16-weights"])
def test_half_weights_keep_float32_arithmetic(precision):
    x, packed = normal(9, 300), kpgemm.pack_rhs(normal(300, 47), precision=precision)
    assert error_in_norm(x @ packed, x, kpgemm.unpack(packed)) < 1e-6


@pytest.mark.parametrize(
    "reshape",
    [
        pytest.param(lambda x, w: (x * np.logspace(-6, 6, 1000), w), id="features"),
        pytest.param(lambda x, w: (x * np.logspace(-15, 15, 64)[:, None], w), id="rows"),
        pytest.param(lambda x, w: (x, w * np.logspace(-4, 4, 300)), id="columns"),
        pytest.param(lambda x, w: (abs(x), w), id="positive-inputs"),
        pytest.param(lambda x, w: (x, abs(w)), id="positive-weights"),
        pytest.param(lambda x, w: (x, w * 1e-25), id="tiny-weights"),
        pytest.param(lambda x, w: (x, w * 1e25), id="huge-weights"),
    ],
)
def test_fast_holds_for_each_row_across_scales(reshape):
    x, w = (array.astype(np.float32) for array in reshape(normal(64, 1000), normal(1000, 300)))
    assert error_in_norm(x @ fast(w), x, w) < 1e-5
    assert error_in_norm(x @ fast(w), x, w, axis=1) < 1e-4


def test_fast_is_bounded_by_the_operands_norms_where_weights_undo_the_scales():
    scales = np.logspace(-3, 3, 1000, dtype=np.float32)
    x, w = normal(64, 1000) * scales, normal(1000, 300) / scales[:, None]
    error = np.linalg.norm(x @ fast(w) - x.astype(float) @ w)
    assert error < 1e-6 * np.linalg.norm(x) * np.linalg.norm(w)


@pytest.mark.parametrize("value", [0, np.nan, np.inf, -np.inf, 1e30, 1e-42])
def test_fast_leaves_extreme_rows_to_f32(value):
    x, w, bias = normal(64, 768), normal(768, 320), normal(320)
    x[5], x[41, 100] = value, value
    got, want = (kpgemm.matmul(x, p, bias) for p in (fast(w), kpgemm.pack_rhs(w)))
    assert_allclose(got[5], want[5], rtol=0, atol=1e-3 * value if value == 1e30 else 0)
    assert_allclose(np.delete(got, 5, 0), np.delete(want, 5, 0), rtol=1e-5, atol=1e-3)


def test_fast_overflows_where_f32_does():
    """Signs agree down each column, or the order of the sum would decide between inf and NaN."""
    x, w = normal(64, 768), abs(normal(768, 320)) * np.float32([1, -1, 1e-6, -1e-6] * 80)
    x[5] = 3e38
    got, want = x @ fast(w), x @ kpgemm.pack_rhs(w)
    assert np.isinf(want[5]).sum() == 160
    assert_allclose(got[5], want[5], rtol=1e-5)


def test_fast_leaves_weights_that_are_not_finite_to_f32():
    x, w = normal(64, 768), normal(768, 320)
    w[3, 7], w[9, 9] = np.inf, np.nan
    assert_array_equal(x @ fast(w), x @ kpgemm.pack_rhs(w, panel=16))


def test_fast_stores_the_weight_whole_and_its_terms_after():
    w = normal(8, 19)
    packed = fast(w)
    assert_array_equal(kpgemm.unpack(packed), w)
    assert_allclose(packed.data[w.size : -1], w[0] * w[1] + w[3] * w[4], atol=1e-6)
    assert_allclose(packed.data[-1], np.sqrt(np.mean(w**2)), rtol=1e-6)


@pytest.mark.parametrize(
    ("precision", "scale"),
    [("f16-weights", 3e-9), ("bf16", 1e-38), ("int8", 1e-20), ("int16", 1e-20), ("f32-fast", 1e-4)],
)
def test_a_weight_that_a_precision_holds_badly_stays_float32(precision, scale):
    w = normal(256, 256)
    w[5] *= scale
    with pytest.warns(RuntimeWarning, match=f"kept in f32, not {precision}: a row .* too small"):
        packed = kpgemm.pack_rhs(w, precision=precision)
    assert (packed.precision, packed.layout) == ("f32", "kn4")
    assert_array_equal(np.eye(256, dtype=np.float32)[5] @ packed, w[5])
