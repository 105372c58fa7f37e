"""Keeps the axes that a Mul or Div by one value adds beside a packed product.

Up to 1.22, ONNX Runtime merges such a scale into a neighbouring MatMul and drops those axes. A
packed product's stock body is a MatMul even where the original was a Gemm or an Einsum.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence

from annc_opt.formats.onnx.analysis.constants import Constants
from annc_opt.formats.onnx.analysis.find import Match
from annc_opt.formats.onnx.analysis.index import Node, Value
from annc_opt.formats.onnx.analysis.views import Constant
from annc_opt.formats.onnx.edit.editor import Editor

FIRST_MERGING_OPSET = 9
_SCALES = ("Mul", "Div")
# The host may remove these, which makes neighbours of the nodes on either side.
_REMOVABLE = ("Cast", "Dropout", "Identity", "Reshape", "Transpose", *_SCALES)


def keep_added_axes(matches: Sequence[Match], constants: Constants, editor: Editor) -> None:
    """Gives the scaled operand those axes first, so that merging loses nothing."""
    before = _removable((match.x.producer for match in matches), _makers)
    after = _removable((node for match in matches for node in match.fused.result.readers), _readers)
    for node in (*before, *after):
        if node.op not in _SCALES or len(node.inputs) != 2 or editor.is_replaced(node):
            continue
        position = int(constants.is_fixed(node.inputs[0]))
        x, scale = node.inputs[position], node.inputs[1 - position]
        if not (x and scale and node.result) or constants.is_fixed(x):
            continue
        rank = _rank_of_one_value(scale, constants)
        if rank > 1 and rank > (constants.shapes.rank(x) or 0):
            builder = editor.builder(node)
            operands = [scale.name]
            operands.insert(position, builder.add("Expand", x.name, builder.integers((1,) * rank)))
            builder.add(node.op, *operands)
            builder.nodes[-1].name = node.proto.name
            editor.replace([node], builder)


def _removable(
    starts: Iterable[Node | None], onward: Callable[[Node], Iterable[Node | None]]
) -> Iterator[Node]:
    waiting, seen = list(starts), set()
    while waiting:
        node = waiting.pop()
        if node and node.op in _REMOVABLE and node not in seen:
            seen.add(node)
            waiting += onward(node)
            yield node


def _makers(node: Node) -> list[Node | None]:
    return [value.producer for value in node.inputs if value]


def _readers(node: Node) -> list[Node]:
    return [reader for value in node.outputs if value for reader in value.readers]


def _rank_of_one_value(value: Value, constants: Constants) -> int:
    """Zero for anything but a constant of one element."""
    if not constants.is_fixed(value):
        return 0
    origin = constants.origin(value)
    shape = origin.shape if isinstance(origin, Constant) else constants.shapes.sizes(value) or ()
    return len(shape) if set(shape) == {1} else 0
