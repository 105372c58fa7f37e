import ctypes
import pickle

import ml_dtypes
import numpy as np
import pytest
import threadpoolctl
from gemm.arrays import PACKERS, normal, pack_regardless
from numpy.testing import assert_array_equal

import kpgemm
from kpgemm.shared import packing
from kpgemm.shared.format import Format

SHAPES = [(k, n) for k in (1, 2, 3, 4, 7, 16, 33) for n in (*range(1, 36), 64, 95)]


@pytest.fixture(scope="module")
def openblas():
    for library in threadpoolctl.threadpool_info():
        loaded = ctypes.CDLL(library["filepath"])
        if hasattr(loaded, "sgemm_otcopy_HASWELL"):
            return loaded
    pytest.skip("this NumPy's OpenBLAS does not export its copy routines")


@pytest.mark.parametrize(
    ("layout", "routine"),
    [
        ("kn4", "sgemm_otcopy_HASWELL"),
        ("k4m4", "sgemm_otcopy_HASWELL"),
        ("kn16", "sgemm_itcopy_SANDYBRIDGE"),
    ],
)
def test_bytes_are_those_of_openblas(openblas, layout, routine):
    for k, n in SHAPES:
        w, theirs = normal(k, n), np.empty(k * n, np.float32)
        getattr(openblas, routine)(
            ctypes.c_long(k), ctypes.c_long(n), w.ctypes, ctypes.c_long(n), theirs.ctypes
        )
        assert PACKERS[layout](w).data.tobytes() == theirs.tobytes(), (k, n)


def test_left_layout_is_blocks_of_four_by_four():
    w = normal(8, 12)
    blocks = w.reshape(2, 4, 3, 4).transpose(0, 2, 3, 1)
    assert_array_equal(kpgemm.pack_lhs(w).data, blocks.ravel())


@pytest.mark.parametrize(("layout", "widths"), [("kn4", [4, 2, 1]), ("kn16", [16, 8, 2, 1])])
def test_panel_runs_describe_the_bytes(layout, widths):
    w = normal(5, 27)
    flat, runs = PACKERS[layout](w).data, Format(layout, 5, 27).panel_runs()
    assert [run.width for run in runs] == widths
    pieces = [np.hstack(flat[r.start : r.stop].reshape(r.panels, 5, r.width)) for r in runs]
    assert_array_equal(np.hstack(pieces), w)


@pytest.mark.parametrize("pack", [kpgemm.pack_rhs, kpgemm.pack_lhs, PACKERS["kn16"]])
@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (1, 1), (37, 27)])
def test_unpack_returns_every_bit(pack, shape):
    w = np.random.default_rng(0).integers(0, 2**32, shape, np.uint32).view(np.float32)
    packed = pack(w)
    assert packed.shape == shape
    assert packed.data.shape == (w.size,)
    assert kpgemm.unpack(packed).tobytes() == w.tobytes()


def test_any_strides_pack_alike():
    w = normal(19, 23)
    unaligned = np.frombuffer(b"\0" + w.tobytes(), np.float32, offset=1).reshape(w.shape)
    reversed_twice = w[::-1, ::-1].copy()[::-1, ::-1]
    sparse = np.repeat(w, 2, axis=1)[:, ::2]
    for same in (np.asfortranarray(w), unaligned, reversed_twice, sparse, w.astype(">f4")):
        assert_array_equal(kpgemm.pack_rhs(same).data, kpgemm.pack_rhs(w).data)


def test_a_stack_is_its_matrices_in_turn():
    w, stored = normal(2, 3, 5, 7), Format("kn4", 5, 7, stack=(2, 3))
    flat = packing.pack(w, stored)
    assert_array_equal(flat, np.hstack([kpgemm.pack_rhs(m).data for m in w.reshape(6, 5, 7)]))
    assert_array_equal(packing.unpack(flat, stored), w)


@pytest.mark.parametrize(
    ("precision", "dtype"), [("f16-weights", np.float16), ("bf16-weights", ml_dtypes.bfloat16)]
)
def test_halves_round_as_numpy_does(precision, dtype):
    with np.errstate(invalid="ignore"):
        every = np.arange(2**16, dtype=np.uint16).view(dtype).astype(np.float32)
    finite = np.sort(every[np.isfinite(every)])
    ties = (finite[:-1] / 2 + finite[1:] / 2).astype(np.float32)
    w = np.hstack([every, ties, np.nextafter(ties, -np.inf), np.nextafter(ties, np.inf)])[None]
    packed = pack_regardless(w, precision)
    assert packed.data.nbytes == w.nbytes // 2
    with np.errstate(invalid="ignore"):
        assert_array_equal(kpgemm.unpack(packed), w.astype(dtype).astype(np.float32))


def test_a_pickled_matrix_still_multiplies():
    w, x = normal(9, 21), normal(3, 9)
    packed = kpgemm.pack_rhs(w, precision="f16-weights")
    assert_array_equal(x @ pickle.loads(pickle.dumps(packed)), x @ packed)


@pytest.mark.parametrize(
    ("w", "options", "error", "words"),
    [
        (np.ones((2, 2)), {}, TypeError, "must be float32, not float64"),
        (np.ones(2, np.float32), {}, ValueError, "must be 2-D"),
        (normal(2, 2), {"panel": 8}, ValueError, "4 or 16"),
        (normal(2, 2), {"precision": "int4"}, ValueError, "precision must be one of"),
        (normal(2, 2) * 1e6, {"precision": "f16-weights"}, OverflowError, "too large"),
    ],
)
def test_bad_weights_are_named(w, options, error, words):
    with pytest.raises(error, match=words):
        kpgemm.pack_rhs(w, **options)
