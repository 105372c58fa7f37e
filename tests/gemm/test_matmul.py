"""Products on the chosen instruction set. test_environment.py runs this file on the others."""

import math
import tracemalloc

import numpy as np
import pytest
from gemm.arrays import PACKERS, guarded, multiply, normal, small_integers
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import kpgemm

layouts = pytest.mark.parametrize("layout", PACKERS)
ACTIVATIONS = {
    None: lambda y: y,
    "relu": lambda y: np.maximum(y, 0),
    "gelu": lambda y: y * np.vectorize(math.erfc, otypes=[float])(-y / 2**0.5) / 2,
    "gelu-tanh": lambda y: y * (1 + np.tanh((2 / np.pi) ** 0.5 * (y + 0.044715 * y**3))) / 2,
    "sigmoid": lambda y: 1 / (1 + np.exp(-y)),
    "tanh": np.tanh,
    "silu": lambda y: y / (1 + np.exp(-y)),
}


@layouts
@pytest.mark.parametrize("k", [0, 1, 3, 33])
def test_every_edge_is_exact_and_in_bounds(layout, k):
    for n in (0, 1, 2, 3, 7, 15, 16, 17, 31, 49, 65, 79):
        w, bias = small_integers(k, n), small_integers(n)
        packed = PACKERS[layout](w)
        packed = kpgemm.PackedMatrix(guarded(packed.data), packed._format)
        for m in range(28):
            x = small_integers(m, k)
            want = np.maximum(x @ w + bias, 0)
            if layout == "k4m4":
                operands, want = (packed, guarded(x.T)), want.T
            else:
                operands = (guarded(x), packed)
            out = guarded(np.full_like(want, np.nan))
            assert kpgemm.matmul(*operands, guarded(bias), "relu", out) is out
            assert_array_equal(out, want)


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(
    st.sampled_from(list(PACKERS)),
    st.integers(0, 140),
    st.integers(0, 2500),
    st.integers(0, 300),
    st.sampled_from(list(ACTIVATIONS)),
)
def test_agrees_with_float64(layout, m, k, n, activation):
    x, w, bias = normal(m, k), normal(k, n) / np.float32(max(k, 1) ** 0.5), normal(n)
    got = multiply(x, PACKERS[layout](w), bias=bias, activation=activation)
    assert got.dtype == np.float32
    assert_allclose(got, ACTIVATIONS[activation](x.astype(float) @ w + bias), rtol=0, atol=2e-5)


@layouts
@pytest.mark.parametrize("m", [1, 5, 12, 31])
@pytest.mark.parametrize("activation", [None, "relu"])
def test_nan_and_infinity_propagate(layout, m, activation):
    x, w = small_integers(m, 35), small_integers(35, 71)
    x[-1, -1], x[0, 2], w[-1, -1], w[3, 5], w[0, 66] = np.inf, -np.inf, np.nan, np.inf, -np.inf
    with np.errstate(invalid="ignore"):
        want = ACTIVATIONS[activation]((x[:, :, None] * w).sum(axis=1))
    assert_array_equal(multiply(x, PACKERS[layout](w), activation=activation), want)


@pytest.mark.parametrize("batch", [(), (3,), (2, 0, 3), (2, 1, 3)])
def test_ranks_follow_numpy(batch):
    w = small_integers(5, 7)
    right, left = small_integers(*batch, 5), small_integers(*batch[:-1], 7, *batch[-1:])
    assert_array_equal(right @ kpgemm.pack_rhs(w), right @ w, strict=True)
    assert_array_equal(kpgemm.pack_lhs(w) @ left, w @ left, strict=True)


def test_awkward_arrays_give_the_same_result():
    x, w, bias = small_integers(6, 9), small_integers(9, 11), small_integers(11)
    packed = kpgemm.pack_rhs(w)
    unaligned = np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1).reshape(x.shape)
    sparse = np.repeat(x, 2, axis=1)[:, ::2]
    others = [x.astype(dtype) for dtype in (">f4", np.dtype(">f4").newbyteorder(), "f2", "i1")]
    for same in (np.asfortranarray(x), unaligned, sparse, x[::-1].copy()[::-1], *others):
        assert_array_equal(kpgemm.matmul(same, packed, bias), x @ w + bias, strict=True)
    for same in (bias[None], np.repeat(bias, 2)[::2], bias.astype(np.float16)):
        assert_array_equal(kpgemm.matmul(x, packed, same), x @ w + bias)
    out = np.zeros((6, 22), np.float32)
    kpgemm.matmul(x, packed, out=out[:, ::2])
    assert_array_equal(out[:, ::2], x @ w)
    assert not out[:, 1::2].any()


def test_out_may_overlap_an_input():
    x, w = small_integers(40, 64), small_integers(64, 64)
    packed, want = kpgemm.pack_rhs(w), x @ w + x[1]
    assert_array_equal(kpgemm.matmul(x, packed, bias=x[1], out=x), want)
    memory = small_integers(41, 64)
    want = memory[:-1] @ w
    assert_array_equal(kpgemm.matmul(memory[:-1], packed, out=memory[1:]), want)


def test_no_array_is_copied():
    packed, x, out = kpgemm.pack_rhs(normal(512, 512)), normal(64, 512), normal(64, 512)
    tracemalloc.start()
    kpgemm.matmul(x, packed, out=out)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 4096
    packed.data[:] = 0
    assert not (x @ packed).any()


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    ("x", "options", "error", "words"),
    [
        (np.ones((2, 3)), {}, TypeError, "input must be float32, not float64"),
        (np.ones((2, 3), np.int32), {}, TypeError, "not int32"),
        (np.ma.masked_less(normal(2, 3), 0), {}, TypeError, "masked"),
        (normal(2, 4), {}, ValueError, "inner size is 4, but the weight's is 3"),
        (np.float32(1), {}, ValueError, "too few axes"),
        (normal(2, 3), {"bias": normal(4)}, ValueError, r"bias must have shape \(5,\)"),
        (normal(2, 3), {"bias": normal(2, 5)}, ValueError, r"bias must have shape \(5,\)"),
        (normal(2, 3), {"bias": np.ma.masked_less(normal(5), 0)}, TypeError, "masked"),
        (normal(2, 3), {"activation": "elu"}, ValueError, "activation must be one of"),
        (normal(2, 3), {"out": normal(5, 2)}, ValueError, r"out must have shape \(2, 5\)"),
        (normal(2, 3), {"out": np.ones((2, 5))}, TypeError, "out must be a float32"),
        (normal(2, 3), {"out": read_only(normal(2, 5))}, ValueError, "read-only"),
        (normal(2, 3), {"threads": 0}, ValueError, "positive integer"),
    ],
)
def test_bad_arguments_are_named(x, options, error, words):
    with pytest.raises(error, match=words):
        kpgemm.matmul(x, kpgemm.pack_rhs(normal(3, 5)), **options)


def test_an_operand_on_the_wrong_side_is_refused():
    w = normal(3, 3)
    for a, b in ((kpgemm.pack_rhs(w), w), (w, kpgemm.pack_lhs(w)), (w, w)):
        with pytest.raises(TypeError, match="matmul takes"):
            kpgemm.matmul(a, b)
