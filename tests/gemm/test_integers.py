"""What the integer modes promise. tests/c/test_staged.c has every kernel at every edge."""

import pickle

import numpy as np
import pytest
from gemm.arrays import machine_isas, normal
from numpy.testing import assert_allclose, assert_array_equal
from support import parse_trace, python

import kpgemm

BOUNDS = {"int8": 3e-2, "int16": 3e-3}
each_mode = pytest.mark.parametrize("precision", BOUNDS)


def worst_row(x, w, precision):
    x, w = x.astype(np.float32), w.astype(np.float32)
    got, want = x @ kpgemm.pack_rhs(w, precision=precision), x.astype(float) @ w
    return (np.linalg.norm(got - want, axis=1) / np.linalg.norm(want, axis=1)).max()


def with_outliers(x, w):
    x[:, [3, 500, -1]] *= 80
    return x, w


SIX_ORDERS = np.random.default_rng(0).permutation(np.logspace(-3, 3, 1000))


@each_mode
@pytest.mark.parametrize(
    "reshape",
    [
        pytest.param(lambda x, w: (x, w), id="plain"),
        pytest.param(with_outliers, id="outliers"),
        pytest.param(lambda x, w: (x * SIX_ORDERS, w / SIX_ORDERS[:, None]), id="features"),
        pytest.param(lambda x, w: (x * np.logspace(-33, 33, 64)[:, None], w), id="rows"),
        pytest.param(lambda x, w: (x, w * np.logspace(-4, 4, 300)), id="columns"),
        pytest.param(lambda x, w: (abs(x), abs(w)), id="positive"),
        pytest.param(lambda x, w: (x, w * 1e-25), id="tiny-weights"),
        pytest.param(lambda x, w: (x, w * 1e20), id="huge-weights"),
    ],
)
def test_each_row_is_within_the_bound(precision, reshape):
    assert worst_row(*reshape(normal(64, 1000), normal(1000, 300)), precision) < BOUNDS[precision]


@pytest.mark.parametrize("k", [80, 400, 416, 592, 992, 2064])
def test_large_features_in_a_short_last_block(k):
    x = normal(64, k)
    x[:, -3:] *= 80
    assert worst_row(x, normal(k, 200), "int8") < BOUNDS["int8"]


@each_mode
def test_gelu_is_within_its_bound(precision):
    x = np.float32([*np.linspace(-12, 12, 5000), -3e38, 3e38, np.inf, np.nan])
    zeros = np.zeros((1, x.size), np.float32)
    got, want = (
        kpgemm.matmul(zeros[:, :1], kpgemm.pack_rhs(zeros, precision=mode), x, "gelu")
        for mode in (precision, "f32")
    )
    assert_allclose(got, want, rtol=2e-7, atol=1e-6)


@each_mode
@pytest.mark.parametrize("k", [1, 63, 4096, 4097, 9000, 300_000])
@pytest.mark.parametrize("values", [normal, lambda *shape: np.ones(shape)])
def test_no_sum_overflows_at_any_depth(precision, k, values):
    assert worst_row(values(2, k), values(k, 32), precision) < BOUNDS[precision]


@each_mode
@pytest.mark.parametrize("tiny", [3e-9, 0])
def test_a_large_feature_with_tiny_weights_harms_nothing(precision, tiny):
    x, w = normal(4, 64), normal(64, 32)
    x[:, 5], w[5] = 2e9, w[5] * tiny
    assert worst_row(x, w, precision) < BOUNDS[precision]


@each_mode
def test_a_row_does_not_depend_on_its_batch_or_the_threads(precision):
    x, packed = normal(300, 500), kpgemm.pack_rhs(normal(500, 333), precision=precision)
    bias = normal(333)
    x[7], x[8, 3], x[9, 499], x[10] = 0, np.nan, np.inf, 1e20
    y = kpgemm.matmul(x, packed, bias, threads=2)
    assert_array_equal(y, [kpgemm.matmul(row, packed, bias, threads=1) for row in x])
    assert_array_equal(y[7], bias)
    assert not np.isfinite(y[8:10]).any()
    assert np.isfinite(np.delete(y, [8, 9], 0)).all()


def test_int8_has_the_same_bits_on_every_instruction_set():
    script = """if True:
        import hashlib, numpy as np, kpgemm
        random = np.random.default_rng(1).standard_normal
        x, w = random((41, 5000), np.float32), random((5000, 70), np.float32) / 70
        y = kpgemm.matmul(x, kpgemm.pack_rhs(w, precision="int8"), w[0], "gelu")
        print(hashlib.sha256(y).hexdigest())
    """
    digests = set()
    for isa in machine_isas():
        result = python("-c", script, env={"KPGEMM_ISA": isa, "KPGEMM_VERBOSE": "1"})
        (call,) = parse_trace(result.stderr)
        assert call.isa in (f"{isa}+int8", f"{isa}+amx+int8")
        digests.add(result.stdout)
    assert len(digests) == 1


@pytest.mark.parametrize(("precision", "share"), [("int8", 0.26), ("int16", 0.51)])
def test_the_weight_is_small_and_comes_back(precision, share):
    w = normal(768, 500)
    packed = pickle.loads(pickle.dumps(kpgemm.pack_rhs(w, precision=precision)))
    assert packed.data.nbytes < share * w.nbytes * 512 / 500
    assert np.linalg.norm(kpgemm.unpack(packed) - w) < BOUNDS[precision] / 3 * np.linalg.norm(w)
    assert_array_equal(kpgemm.pack_rhs(np.asfortranarray(w), precision=precision).data, packed.data)


@each_mode
@pytest.mark.parametrize("shape", [(0, 5), (5, 0), (0, 0)])
def test_empty_weights(precision, shape):
    packed = kpgemm.pack_rhs(np.zeros(shape, np.float32), precision=precision)
    assert_array_equal(normal(3, shape[0]) @ packed, np.zeros((3, shape[1])))
    assert kpgemm.unpack(packed).shape == shape


@each_mode
@pytest.mark.parametrize("value", [np.nan, np.inf, 1e30])
def test_a_weight_that_it_cannot_hold_is_refused(precision, value):
    w = normal(20, 20)
    w[19, 19] = value
    with pytest.raises(OverflowError, match="too large for this precision, or not finite"):
        kpgemm.pack_rhs(w, precision=precision)
