"""Ops whose work is defined somewhere else than in ONNX or in the model."""

from __future__ import annotations

from annc_opt.formats.onnx.analysis.index import Node
from annc_opt.formats.onnx.io.protos import domain_of
from annc_opt.ir import Meaning, ops
from annc_opt.ir.ops import UNKNOWN

_COMPILED = "com.microsoft.EPContext"
# Their tables are looked up and never multiplied, so there is nothing in them to pack.
_LOOKUPS = ("EmbedLayerNormalization", "GatherND", "RotaryEmbedding")


def other(node: Node) -> Meaning:
    """For an op that has no row."""
    domain = domain_of(node.proto)
    functions = node.graph.index.function_names
    if not domain or node.proto.op_type in _LOOKUPS or node.op in functions or node.inner:
        return UNKNOWN
    if domain.startswith("com.microsoft"):
        advice = "start from the model as it was before ONNX Runtime optimized or compiled it"
    else:
        advice = "export that part of the model in standard ONNX ops"
    constants = (value.constant for value in node.inputs if value)
    sources = [source for each in constants if each for source in each.bulk_sources]
    return ops.Opaque(sources=sources, advice=advice, is_program=node.op == _COMPILED)
