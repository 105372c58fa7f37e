"""Which weights each lossy precision holds well.

A row of small weights may belong to a large feature, and a column of them is a whole output, so
each row and column is judged by itself.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kpgemm.shared.format import Format


class _Range(NamedTuple):
    holder: str  # for the reason
    overflow: float  # no magnitude may reach this
    least_peak: float = 0  # of a row or a column that is not all zero
    least_share: float = 0  # of the largest magnitude, that such a row must reach
    takes_zero_rows: bool = True
    least_side: int = 0  # a smaller weight runs in float32, so its rows may differ at will


_BFLOAT16 = _Range("bfloat16", (2 - 2.0**-8) * 2.0**127, 2.0**-120)
_LIMITS = {
    # Its error follows the size of all of x times that of all the weights, whichever of them meet.
    "f32-fast": _Range(
        "f32-fast", 2.0**40, least_share=2.0**-9, takes_zero_rows=False, least_side=256
    ),
    "f16-weights": _Range("float16", 65520.0, 2.0**-13),  # below that, values are subnormal
    "bf16-weights": _BFLOAT16,
    "bf16": _BFLOAT16,
    "int8": _Range("int8", 2.0**80, 2.0**-100, 2.0**-50),
    "int16": _Range("int16", 2.0**80, 2.0**-100, 2.0**-50),
}


def without_dead(w: NDArray[np.float32]) -> NDArray[np.float32]:
    """The filter with zeros for weights under 2⁻⁵⁰ of its largest.

    Weight decay leaves many trained networks with such channels. They add nothing to the outputs,
    but their subnormal products can make a layer a hundred times slower.
    """
    sizes = np.abs(w)
    largest = sizes.max(initial=0)
    return np.where(sizes < largest * 2.0**-50, np.float32(0), w) if largest < np.inf else w


def to_storing(w: NDArray[Any], stored: Format) -> str | None:
    """The objection to a format. In a stored form, all the taps of a channel count as one row."""
    w = without_dead(w) if stored.drops_dead else w
    if form := stored.form:
        w = np.abs(w).reshape(form.taps, -1, stored.n).max(axis=0) * np.float64(form.growth)
    return objection(w, stored.precision)


def objection(w: NDArray[np.floating], precision: str) -> str | None:
    """Why a precision would lose the accuracy of a (..., k, n) weight, if it would."""
    limits = _LIMITS.get(precision)
    if limits is None or w.size == 0:
        return None
    rows, columns = (np.maximum(w.max(axis), -w.min(axis)).astype(np.float64) for axis in (-1, -2))
    largest = rows.max()
    if not largest < limits.overflow:
        return f"its weight reaches {largest:.3g}, which overflows {limits.holder}"
    too_small = f"too small for {limits.holder} to hold well"
    if 0 < largest < limits.least_peak:
        return f"its weight is at most {largest:.3g}, {too_small}"
    for name, peaks in (("row", rows), ("column", columns)):
        if (least := peaks.min(where=peaks > 0, initial=np.inf)) < limits.least_peak:
            return f"a {name} of its weight is at most {least:.3g}, {too_small}"
    least = rows.min(where=rows > 0 if limits.takes_zero_rows else True, initial=np.inf)
    if least < limits.least_share * largest and min(w.shape[-2:]) >= limits.least_side:
        return f"a row of its weight is {least / largest:.1g} of the largest value, {too_small}"
    return None
