"""Finds the nodes that make ONNX Runtime round a model's activations to integers."""

from __future__ import annotations

import re

from annc_opt.formats.onnx.analysis.index import Node

_ON_INTEGERS = re.compile(r"DynamicQuantize|Integer|QLinear|^Q(Attention|Gemm|Embed|Ordered|MoE)")
_INT8_ACCURACY_LEVEL = 4


def rounds_activations(node: Node) -> bool:
    op_type, x = node.proto.op_type, node.input(0)
    if op_type == "QuantizeLinear":
        return not (x and x.is_fixed)
    if op_type == "MatMulNBits":
        return bool(node.attribute("accuracy_level", 0) == _INT8_ACCURACY_LEVEL)
    if op_type == "DequantizeLinear" and x and x.is_fixed and node.result:
        # The host turns a product with such a weight into a MatMulNBits at that level.
        return any(reader.op in ("MatMul", "Gemm") for reader in node.result.readers)
    return node.op not in node.graph.index.function_names and bool(_ON_INTEGERS.search(op_type))
