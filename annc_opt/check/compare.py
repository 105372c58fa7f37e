"""Measures how far an output lies from the original's, over all the runs of a check."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from annc_opt.check.limits import Limit

Array = NDArray[Any]
# An output of the original, and the other model's for the same inputs, if it has one.
Pair = tuple[Array, Array | None]

# Masks, such as -100 or -1e9 added to logits, are this many times the real values, and this large.
_MASK_GAP, _LEAST_MASK = 8, 64.0
# With fewer rows, the spread of a column is a matter of chance.
_LEAST_ROWS = 8


@dataclass(frozen=True)
class Difference:
    """The error of one output.

    For numbers, `amount` is the largest difference and `scale` the largest value, masks apart.
    For labels, ids and text, they are how many values differ and how many there are.
    """

    amount: float = 0.0
    scale: float = 0.0
    resolution: float = 0.0  # the relative step of the output's own type
    is_count: bool = False
    fault: str | None = None  # a mismatch that no tolerance excuses
    # The amount and scale of each group of masks. They must not set the scale of the others.
    masks: tuple[tuple[float, float], ...] = ()
    cosine_distance: float | None = None  # 1 - cosine, of all values as one vector
    # The root mean square of the differences and of the values, masks apart.
    mean_amount: float = 0.0
    mean_scale: float = 0.0

    @property
    def relative(self) -> float:
        if self.fault or (self.amount and not self.scale):
            return math.inf
        groups = ((self.amount, self.scale), *self.masks)
        return max(amount / scale if amount else 0.0 for amount, scale in groups)

    @property
    def in_norm(self) -> float:
        if self.mean_amount and not self.mean_scale:
            return math.inf
        return self.mean_amount and self.mean_amount / self.mean_scale

    def excess(self, limit: Limit) -> str | None:
        """Say how the output is past the limit, if it is."""
        if self.fault:
            return self.fault
        groups = ((self.amount, self.scale), *self.masks)
        margin = 0 if self.is_count else limit.atol
        if not all(amount <= limit.rtol * scale + margin for amount, scale in groups):
            return f"differs by {self.relative:.2g}, past the limit of {limit.rtol:g}"
        if limit.norm is not None and self.mean_amount > limit.norm * self.mean_scale + margin:
            return f"differs by {self.in_norm:.2g} in norm, past the limit of {limit.norm:.2g}"
        return None


def difference(*pairs: Pair) -> Difference:
    """Compare several runs as one, so that a run whose output is near zero raises no alarm."""
    for expected, actual in pairs:
        if actual is None:
            return Difference(fault="is missing")
        if (expected.shape, expected.dtype) != (actual.shape, actual.dtype):
            return Difference(fault=f"is {_type(actual)}, not {_type(expected)}")
    if not pairs:
        return Difference()
    expected, actual = (np.concatenate(side, axis=None) for side in zip(*pairs, strict=True))
    if expected.dtype.kind in "biuOSU":
        unequal = int(np.count_nonzero(expected != actual))
        return Difference(unequal, expected.size, is_count=True)
    return _numeric_difference(expected, actual)


def _numeric_difference(expected: Array, actual: Array) -> Difference:
    resolution = float(np.nextafter(*np.array([1, 2], expected.real.dtype))) - 1
    wide = np.complex128 if expected.dtype.kind == "c" else np.float64
    expected, actual = expected.astype(wide), actual.astype(wide)
    finite = np.isfinite(expected) & np.isfinite(actual)
    if not np.array_equal(expected[~finite], actual[~finite], equal_nan=True):
        return Difference(fault="has NaN or infinity in other places")

    expected, actual = expected[finite], actual[finite]
    error, magnitude = np.abs(expected - actual), np.abs(expected)
    edges = [0, *_mask_thresholds(expected), math.inf]
    plain, *masked = ((low <= magnitude) & (magnitude < high) for low, high in pairwise(edges))
    return Difference(
        amount=float(error.max(initial=0, where=plain)),
        scale=float(magnitude.max(initial=0, where=plain)),
        resolution=resolution,
        masks=tuple((float(error[each].max()), float(magnitude[each].max())) for each in masked),
        cosine_distance=_cosine_distance(expected[plain], actual[plain]),
        mean_amount=_root_mean_square(error[plain]),
        mean_scale=_root_mean_square(magnitude[plain]),
    )


def _root_mean_square(values: Array) -> float:
    with np.errstate(over="ignore"):
        return float(np.linalg.norm(values)) / math.sqrt(max(values.size, 1))


def _mask_thresholds(values: Array) -> Iterator[float]:
    """Yield the least magnitude of each group of masks, from the smallest up."""
    magnitudes = np.abs(values)
    large = np.sort(magnitudes[magnitudes >= _LEAST_MASK])
    below = np.concatenate([[magnitudes.max(initial=0, where=magnitudes < _LEAST_MASK)], large])
    for threshold in large[large / _MASK_GAP >= below[:-1]].tolist():
        others = magnitudes[magnitudes < threshold]
        signs_of_a_mask = [
            (values.real[magnitudes >= threshold] < 0).all(),
            threshold >= 100 * _LEAST_MASK,
            np.count_nonzero(others) >= 4,  # a gap above a value or two may be chance
        ]
        if others.size and np.count_nonzero(signs_of_a_mask) >= 2:
            yield threshold


def _cosine_distance(expected: Array, actual: Array) -> float | None:
    """Half the squared distance between the unit vectors, which is exact even near zero."""
    with np.errstate(over="ignore"):
        norms = np.linalg.norm(expected), np.linalg.norm(actual)
    if not all(0 < norm < math.inf for norm in norms):
        return None
    return float(np.linalg.norm(expected / norms[0] - actual / norms[1]) ** 2 / 2)


def why_uninformative(runs: Sequence[Array]) -> str | None:
    """Say why an output of the original would look the same with wrong weights, if it would."""
    values = np.concatenate(runs, axis=None)
    if not values.size:
        return "is empty"
    if values.dtype.kind in "OSU":
        return None
    numbers = values[np.isfinite(values)]
    if not numbers.size:
        return "is NaN or infinite throughout"
    if _is_uniform(numbers):
        return f"is {numbers[0]:g} throughout" if numbers.dtype.kind != "b" else "never changes"
    if values.dtype.kind == "f" and len(runs) > 1:
        rows = _as_rows(runs)
        if (rows == rows[0]).all():
            return "does not change with the inputs"
    return None


def is_blank(runs: Sequence[Array]) -> bool:
    """Whether an output is empty, or floats of one value, as when all its units are saturated."""
    values = np.concatenate(runs, axis=None)
    if values.dtype.kind != "f":
        return not values.size
    return _is_uniform(values[np.isfinite(values)])


def _is_uniform(numbers: Array) -> bool:
    """A lone number counts only if it is zero."""
    return not numbers.any() or (numbers.size > 1 and bool((numbers == numbers[0]).all()))


def drowned_columns(pairs: Sequence[Pair], rtol: float) -> list[int]:
    """Find the positions on the last axis that are plainly wrong, judged by their own values.

    Larger values beside them, or a large offset, can keep such an error within the limit.
    """
    if pairs[0][0].dtype.kind != "f":
        return []
    expected, actual = (_as_rows(side).astype(np.float64) for side in zip(*pairs, strict=True))
    if len(expected) < _LEAST_ROWS:
        return []
    with np.errstate(invalid="ignore", over="ignore"):
        rounding = np.abs(expected) * (rtol / 20)
        is_wrong = np.abs(expected - actual) > np.maximum(expected.std(axis=0) / 4, rounding)
    return np.flatnonzero(is_wrong.mean(axis=0) > 0.5).tolist()


def is_finite(array: Array) -> bool:
    return array.dtype.kind not in "fc" or bool(np.isfinite(array).all())


def _as_rows(runs: Sequence[Array]) -> Array:
    """Stack the rows of all runs. If the last axis has no fixed size, each value is a row."""
    widths = {run.shape[-1] if run.ndim > 1 else 1 for run in runs}
    width = max(widths.pop(), 1) if len(widths) == 1 else 1
    return np.concatenate(runs, axis=None).reshape(-1, width)


def _type(array: Array) -> str:
    return f"{array.dtype.name}{list(array.shape)}"
