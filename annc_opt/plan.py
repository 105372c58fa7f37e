"""Decides each call's precision, and how each weight is stored. No I/O and no framework."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

from annc_opt.findings import Finding, Fusion, Product
from annc_opt.ir.change import Plan
from kpgemm.shared import limits
from kpgemm.shared.format import Format

# On fewer columns, quantizing x takes longer than the float32 product.
_LEAST_INTEGER_COLUMNS = 16
_FINER = "in {} it would add too much error, or be no faster"


def decide(findings: Sequence[Finding], panel: int, wanted: str | Mapping[str, str]) -> Plan:
    """Give each product and fusion the precision that is wanted, unless it cannot take it.

    `wanted` is one precision for all, or one for each name, with float32 for the rest. Products
    that share a weight must want the same.
    """

    def wish(name: str) -> str:
        return wanted if isinstance(wanted, str) else wanted.get(name, "f32")

    plan = Plan()
    for group in sharing_groups([each for each in findings if isinstance(each, Product)]):
        precision = wish(group[0].name)
        if reason := obstacle(group, precision):
            precision = "f32"
            plan.kept_exact.update((product.name, reason) for product in group)
        for product in group:
            plan.formats[product.name] = stored = format_of(product, panel, precision)
            plan.precisions[product.name] = stored.precision
            if precision not in ("f32", stored.precision):
                plan.kept_exact[product.name] = _FINER.format(precision)
    for fusion in (each for each in findings if isinstance(each, Fusion)):
        precision = wish(fusion.name)
        plan.precisions[fusion.name] = precision if precision in fusion.precisions else "f32"
        if fusion.precisions and precision not in fusion.precisions:
            plan.kept_exact[fusion.name] = f"{fusion.kind} has no kernel for {precision}"
    return plan


def format_of(product: Product, panel: int, precision: str) -> Format:
    if precision in product.formats:
        return product.formats[precision]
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
    formats = [format_of(product, 16, precision) for product in group]
    for stored in (each for each in formats if each.is_integer and not each.form):
        if stored.nbytes >= 4 * math.prod(stored.shape) or stored.n < _LEAST_INTEGER_COLUMNS:
            return f"its weight is too small to gain from {precision}"
    pairs = zip(group, formats, strict=True)
    objections = (
        limits.to_storing(read(), stored) for each, stored in pairs for read in each.values
    )
    return next(filter(None, objections), None)
