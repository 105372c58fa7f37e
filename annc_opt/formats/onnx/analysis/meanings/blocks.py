"""ONNX Runtime's ops on weights that are quantized in blocks, mostly to four bits.

They stay with the host. The passes need their shapes to fuse the ops around them.
"""

from __future__ import annotations

import numpy as np

from annc_opt.formats.onnx.analysis.constants import QUANTIZED
from annc_opt.formats.onnx.analysis.index import Node
from annc_opt.formats.onnx.analysis.meanings.basic import Row
from annc_opt.ir import Meaning, ops
from annc_opt.ir.ops import UNKNOWN


def _product(node: Node) -> Meaning:
    x, k, n = node.input(0), node.attribute("K", 0), node.attribute("N", 0)
    if not (x and min(k, n) > 0 and node.attribute("transB", 1)):
        return ops.MatMul(obstacle=QUANTIZED)
    return ops.QuantizedMatMul((x,), k=k, n=n, obstacle=QUANTIZED)


def _embedding(node: Node) -> Meaning:
    table, ids, scales = map(node.input, range(3))
    if not (table and ids and scales and table.is_fixed) or node.attribute("gather_axis", 0):
        return UNKNOWN
    if table.constant:
        shape, is_in_bytes = table.constant.shape, table.constant.dtype == np.uint8
    else:  # NumPy has no type of four bits
        shape, is_in_bytes = tuple(table.initializer.dims) if table.initializer else (), False
    bits = node.attribute("bits", 4)
    if len(shape) != 2 or bits not in (2, 4, 8):
        return UNKNOWN
    values_per_item = 8 // bits if is_in_bytes else 1
    return ops.QuantizedEmbedding((scales, ids), width=shape[1] * values_per_item)


ROWS: dict[str, Row] = {
    "com.microsoft.MatMulNBits": _product,
    "com.microsoft.MatMulBnb4": _product,
    "com.microsoft.GatherBlockQuantized": _embedding,
}
