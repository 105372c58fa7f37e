"""Reads the compact form, which release 0.1 wrote for models of very many small products."""

from __future__ import annotations

from tensorflow.core.framework.graph_pb2 import GraphDef

from annc_opt.formats.tensorflow.legacy import aliases, sizeless
from annc_opt.formats.tensorflow.legacy.protos import scopes
from kpgemm.shared.format import VERSION


def expand(graph: GraphDef) -> None:
    """Rewrite the compact form as ordinary tagged calls, which is all that the rest reads."""
    aliases.inline(graph)
    sizeless.tag_sizes(graph)


def format_version(graph: GraphDef) -> int:
    nodes = (node for scope in scopes(graph) for node in scope.nodes)
    return sizeless.VERSION if any(map(sizeless.is_sizeless, nodes)) else VERSION
