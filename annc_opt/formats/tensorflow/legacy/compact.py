"""Smaller spellings of tagged calls, for a model whose tags would outweigh its weights."""

from __future__ import annotations

from tensorflow.core.framework.graph_pb2 import GraphDef

from annc_opt.formats.tensorflow.edit.emit import called_functions
from annc_opt.formats.tensorflow.io.protos import library_of, remove_functions
from annc_opt.formats.tensorflow.legacy import aliases, sizeless
from annc_opt.formats.tensorflow.ops.call import STEM
from annc_opt.formats.tensorflow.ops.definition import DIGEST_NAME


def expand(graph: GraphDef) -> None:
    """Undo all of `STEPS`."""
    aliases.inline(graph)
    sizeless.tag_sizes(graph)


def share_bodies(graph: GraphDef) -> None:
    aliases.inline(graph)
    sizeless.pass_sizes(graph)
    aliases.share(graph)
    library = library_of(graph)
    ours = {name for name in library if name.startswith(f"{STEM}_") or DIGEST_NAME.fullmatch(name)}
    others = (node for name in library.keys() - ours for node in library[name].node_def)
    remove_functions(graph, ours - called_functions([*graph.node, *others], library))


# Each is taken only if the model is still too large. Version 1 serves for as long as it can.
STEPS = (aliases.share, aliases.call_as_ops, share_bodies, aliases.call_as_ops)
