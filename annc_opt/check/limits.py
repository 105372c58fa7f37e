"""How much error the check allows in each precision."""

from __future__ import annotations

from collections.abc import Iterable

# From the most exact mode to the least. Each limit is well above what a deep model shows, and far
# below what a misplaced panel causes.
DEFAULT_RTOL = {
    "f32": 1e-4,
    "f32-fast": 2e-4,
    "f16-weights": 1e-2,
    "int16": 3e-2,
    "bf16-weights": 5e-2,
    "bf16": 1e-1,
    "int8": 3e-1,
}
BY_EXACTNESS = tuple(DEFAULT_RTOL)


def least_exact(precisions: Iterable[str]) -> str:
    return max(precisions, key=BY_EXACTNESS.index, default="f32")
