"""How much error the check allows in each precision."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple


class Limit(NamedTuple):
    rtol: float  # for the largest difference, as a share of the largest value
    norm: float | None = None  # for the norm of the differences, as a share of that of the values
    atol: float = 0.0  # allowed on top of either


# From the most exact mode to the least. A few values of a sound model can be far off, so `rtol` is
# wide. The norm is steadier, and its limit lies just above what deep models show.
DEFAULTS = {
    "f32": Limit(1e-4),
    "f32-fast": Limit(2e-4),
    "f16-weights": Limit(1e-2, 5e-3),
    "int16": Limit(3e-2, 1e-2),
    "bf16-weights": Limit(5e-2, 3e-2),
    "bf16": Limit(1e-1, 5e-2),
    "int8": Limit(3e-1, 1e-1),
}
BY_EXACTNESS = tuple(DEFAULTS)


def least_exact(precisions: Iterable[str]) -> str:
    return max(precisions, key=BY_EXACTNESS.index, default="f32")


def limit_for(precision: str, rtol: float | None, atol: float, resolution: float) -> Limit:
    """`resolution` is the step of the output's type: it cannot agree more closely than that."""
    default = DEFAULTS[precision]
    if rtol is None:
        rtol = max(default.rtol, 2 * resolution)
    # A wider rtol widens the limit in norm alike. A tighter one must never loosen it.
    return Limit(rtol, default.norm and default.norm * max(1, rtol / default.rtol), atol)
