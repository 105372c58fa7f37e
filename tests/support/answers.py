"""Judges an optimized model's answer against the original's, one value at a time."""

from typing import NamedTuple

import numpy as np

_JITTER = 2e-6  # a few roundings of float32
_JITTERED_RUNS = 4


class Expected(NamedTuple):
    """One way in which the host answers, and how far rounding alone moves each value."""

    outputs: list
    slack: list


def with_outlier(feed, numbers, largest):
    """The request with one very large value in its first input."""
    name, array = next(iter(feed.items()))
    array = array.copy()
    array.flat[numbers.integers(array.size)] = numbers.choice([-9999, 1e6, -1e12, largest])
    return {**feed, name: array}


def _jittered(array, numbers):
    if array.dtype.kind != "f":
        return array
    noise = 1 + _JITTER * numbers.standard_normal(array.shape)
    is_mask = np.abs(array) > 1e30
    return np.where(is_mask | np.isin(array, (-1e4, -1e9)), array, array * noise).astype(
        array.dtype
    )


@np.errstate(all="ignore")
def expected(run, feed, numbers):
    """None if the original refuses the request."""
    try:
        outputs = run(feed)
    except Exception:
        return None
    slack = [np.zeros(each.shape) for each in outputs]
    for _ in range(_JITTERED_RUNS):
        moved = run({name: _jittered(x, numbers) for name, x in feed.items()})
        slack = [
            np.maximum(s, np.abs(a - b)) for s, a, b in zip(slack, moved, outputs, strict=True)
        ]
    return Expected(outputs, slack)


@np.errstate(all="ignore")
def difference(got, wanted, tolerance=1e-4):
    """Each value is held to its own size and to the usual one, so no outlier hides an error."""
    for position, (a, b, slack) in enumerate(zip(got, *wanted, strict=True)):
        if (a.shape, a.dtype) != (b.shape, b.dtype):
            return f"output {position} is {a.dtype}{a.shape}, not {b.dtype}{b.shape}"
        is_judged = np.isfinite(b) & np.isfinite(slack)
        usual = np.quantile(np.abs(b[is_judged]), 0.5) if is_judged.any() else 0
        limit = tolerance * (np.abs(b) + usual + 1) + 30 * slack
        if (is_wrong := is_judged & ~(np.abs(a - b) <= limit)).any():
            return f"output {position} has {a[is_wrong][:4]} for {b[is_wrong][:4]}"
    return None
