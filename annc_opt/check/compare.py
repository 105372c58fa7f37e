"""How far one output lies from another."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

# Attention and logit masks are this large or more. They must not set the scale of an output.
_MASK_MAGNITUDE = 1e4


@dataclass(frozen=True)
class Difference:
    """For numbers, the largest difference and the largest value; for labels, ids and text, how
    many differ and how many there are."""

    amount: float = 0.0
    scale: float = 0.0
    compared: int = 0  # values that are not NaN or infinite
    resolution: float = 0.0  # the relative step of the output's own type
    is_count: bool = False
    fault: str | None = None  # a mismatch that no tolerance excuses

    @property
    def relative(self) -> float:
        if self.fault or (self.amount and not self.scale):
            return math.inf
        return self.amount / self.scale if self.amount else 0.0

    def is_within(self, rtol: float, atol: float) -> bool:
        return not self.fault and self.amount <= rtol * self.scale + (0 if self.is_count else atol)

    def joined(self, other: Difference) -> Difference:
        """Over several runs, so that one output that happens to be near zero raises no alarm."""
        is_count = self.is_count or other.is_count
        combine = math.fsum if is_count else max
        return Difference(
            combine((self.amount, other.amount)),
            combine((self.scale, other.scale)),
            self.compared + other.compared,
            max(self.resolution, other.resolution),
            is_count,
            self.fault or other.fault,
        )


def difference(expected: NDArray[Any], actual: NDArray[Any] | None) -> Difference:
    if actual is None:
        return Difference(fault="is missing")
    if (expected.shape, expected.dtype) != (actual.shape, actual.dtype):
        return Difference(fault=f"is {_type(actual)}, not {_type(expected)}")
    if expected.dtype.kind in "biuOSU":
        unequal = int(np.count_nonzero(expected != actual))
        return Difference(unequal, expected.size, expected.size, is_count=True)

    resolution = float(np.nextafter(*np.array([1, 2], expected.real.dtype))) - 1
    wide = np.complex128 if expected.dtype.kind == "c" else np.float64
    expected, actual = expected.astype(wide).ravel(), actual.astype(wide).ravel()
    finite = np.isfinite(expected) & np.isfinite(actual)
    if not np.array_equal(expected[~finite], actual[~finite], equal_nan=True):
        return Difference(fault="has NaN or infinity in other places")
    expected, actual = expected[finite], actual[finite]
    error, magnitude = np.abs(expected - actual), np.abs(expected)
    is_mask = (magnitude >= _MASK_MAGNITUDE) & (error == 0)
    scale = magnitude.max(initial=0, where=~is_mask)
    return Difference(float(error.max(initial=0)), float(scale), expected.size, resolution)


def is_finite(array: NDArray[Any]) -> bool:
    return array.dtype.kind not in "fc" or bool(np.isfinite(array).all())


def _type(array: NDArray[Any]) -> str:
    return f"{array.dtype.name}{list(array.shape)}"
