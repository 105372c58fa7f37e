"""How a lossy ONNX model holds a table that it only looks up, and reads its rows with stock ops.

    cast(gather(halves, ids))                               in float16
    cast(gather(integers, ids)) * gather(scales, ids)       in int8 or int16

The pass writes this form, and the check and `unpack` recognize it by the tensors' names.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from annc_opt.ir import ops
from annc_opt.ir.constant import FLOAT32, Array, Constant, compute
from annc_opt.ir.graph import Node, Value
from annc_opt.ir.recipe import Stock, Term

# The precisions that a table can have, with the type of its values.
ELEMENTS: dict[str, np.dtype[Any]] = {
    "f16-weights": np.dtype(np.float16),
    "int16": np.dtype(np.int16),
    "int8": np.dtype(np.int8),
}
_PRECISIONS = {element: precision for precision, element in ELEMENTS.items()}
_SUFFIX = re.compile(r":rows-(float16|int16|int8)(_\d+)?$")
_BLOCK_VALUES = 2**20


class Lookup(NamedTuple):
    """Rows of a constant matrix, at ids that change from run to run."""

    nodes: tuple[Node, ...]  # the gather, and those that widen its rows
    table: Constant
    ids: Value
    result: Value


class Narrowed(NamedTuple):
    """A lookup in the form above. Its `table` has the float32 values that the rows come to."""

    lookup: Lookup
    stored: tuple[Value, ...]
    precision: str


def lookup(node: Node) -> Lookup | None:
    if not ((op := node.means(ops.Gather)) and op.axis in ((0,), (-2,)) and node.result):
        return None
    table, ids = op.operands[0].constant, op.operands[1]
    if not (table and table.sources and len(table.shape) == 2) or ids.is_fixed:
        return None
    return Lookup((node,), table, ids, node.result)


def with_cast(found: Lookup) -> Lookup | None:
    """The lookup together with a cast to float32, if nothing else reads its rows."""
    cast = found.result.sole_reader
    if not (cast and (op := cast.means(ops.Cast)) and op.to == "float32" and cast.result):
        return None
    return found._replace(nodes=(*found.nodes, cast), result=cast.result)


def original_name(table: Constant) -> str:
    return _SUFFIX.sub("", table.main_source.name)


def rows(table: Constant, precision: str, ids: Value) -> Term:
    """The float32 rows of a table that is stored in this precision."""
    element = ELEMENTS[precision]
    values = table.apply(_rounded, element, shape=table.shape, dtype=element)
    wide = Stock("cast", [Stock("gather", [values, ids])], {"to": "float32"})
    if element.kind == "f":
        return wide
    scales = table.apply(_scales, element, shape=(table.shape[0], 1), dtype=FLOAT32)
    return Stock("mul", [wide, Stock("gather", [scales, ids])])


def stored_bytes(table: Constant, precision: str) -> int:
    element = ELEMENTS[precision]
    return table.size * element.itemsize + (element.kind == "i") * table.shape[0] * FLOAT32.itemsize


def stored_name(constant: Constant) -> str | None:
    """The name for a tensor that `rows` made."""
    if constant.op != "apply" or constant.parameters[0] not in (_rounded, _scales):
        return None
    part = "rows" if constant.parameters[0] is _rounded else "scales"
    return f"{original_name(constant)}:{part}-{constant.parameters[1].name}"


def narrowed(nodes: Iterable[Node]) -> Iterator[Narrowed]:
    """The lookups that `rows` wrote."""
    for plain in filter(None, map(lookup, nodes)):
        precision = _PRECISIONS.get(plain.table.dtype)
        if not (precision and _SUFFIX.search(plain.table.main_source.name)):
            continue
        wide = with_cast(plain._replace(table=plain.table.cast(FLOAT32)))
        if found := _with_scales(wide) if wide and plain.table.dtype.kind == "i" else wide:
            stored = (node.operands[0] for node in found.nodes if node.is_a(ops.Gather))
            yield Narrowed(found, tuple(stored), precision)


def blocks(table: Array) -> Iterator[slice]:
    """Runs of rows, so that work on a large table needs little more memory than the table."""
    step = max(1, _BLOCK_VALUES // table.shape[1])
    return (slice(start, start + step) for start in range(0, len(table), step))


def _with_scales(found: Lookup) -> Lookup | None:
    product = found.result.sole_reader
    if not (product and product.is_a(ops.Mul) and product.result):
        return None
    gather = product.operands[1].producer
    scales = lookup(gather) if gather else None
    if not (scales and scales.ids is found.ids and scales.result.sole_reader):
        return None
    if (scales.table.shape, scales.table.dtype) != ((found.table.shape[0], 1), FLOAT32):
        return None
    table = compute("mul", found.table, scales.table)
    return Lookup((*found.nodes, *scales.nodes, product), table, found.ids, product.result)


def _scales(table: Array, element: np.dtype[Any]) -> Array:
    peaks = np.maximum(table.max(1, keepdims=True), -table.min(1, keepdims=True))
    scales: Array = peaks.astype(FLOAT32) / np.float32(np.iinfo(element).max)
    return scales


def _rounded(table: Array, element: np.dtype[Any]) -> Array:
    if element.kind == "f":
        return table.astype(element)
    values = np.empty(table.shape, element)
    for block in blocks(table):
        scales = _scales(table[block], element)
        values[block] = np.rint(table[block] / np.where(scales > 0, scales, np.float32(1)))
    return values
