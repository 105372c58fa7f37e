"""Matrix products of every kind, and the calls that an earlier run tagged."""

from __future__ import annotations

import re
from dataclasses import replace

from annc_opt.formats.tensorflow.analysis.constants import sources_of
from annc_opt.formats.tensorflow.analysis.dataflow import tagged_op
from annc_opt.formats.tensorflow.analysis.graph import PERMUTED, GraphError
from annc_opt.formats.tensorflow.analysis.meanings import opaque
from annc_opt.formats.tensorflow.analysis.meanings.basic import Row
from annc_opt.formats.tensorflow.analysis.view import Node
from annc_opt.ir import Meaning, ops
from annc_opt.ir.ops import ANY_RANK, UNKNOWN

_OTHER_PRODUCT = re.compile(r"MatMul|^XlaDot|^XlaEinsum|^UniformQuantizedDot")
_MATRIX, _MATRICES = range(2, 3), range(2, ANY_RANK.stop)


def other(node: Node) -> Meaning:
    """For an op that has no row."""
    if op := tagged_op(node.linked):
        inputs = dict(zip(op.inputs, node.inputs, strict=True))
        weights = [value for name, value in inputs.items() if name.startswith("weight")]
        names = tuple(source.name for each in weights for source in sources_of(each.output.operand))
        return ops.TaggedCall(node.inputs, op=op, weights=names)
    if node.linked.callees or not _OTHER_PRODUCT.search(node.op):
        return opaque.other(node)
    if "Quantized" in node.op:
        return ops.MatMul(obstacle="the product is quantized")
    return ops.MatMul(obstacle=f"{node.op} is not a plain dense product")


def _product(node: Node, op: ops.Multiplying) -> Meaning:
    if node.attribute("rhs_format") is not None or node.attribute("lhs_format") is not None:
        raise GraphError(PERMUTED)
    if len(node.inputs) != 2:
        raise GraphError(f"the product {node.name!r} does not have two inputs")
    types = map(node.attribute, ("Ta", "Tb", "Tout") if node.op == "BatchMatMulV3" else ("T",))
    wrong = next((each or "another type" for each in types if each != "float32"), None)
    advice = "; export it with the float32 policy" if wrong in ("float16", "bfloat16") else ""
    obstacle = wrong and f"it multiplies {wrong}, not float32{advice}"
    return replace(op, operands=node.inputs, obstacle=obstacle)


def _matmul(node: Node) -> Meaning:
    names = ("transpose_a", "transpose_b") if node.op == "MatMul" else ("adj_x", "adj_y")
    a, b = (bool(node.attribute(name)) for name in names)
    ranks = _MATRIX if node.op == "MatMul" else _MATRICES
    return _product(node, ops.MatMul(transposes=(a, b), ranks=(ranks, ranks)))


def _einsum(node: Node) -> Meaning:
    if len(node.inputs) != 2:
        return UNKNOWN
    return _product(node, ops.Einsum(equation=str(node.attribute("equation", ""))))


ROWS: dict[str, Row] = {
    **dict.fromkeys(("MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3"), _matmul),
    "Einsum": _einsum,
}
