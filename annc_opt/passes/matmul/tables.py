"""In a lossy ONNX model, a large table that is only looked up is stored in the mode's width.

before:  gather(table, ids)
after:   cast(gather(integers, ids)) * gather(scales, ids), or cast(gather(halves, ids))

A product that is packed has a copy of its own, so a table that is tied to one counts too.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from annc_opt.findings import Skip, Table
from annc_opt.ir import Array, Constant, Node, Replacement, Stock, Term, Value, View, ops, tables
from annc_opt.ir.constant import Source
from annc_opt.ir.tables import Lookup
from annc_opt.passes.context import Context, Refusal
from kpgemm.shared import limits

# Smaller tables, such as those of positions, would save too little for their error.
_LEAST_VALUES, _LEAST_WIDTH = 250_000, 16
# What each mode tries, in order. Every opset has float16, which is also finer than bfloat16.
_CHOICES = {
    **dict.fromkeys(("f16-weights", "bf16-weights", "bf16"), ("f16-weights",)),
    "int16": ("int16",),
    "int8": ("int8", "int16"),
}
# A row's largest value sets its scale. It may be this many times the median value of any row or
# column, and of the whole table. Published tables reach 150 and 20 in rare rows.
_MOST_OUTLYING = {"int8": (256, 64), "int16": (4096, 1024)}
_UNDER_AUTO = "`auto` chooses by speed, and a narrower table is no faster"


def find(view: View, context: Context) -> Iterator[Replacement | Skip]:
    if view.format != "onnx" or not (context.precision in _CHOICES or context.measures_errors):
        return
    lookups: dict[Constant, list[Lookup]] = defaultdict(list)
    for node in view.nodes:
        if (found := tables.lookup(node)) and _could_shrink(found.table, context):
            lookups[found.table].append(found)
        elif (op := node.means(ops.Embedding)) and _could_shrink(op.operands[0].constant, context):
            yield Skip(op.operands[0].name, f"it is inside {node.op}", Table.kind)
    other_uses = _other_uses(view, lookups, context) if lookups else {}
    for table, uses in lookups.items():
        name = tables.original_name(table)
        try:
            obstacles = (
                context.excluded(name, *(each.nodes[0].name for each in uses)),
                _UNDER_AUTO if context.measures_errors else None,
                *(each.nodes[0].meaning.obstacle for each in uses),
                *map(other_uses.get, table.bulk_sources),
            )
            if reason := next(filter(None, obstacles), None):
                raise Refusal(reason)
            row = _row(name, table, context.precision)
            results = dict(_result(each, row.precision) for each in uses)
        except Refusal as refusal:
            yield Skip(name, str(refusal), Table.kind)
        except ValueError:
            yield Skip(name, "it is computed in too many steps", Table.kind)
        else:
            yield Replacement([each.nodes[0] for each in uses], results, [row])


def _could_shrink(table: Constant | None, context: Context) -> bool:
    if not (table and table.sources and table.dtype in (np.float32, np.float16)):
        return False
    is_large = table.size >= _LEAST_VALUES and table.shape[-1] >= _LEAST_WIDTH
    return is_large and _is_smaller(table, _CHOICES.get(context.precision, ("int8",))[0])


def _is_smaller(table: Constant, precision: str) -> bool:
    return tables.stored_bytes(table, precision) < sum(each.nbytes for each in table.bulk_sources)


def _other_uses(
    view: View, lookups: Mapping[Constant, Sequence[Lookup]], context: Context
) -> dict[Source, str]:
    """Why a stored tensor would stay in the model even if its lookups no longer read it."""
    # Each form of one tensor would be stored, so only the first counts as its lookup.
    firsts = {source: table for table in reversed([*lookups]) for source in table.bulk_sources}
    ours = {each.nodes[0] for table in firsts.values() for each in lookups[table]}
    reasons = {}
    for node in view.nodes:
        is_packed = node.is_a(ops.Multiplying) and context.is_claimed(node)
        if not (node in ours or is_packed or _only_rearranges(node)):
            read = (source for value in node.inputs if value for source in value.sources)
            reasons.update(dict.fromkeys(read, f"{node.op} {node.name} also reads it"))
        for value in (each for each in (*node.inputs, *node.outputs) if each and each.is_output):
            reasons.update(dict.fromkeys(value.sources, "it is also an output"))
    return reasons


def _only_rearranges(node: Node) -> bool:
    return all(value.constant for value in node.outputs if value)


def _row(name: str, table: Constant, mode: str) -> Table:
    """Choose the narrowest precision that holds the table well."""
    values = table.evaluate()
    if not all(np.isfinite(values[block]).all() for block in tables.blocks(values)):
        raise Refusal("it holds NaN or infinity")
    if all((values[block] == np.rint(values[block])).all() for block in tables.blocks(values)):
        raise Refusal("it holds only whole numbers, which may be ids or flags")
    reason = None
    for precision in (each for each in _CHOICES[mode] if _is_smaller(table, each)):
        objection = limits.objection(values, precision) or _outliers(values, precision)
        if not objection:
            size = tables.stored_bytes(table, precision)
            return Table(name, table.shape, precision, size, reason)
        reason = objection
    raise Refusal(reason)


def _outliers(table: Array, precision: str) -> str | None:
    """The objection to one scale for each row. Zeros do not count, since they stay exact."""
    if precision not in _MOST_OUTLYING:
        return None
    in_a_line, overall = _MOST_OUTLYING[precision]
    columns, whole, has_lost_row = np.zeros(table.shape[1], np.int64), 0, False
    for block in tables.blocks(table):
        sizes = np.abs(table[block], dtype=np.float32)
        peaks = sizes.max(axis=1, keepdims=True)
        votes = _votes(sizes, peaks / in_a_line)
        has_lost_row |= bool((votes.sum(axis=1) < 0).any())
        columns += votes.sum(axis=0)
        whole += int(_votes(sizes, peaks / overall).sum())
    if has_lost_row or whole < 0 or (columns < 0).any():
        return f"its rows have outliers, beside which {precision} would lose other values"
    return None


def _votes(sizes: Array, least: Array) -> Array:
    """1 for a value that is large enough, -1 for one that is too small, and 0 for a zero."""
    votes: Array = np.where(sizes >= least, np.int8(1), np.int8(-1)) * (sizes > 0)
    return votes


def _result(found: Lookup, precision: str) -> tuple[Value, Term]:
    """Rows of float16 are given in that type again, unless the model widens them at once."""
    rows = tables.rows(found.table, precision, found.ids)
    if found.table.dtype == np.float32:
        return found.result, rows
    if wide := tables.with_cast(found):
        return wide.result, rows
    return found.result, Stock("cast", [rows], {"to": "float16"})
