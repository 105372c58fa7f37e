"""Numbers as people read them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any

PREFIXES = {
    "n": 1e-9,
    "µ": 1e-6,
    "m": 1e-3,
    "": 1,
    "k": 1e3,
    "M": 1e6,
    "G": 1e9,
    "T": 1e12,
    "P": 1e15,
}


def si(value: float, unit: str = "") -> str:
    """Three digits and a prefix: 1.50 ms, 24.0 GB/s."""
    rounded = float(f"{value:.3g}")
    is_long_time = unit == "s" and rounded >= 1
    fitting = [prefix for prefix, size in PREFIXES.items() if size <= rounded and not is_long_time]
    prefix = fitting[-1] if fitting else ""
    scaled = rounded / PREFIXES[prefix]
    decimals = max(2 - math.floor(math.log10(scaled) + 1e-9), 0) if scaled else 0
    is_whole = not prefix and value == int(value)
    return f"{scaled:.{0 if is_whole else decimals}f} {prefix}{unit}".rstrip()


def plain(value: float) -> str:
    """Three digits or more, and no prefix: 0.497, 12,345."""
    return f"{value:.3g}" if value < 100 else f"{value:,.0f}"


def percent(share: float) -> str:
    """Never 0% or 100% for a share that is not."""
    if 0 < share < 0.01 or 0.99 < share < 1:
        return f"{min(max(share, 0.001), 0.999):.1%}"
    return f"{share:.0%}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def dimensions(sizes: Iterable[int] | None) -> str:
    return "×".join(map(str, sizes or ()))


def weight_text(row: Mapping[str, Any]) -> str:
    """A report row's weight. A filter reads "3×3/2 64→128 g4", with stride and groups.

    A transposed one has ↑ before its stride.
    """
    if not (layer := row.get("convolution")):
        return dimensions(row["shape"])
    strides, groups = layer["strides"], layer["groups"]
    stride = dimensions(strides if len(set(strides)) > 1 else strides[:1])
    step = f"↑{stride}" if "transposed" in layer else f"/{stride}" if max(strides) > 1 else ""
    window = dimensions(layer["size"]) + step
    return f"{window} {layer['channels']}→{layer['filters']}" + (
        f" g{groups}" if groups > 1 else ""
    )
