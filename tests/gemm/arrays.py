"""Test data, and the instruction sets that this CPU has."""

import ctypes
import mmap
import platform
from pathlib import Path

import numpy as np

import kpgemm
from kpgemm import _native
from kpgemm.shared import packing
from kpgemm.shared.format import Format
from kpgemm.shared.ops.tags import compiled

PACKERS = {
    "kn4": kpgemm.pack_rhs,
    "kn16": lambda w: kpgemm.pack_rhs(w, panel=16),
    "k4m4": lambda w: kpgemm.pack_lhs(w.T),
}


def machine_isas():
    """Best first, from the kernel's word and not from ours."""
    if platform.machine() == "aarch64":
        return ["neon", "portable"]
    flags = set(Path("/proc/cpuinfo").read_text().split())
    needs = {"avx512": {"avx512f", "avx512bw"}, "avx2": {"avx2", "fma", "f16c"}, "portable": set()}
    return [isa for isa, needed in needs.items() if needed <= flags]


def small_integers(*shape):
    return np.random.default_rng(shape).integers(-3, 4, shape).astype(np.float32)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def multiply(x, packed, **options):
    """x @ w for the `w` given to any of PACKERS."""
    if packed.layout == "k4m4":
        return kpgemm.matmul(packed, np.ascontiguousarray(x.T), **options).T
    return kpgemm.matmul(x, packed, **options)


def guarded(array):
    """A copy that ends where a page begins that faults."""
    usable = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, usable + mmap.PAGESIZE), np.uint8)
    guard = ctypes.c_void_p(memory.ctypes.data + usable)
    assert ctypes.CDLL(None).mprotect(guard, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    copy = memory[usable - array.nbytes : usable].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def assert_in_bounds(op, inputs, wanted, tolerance):
    """Runs the op with a guard page after each input and the first output, and checks them all."""
    y = guarded(np.full(wanted[0].shape, np.nan, np.float32))
    got = _native.run(compiled(op.tags), y, 1, *map(guarded, inputs))
    for each, expected in zip(got if len(op.outputs) > 1 else [got], wanted, strict=True):
        np.testing.assert_allclose(each, expected, rtol=0, atol=tolerance)


def pack_regardless(w, precision):
    """As pack_rhs, but a weight that the precision holds badly does not stay float32."""
    format = Format("kn16", *w.shape, precision)
    return kpgemm.PackedMatrix(packing.pack(w, format), format)
