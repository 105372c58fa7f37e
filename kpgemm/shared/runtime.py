"""What the runtime finds and does on this machine."""

from __future__ import annotations

import os
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kpgemm import _native
from kpgemm._native import cache_sizes, isa, routing_enabled
from kpgemm.shared.arrays import aligned_empty
from kpgemm.shared.format import Format

__all__ = ["cache_sizes", "isa", "routing_enabled"]


class Blocking(NamedTuple):
    """How one thread cuts x (m, k) @ w (k, n). It reads w once for each block of rows, x once for
    each block of columns, and writes y once for each block of depth."""

    rows: int
    depth: int
    columns: int
    tile_rows: int
    tile_columns: int
    kernel: str
    precision: str  # the arithmetic that runs: the format's own, or the next best
    gain: float  # roughly, over float32, where arithmetic is the limit


def library_dir() -> Path:
    # Beside the extension, since an editable install keeps the Python files elsewhere.
    return Path(_native.__file__).parent / "lib"


def include_dir() -> Path:
    return Path(_native.__file__).parent / "include"


def parse_flags(text: str) -> tuple[bool, list[str]]:
    """Whether this value of ANNC_FLAGS turns routing on, and the words that are ignored."""
    return _native.parse_flags(os.fsencode(text))


def blocking(format: Format, m: int) -> Blocking:
    found = _native.blocking(format.native, m)
    arithmetic, gain = found[6:]
    return Blocking(*found[:6], (arithmetic or "f32").rpartition("+")[2], gain)


def attention_gain(precision: str) -> float:
    """Roughly how much faster than float32 attention is on long sequences."""
    return _native.attention_gain(Format("kn16", 16, 16, precision).native)


def measure_fma_peak() -> float:
    """One core's float32 FLOP/s: the best of many short runs, since noise only slows them."""
    return max(flops / seconds for flops, seconds in map(_native.time_fmas, [500_000] * 40))


def measure_bandwidth(nbytes: int) -> float:
    """The bytes a second at which one core reads a buffer of this size again and again."""
    values = aligned_empty(max(nbytes // 4096, 1) * 1024, np.dtype(np.float32))
    values[:] = 1
    rounds = max((32 << 20) // values.nbytes, 1)
    return rounds * values.nbytes / min(_native.time_reads(values, rounds) for _ in range(8))
