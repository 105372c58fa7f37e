"""Decides how each product is stored. No I/O and no framework."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from annc_opt.products import Decision, Product
from kpgemm._format import Format

# The magnitudes that a weight's largest value may have. Under float16's lower limit the whole
# weight is subnormal or nearly so; f32-fast sums products of two weights.
_RANGES = {
    "f16-weights": ("float16", 2.0**-13, 65520.0),
    "bf16-weights": ("bfloat16", 0.0, (2 - 2.0**-8) * 2.0**127),
    "bf16": ("bfloat16", 0.0, (2 - 2.0**-8) * 2.0**127),
    "f32-fast": ("f32-fast", 0.0, 2.0**40),
}


@dataclass(frozen=True)
class Plan:
    decisions: list[Decision] = field(default_factory=list)
    # By product: why it stays float32 although another precision was asked for.
    kept_exact: dict[str, str] = field(default_factory=dict)


def decide(products: Sequence[Product], panel: int, precisions: Mapping[str, str]) -> Plan:
    """`precisions` holds the mode wanted for each product, the same throughout a group."""
    kept_exact: dict[str, str] = {}
    for group in sharing_groups(products):
        if reason := obstacle(group, precisions[group[0].name]):
            kept_exact.update((product.name, reason) for product in group)
    decisions = [
        Decision(p, format_of(p, panel, "f32" if p.name in kept_exact else precisions[p.name]))
        for p in products
    ]
    return Plan(decisions, kept_exact)


def format_of(product: Product, panel: int, precision: str) -> Format:
    *stack, rows, columns = product.shape
    if product.is_left:
        return Format("k4m4", columns, rows, stack=tuple(stack))
    precision = product.exact if precision == "f32" else precision
    layout = f"kn{product.panel or panel}" if precision == "f32" else "kn16"
    return Format(layout, rows, columns, precision, tuple(stack))


def sharing_groups(products: Sequence[Product]) -> list[list[Product]]:
    """Products linked by a weight on the same side. One mode for each group stores it once."""
    readers: dict[tuple[str, bool], list[Product]] = defaultdict(list)
    for product in products:
        for weight in product.weights:
            readers[weight, product.is_left].append(product)
    groups, seen = [], set()
    for first in products:
        group, waiting = [], [first]
        while waiting:
            product = waiting.pop()
            if product.name not in seen:
                seen.add(product.name)
                group.append(product)
                for weight in product.weights:
                    waiting += readers.pop((weight, product.is_left), [])
        if group:
            groups.append(group)
    return groups


def obstacle(group: Sequence[Product], precision: str) -> str | None:
    """Why these products cannot take a precision, if they cannot."""
    if precision == "f32" or all(each.exact == precision and not each.is_left for each in group):
        return None
    if group[0].is_left:
        return "only right operands have lossy precisions"
    for product in group:
        if reason := product.unavailable.get(precision):
            return reason
    element, lowest, limit = _RANGES[precision]
    for product in group:
        largest = product.largest_magnitude()
        if not largest < limit:
            return f"its weight reaches {largest:.3g}, which overflows {element}"
        if 0 < largest < lowest:
            return f"its weight is at most {largest:.3g}, too small for {element} to hold well"
    return None
