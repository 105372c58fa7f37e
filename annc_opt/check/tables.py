"""Compares each narrowed table with the original's, row by row, since requests reach few rows."""

from __future__ import annotations

import numpy as np

from annc_opt.ir import Constant, View, tables

# The error of rounding is half a step. The rest is room for a table that was rounded twice.
_MOST_STEPS = 0.625


def differing(before: View, after: View) -> list[str]:
    """Name the tables whose rows are further from the original's than their precision explains."""
    made = {each.lookup.table: each.precision for each in tables.narrowed(after.nodes)}
    if not made:
        return []
    # An original that was optimized before may have narrowed tables of its own.
    lookups = [each.lookup for each in tables.narrowed(before.nodes)]
    lookups += filter(None, map(tables.lookup, before.nodes))
    originals = dict.fromkeys(each.table for each in lookups if each.table.dtype.kind == "f")
    wrong = []
    for table, precision in made.items():
        name = tables.original_name(table)
        namesakes = [each for each in originals if tables.original_name(each) == name]
        if namesakes and not any(_holds(table, each, precision) for each in namesakes):
            wrong.append(name)
    return wrong


def _holds(table: Constant, original: Constant, precision: str) -> bool:
    if table.shape != original.shape:
        return False
    got, wanted, element = table.evaluate(), original.evaluate(), tables.ELEMENTS[precision]
    for block in tables.blocks(wanted):
        sizes = np.abs(wanted[block], dtype=np.float32)
        if element.kind == "f":
            steps = np.maximum(sizes, np.finfo(element).tiny) * np.finfo(element).eps
        else:
            steps = sizes.max(axis=1, keepdims=True) / np.iinfo(element).max
        with np.errstate(invalid="ignore", over="ignore"):
            if not (np.abs(got[block] - wanted[block]) <= _MOST_STEPS * steps).all():
                return False
    return True
