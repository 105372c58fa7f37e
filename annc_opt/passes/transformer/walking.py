"""Steps through a graph that every rule takes."""

from __future__ import annotations

import math

from annc_opt.ir import Meaning, Node, Value, ops
from annc_opt.ir.symbolic import indexing, shapes
from annc_opt.ir.symbolic.known import Known, Unknowable, fixed
from annc_opt.ir.symbolic.strides import Strided

MAX_WALK = 32  # nodes in any one chain


def describe(node: Node) -> str:
    return f"{node.op} {node.name}"


def is_no_op(node: Node, known: Known) -> bool:
    """Whether the node's first output is its first operand, unchanged."""
    match node.meaning:
        case ops.Cast(to=to):
            return to is not None and known.dtype(node.operands[0]) == to
        case ops.Dropout(training=switch, rate=rate):
            is_off = switch is None or 0 in (known.scalar(switch), known.scalar(rate))
            masks = filter(None, node.outputs[1:])
            return is_off and not any(mask.readers or mask.is_output for mask in masks)
        case ops.Transpose(perm=perm):
            return list(perm) == sorted(perm)
        case ops.Concat(operands=[_]) | ops.Identity() | ops.Alias():
            return True
    return False


def plain(value: Value, known: Known) -> Value:
    """The value before any nodes that do nothing to it."""
    for _ in range(MAX_WALK):
        node = value.producer
        if not (node and value is node.outputs[0] and is_no_op(node, known)):
            break
        value = node.operands[0]
    return value


def made_by(value: Value, known: Known, *kinds: type[Meaning]) -> Node | None:
    node = plain(value, known).producer
    return node if node and node.is_a(*kinds) else None


def data_readers(value: Value) -> list[Node]:
    """The nodes that read more of it than its shape."""
    return [node for node in dict.fromkeys(value.readers) if not node.is_a(ops.ShapeOf)]


def only_reader(value: Value) -> Node | None:
    """The one node that needs the value's content, if that is in the same graph."""
    readers = data_readers(value)
    is_private = len(readers) == 1 and not value.is_output and readers[0].graph is value.graph
    return readers[0] if is_private else None


def with_number(node: Node, known: Known) -> tuple[Value, float] | None:
    """The other operand and the number, where an op joins a tensor with one fixed number."""
    if len(node.operands) != 2:
        return None
    either_way = node.is_a(ops.Add, ops.Mul, ops.Maximum)
    for x, other in (node.operands, node.operands[::-1])[: 1 + either_way]:
        number = known.scalar(other)
        if (
            number is not None
            and known.has_shape(x)
            and len(known.shape(other)) <= len(known.shape(x))
        ):
            return x, number
    return None


def scaling(node: Node, known: Known) -> tuple[Value, float] | None:
    """The operand and the factor, where a node only multiplies by an ordinary number."""
    if node.is_a(ops.Neg):
        return node.operands[0], -1.0
    found = with_number(node, known) if node.is_a(ops.Mul, ops.Div) else None
    if not found or not found[1] or not math.isfinite(found[1]):
        return None
    return found[0], found[1] if node.is_a(ops.Mul) else 1 / found[1]


def moves_elements(node: Node, known: Known) -> bool:
    """Whether the node only selects and rearranges the elements of its first operand."""
    kinds = (ops.Reshaping, ops.Indexing, ops.Transpose, ops.Expand, ops.Tile)
    return node.is_a(*kinds) or is_no_op(node, known)


def moved(x: Strided, value: Value, known: Known) -> Strided | None:
    """`value`, given its producer's operand `x`, where the producer only moves elements."""
    node = value.producer
    assert node
    try:
        if transpose := node.means(ops.Transpose):
            return x.transposed(shapes.permutation(transpose, known))
        if node.is_a(ops.Indexing):
            return _cut(x, value, known)
        if tile := node.means(ops.Tile):
            for axis, times in enumerate(known.sizes(tile.times)):
                x = x.repeated(axis, times)
        if node.is_a(ops.Expand):
            return x.expanded(known.shape(value))
        return x.reshaped(known.shape(value))
    except (Unknowable, ValueError, IndexError):
        return None


def _cut(x: Strided, value: Value, known: Known) -> Strided | None:
    for axis, (start, count, step) in indexing.block_of(value, known).cuts.items():
        if start is None or count is None:
            return None
        if start != 0 or not known.equations.same(count, x.shape[axis]):
            if (part := x.sliced(axis, fixed(start), fixed(count), step)) is None:
                return None
            x = part
    return x.reshaped(known.shape(value))
