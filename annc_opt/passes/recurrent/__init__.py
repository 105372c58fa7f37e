"""fuse_recurrent: an LSTM or a GRU with constant weights becomes one tagged call.

In ONNX such a layer is one node, and in TensorFlow it is a loop. Each of its two weights has a
precision and a row in the report of its own, like a layer of a chain.
"""

from __future__ import annotations

from collections.abc import Iterator

from annc_opt.findings import Skip
from annc_opt.ir import Replacement, View, ops
from annc_opt.passes.context import Context, Refusal
from annc_opt.passes.recurrent import layers, loops
from kpgemm.shared.ops.recurrent import Recurrent


def find(view: View, context: Context) -> Iterator[Replacement | Skip]:
    for node in view.nodes:
        try:
            if layer := node.means(ops.Recurrence):
                yield layers.replacement(node, layer, view, context)
            elif (loop := node.means(ops.Scan)) and loops.products(loop):
                yield loops.replacement(node, loop, view, context)
        except Refusal as refusal:
            yield Skip(node.name, str(refusal), Recurrent.kind, node.site)
    if view.format == "tensorflow":
        yield from loops.outside_loops(view)
