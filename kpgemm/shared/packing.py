"""Packs and unpacks flat arrays, for any format."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kpgemm import _native
from kpgemm.shared.arrays import aligned_empty, as_float32
from kpgemm.shared.format import Format
from kpgemm.shared.limits import without_dead


def pack(w: ArrayLike, format: Format) -> NDArray[Any]:
    """OverflowError if the precision cannot hold a weight."""
    w = as_float32(w, "the weight")
    if w.shape != format.shape:
        raise ValueError(f"the weight has shape {w.shape}, not {format.shape}")
    w = without_dead(w) if format.drops_dead else w
    if format.form:
        return pack(format.form.arrange(w), format.matrices)
    flat = aligned_empty(format.size, format.dtype)
    for index, packed in zip(np.ndindex(format.stack), _matrices(flat, format), strict=True):
        _native.pack(format.native, w[index], packed)
    return flat


def unpack(flat: NDArray[Any], format: Format) -> NDArray[np.float32]:
    """The plain float32 weight. A bfloat16 one may come as any 2-byte type."""
    if flat.shape != (format.size,) or flat.itemsize != format.dtype.itemsize:
        raise ValueError(f"the packed weight must be {format.size} {format.element} values")
    if format.form:
        return format.form.restore(unpack(flat, format.matrices), format.n)
    flat = np.require(flat.view(format.dtype), requirements=["ALIGNED", "C"])
    w = np.empty(format.shape, np.float32)
    for index, packed in zip(np.ndindex(format.stack), _matrices(flat, format), strict=True):
        _native.unpack(format.native, packed, w[index])
    return w


def _matrices(flat: NDArray[Any], format: Format) -> NDArray[Any]:
    return flat.reshape(math.prod(format.stack), format.matrix_size)
