"""Arrays in the form that the C code reads."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

CACHE_LINE = 64


def aligned_empty(size: int, dtype: np.dtype[Any]) -> NDArray[Any]:
    """A flat array that starts on a cache line, so that no vector load straddles two."""
    nbytes = size * dtype.itemsize
    raw = np.empty(nbytes + CACHE_LINE, np.uint8)
    start = -raw.ctypes.data % CACHE_LINE
    return raw[start : start + nbytes].view(dtype)


def as_float32(values: ArrayLike, what: str, *, dense: bool = False) -> NDArray[np.float32]:
    """An aligned float32 array; other types are accepted only where that loses nothing."""
    if isinstance(values, np.ma.MaskedArray):
        raise TypeError(f"{what} is a masked array; fill it first")
    array = np.asarray(values)
    if not np.can_cast(array.dtype, np.float32):
        raise TypeError(
            f"{what} must be float32, not {array.dtype}; convert it with .astype(numpy.float32)"
        )
    return np.require(array, np.float32, ["ALIGNED", "C"] if dense else ["ALIGNED"])
