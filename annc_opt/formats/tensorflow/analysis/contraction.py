"""MatMul, BatchMatMul and Einsum, each restated as a product that KPGEMM can run."""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Container, Mapping
from dataclasses import dataclass, replace

import tensorflow as tf

from annc_opt.formats.tensorflow.analysis.constants import FLOAT32, Blocked, Constant, Shape
from annc_opt.formats.tensorflow.analysis.dataflow import accelerator
from annc_opt.formats.tensorflow.analysis.graph import Frame, GraphError, Node, Output

PERMUTED = "ANNC's own tool has already permuted its weights; start from the original model"

_TRANSPOSE_FLAGS = {
    "MatMul": ("transpose_a", "transpose_b"),
    **dict.fromkeys(("BatchMatMul", "BatchMatMulV2", "BatchMatMulV3"), ("adj_x", "adj_y")),
}
_OTHER_PRODUCT = re.compile(r"MatMul|^XlaDot|^XlaEinsum|^UniformQuantizedDot")
_EQUATION = re.compile(r"([a-zA-Z*]*),([a-zA-Z*]*)->([a-zA-Z*]*)")
_NOT_PLAIN = "the Einsum is not a plain matrix product"


class Refusal(Exception):
    """Why a product is left alone, in the user's terms."""


@dataclass(frozen=True)
class Contraction:
    x: Output
    via: Output  # the input that the weight arrives by
    weight: Constant  # (*stack, k, n), or (*stack, n, k) on the left
    is_left: bool
    transposed: bool
    rank: int  # of the output, at the least
    stock_op: str  # the simplest op that can stand for it
    merged_axes: int = 1  # the last axes of x that make up k
    split: Shape | None = None  # the last axes of the output, where they are not just (n,)
    x_order: Shape = ()  # a transposition of x before all else
    y_order: Shape = ()  # and one of the output after all else

    @property
    def k(self) -> int:
        return self.weight.shape[-1 if self.is_left else -2]

    @property
    def n(self) -> int:
        return self.weight.shape[-2 if self.is_left else -1]

    @property
    def stack(self) -> Shape:
        return self.weight.shape[:-2]

    @property
    def features(self) -> Shape:
        """The shape of a bias that can be added to the output."""
        if self.split is not None:
            return self.split
        return (self.n, 1) if self.is_left else (self.n,)

    @property
    def takes_rows(self) -> bool:
        """Whether it is x @ w with one matrix, and the last axis of x is k."""
        moves = self.is_left or self.transposed or self.x_order
        return not (moves or self.stack) and self.merged_axes == 1


def is_product(node: Node) -> bool:
    if node.op == "Einsum":
        return len(node.inputs) == 2
    return not node.callees and bool(_OTHER_PRODUCT.search(node.op))


def contraction(frame: Frame, node: Node) -> Contraction:
    """Raises Refusal unless the product is safe to pack."""
    _require_plain_float32(frame, node)
    side, weight = _constant_side(node)
    try:
        return (_einsum if node.op == "Einsum" else _matmul)(node, side, weight)
    except ValueError as error:
        raise Refusal("its weight is computed in too many steps") from error


def _matmul(node: Node, side: int, weight: Constant) -> Contraction:
    if len(weight.shape) < 2 or (node.op == "MatMul" and len(weight.shape) > 2):
        raise Refusal("its weight is not a matrix")
    flags = [node.attr(name).b for name in _TRANSPOSE_FLAGS[node.op]]
    return Contraction(
        x=node.inputs[1 - side],
        via=node.inputs[side],
        weight=weight.swap_last_axes() if flags[side] else weight,
        is_left=side == 0,
        transposed=flags[1 - side],
        rank=len(weight.shape),
        stock_op="MatMul" if node.op == "MatMul" else "BatchMatMulV2",
    )


def _require_plain_float32(frame: Frame, node: Node) -> None:
    if node.op != "Einsum" and node.op not in _TRANSPOSE_FLAGS:
        if "Quantized" in node.op:
            raise Refusal("the product is quantized")
        raise Refusal(f"{node.op} is not a plain dense product")
    if "rhs_format" in node.proto.attr or "lhs_format" in node.proto.attr:
        raise GraphError(PERMUTED)
    if len(node.inputs) != 2:
        raise GraphError(f"the product {node.name!r} does not have two inputs")
    for name in ("Ta", "Tb", "Tout") if node.op == "BatchMatMulV3" else ("T",):
        code = node.attr(name).type
        if code != tf.float32.as_datatype_enum:
            raise Refusal(f"it multiplies {_type_name(code)}, not float32")
    if device := accelerator(frame, node):
        raise Refusal(f"it is placed on a {device}")


def _type_name(code: int) -> str:
    try:
        return str(tf.as_dtype(code).name)
    except TypeError:
        return "another type"


def _constant_side(node: Node) -> tuple[int, Constant]:
    constants = [each.constant for each in node.inputs]
    if all(constants):
        raise Refusal("both operands are constant")
    for side, weight in enumerate(constants):
        if weight and weight.sources and weight.dtype == FLOAT32:
            if not weight.size:
                raise Refusal("its weight is empty")
            return side, weight
    for value in (each.operand for each in reversed(node.inputs)):
        if isinstance(value, Blocked):
            raise Refusal(value.reason)
        if isinstance(value, Constant) and value.obstacle:
            raise Refusal(value.obstacle)
    raise Refusal("neither operand is a constant weight")


def _einsum(node: Node, side: int, weight: Constant) -> Contraction:
    equation = node.attr("equation").s.decode(errors="replace").replace("...", "*")
    match = _EQUATION.fullmatch(equation)
    if not match or any(len(set(labels)) < len(labels) for labels in match.groups()):
        raise Refusal(_NOT_PLAIN)
    w, x, out = match[1 + side], match[2 - side], match[3]
    axes = _axes(w, len(weight.shape))
    summed, new = _only_in(x, out), _only_in(out, x)
    if (
        not summed
        or "*" in summed + new
        or set(axes) - set(x) != set(new)
        or set(summed) - set(axes)
    ):
        raise Refusal(_NOT_PLAIN)
    with contextlib.suppress(Refusal):
        return _ordered_einsum(node, side, weight, axes, x, out)
    if "*" in x + out:
        raise Refusal(_NOT_PLAIN)

    # A stack of matrices lines up with the axes just before the last row axis.
    rows = _only_in(x, axes)
    kept = rows[:-1] + _only_in(out, rows + new) + rows[-1:]
    return replace(
        _ordered_einsum(node, side, weight, axes, kept + summed, kept + new),
        x_order=_transposition(x, kept + summed),
        y_order=_transposition(kept + new, out),
    )


def _only_in(labels: str, others: Container[str]) -> str:
    return "".join(label for label in labels if label not in others)


def _transposition(old: str, new: str) -> Shape:
    return tuple(map(old.index, new)) if old != new else ()


def _ordered_einsum(
    node: Node, side: int, weight: Constant, axes: Mapping[str, range], x: str, out: str
) -> Contraction:
    """The weight may be rearranged in any way, but x and the output must already be in order."""
    summed, new = _only_in(x, out), _only_in(out, x)

    def sizes(labels: str) -> Shape:
        return tuple(weight.shape[axis] for label in labels for axis in axes[label])

    kept = "".join(label for label in x if label in out)
    batch, row = kept[:-1], kept[-1:]
    is_plain = x == kept + summed and out == kept + new
    is_matrix = row not in ("", "*") and len(summed) == 1
    transposed = x == batch + summed + row
    is_left = len(new) == 1 and out == batch + new + row
    in_order = (transposed or x == kept + summed) and (is_left or out == kept + new)
    if row in axes or not (is_plain or (is_matrix and in_order)):
        raise Refusal(_NOT_PLAIN)
    if is_plain:
        transposed = is_left = False

    # The stack runs from the first batch axis that the weight has, and broadcasts over the rest.
    stacked = batch[
        min((at for at, label in enumerate(batch) if label in axes), default=len(batch)) :
    ]
    if stacked and ("*" in stacked[1:] or row == "*"):
        raise Refusal(_NOT_PLAIN)
    stack = [size for label in stacked for size in (sizes(label) if label in axes else (1,))]
    matrix = (new, summed) if is_left else (summed, new)
    order = [axis for label in stacked + "".join(matrix) for axis in axes.get(label, ())]
    shape = (*stack, *(math.prod(sizes(labels)) for labels in matrix))
    return Contraction(
        x=node.inputs[1 - side],
        via=node.inputs[side],
        weight=weight.transpose(order).reshape(shape),
        is_left=is_left,
        transposed=transposed != is_left,
        rank=len(out.replace("*", "")),
        stock_op="BatchMatMulV2" if kept.strip("*") else "Einsum",
        merged_axes=len(summed),
        split=None if len(new) == 1 else sizes(new),
    )


def _axes(labels: str, rank: int) -> dict[str, range]:
    """The weight's axes for each label. An ellipsis that stands for none is left out."""
    spare = rank - len(labels.replace("*", ""))
    if spare < 0 or (spare and "*" not in labels):
        raise Refusal(_NOT_PLAIN)
    axes, start = {}, 0
    for label in labels:
        if count := spare if label == "*" else 1:
            axes[label] = range(start, start + count)
        start += count
    return axes
