"""An Einsum with one constant operand.

before:  einsum("btd,dnh->bnth", x, w)
after:   transpose(reshape(call(x, packed w)))

The weight is rearranged at export in any way. x and the output move only if they must.
"""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Container
from dataclasses import replace

from annc_opt.ir import Shape, Sizes, View, ops
from annc_opt.ir.ops import ANY_RANK
from annc_opt.passes.context import Refusal
from annc_opt.passes.matmul.linear import Linear

UNKNOWN_RANK = "packing it needs the other operand's rank, which is unknown"
NO_PRODUCT = "an Einsum that is not a product of two operands"

_ANY = "*"  # stands for the ellipsis
_TERM = r"([A-Za-z]*\*?[A-Za-z]*)"
_EQUATION = re.compile(rf"{_TERM},{_TERM}(?:->{_TERM})?")
_MAX_EQUATION = 256
_FIRST_EXTRA_LABEL = 0x100  # past those that an equation can hold


def lower(linear: Linear, op: ops.Einsum, view: View) -> Linear:
    """`linear` has the node's operands as they are. Raises Refusal if this is no product."""
    x, w, y = _terms(op.equation, linear.is_left)
    spare = len(linear.weight.shape) - len(w.replace(_ANY, ""))
    if spare < 0 or (spare and _ANY not in w):
        raise Refusal(NO_PRODUCT)
    w = w if spare else w.replace(_ANY, "")
    if op.stretches:
        _require_equal_sums(x, w, y, linear.x.shape, linear.weight.shape)
    may_flip_batch = "batched transposed operand" not in view.lacks
    try:
        return _lowered(linear, x, w, y, may_flip_batch)
    except Refusal:
        if _ANY not in x or view.has_new_shapes or (rank := linear.x.rank) is None:
            raise
    extra = "".join(chr(_FIRST_EXTRA_LABEL + at) for at in range(rank - len(x) + 1))
    if len(extra) < spare:
        raise Refusal(NO_PRODUCT)
    w = w.replace(_ANY, extra[len(extra) - spare :])
    return _lowered(linear, x.replace(_ANY, extra), w, y.replace(_ANY, extra), may_flip_batch)


def _terms(equation: str, is_weight_first: bool) -> tuple[str, str, str]:
    """The labels of x, the weight and the result."""
    text = equation.replace(" ", "").replace(_ANY, "?").replace("...", _ANY)
    if not (match := len(text) <= _MAX_EQUATION and _EQUATION.fullmatch(text)):
        raise Refusal(NO_PRODUCT)
    first, second, result = match.groups()
    if result is None:
        counts = Counter((first + second).replace(_ANY, ""))
        once = sorted(label for label, count in counts.items() if count == 1)
        result = _ANY * (_ANY in text) + "".join(once)
    return (second, first, result) if is_weight_first else (first, second, result)


def _require_equal_sums(x: str, w: str, y: str, x_sizes: Sizes | None, w_sizes: Shape) -> None:
    """ONNX Runtime stretches a summed axis of size 1, which no matrix product does."""
    known = _by_label(x, x_sizes or ())
    for label, size in _by_label(w, w_sizes).items():
        if size and label in x and label not in y and (known.get(label) or max(size, 2)) != size:
            raise Refusal("an Einsum whose operands may differ in the size of a summed axis")


def _by_label(labels: str, sizes: Sizes) -> dict[str, int | None]:
    head, _, tail = labels.partition(_ANY)
    return dict([*zip(head, sizes, strict=False), *zip(tail[::-1], sizes[::-1], strict=False)])


def _lowered(linear: Linear, x: str, w: str, y: str, may_flip_batch: bool) -> Linear:
    summed, new, rows = _only_in(x, y), _only_in(y, x), _only_in(x, w)
    has_diagonal = any(len(set(term)) < len(term) for term in (x, w, y))
    is_product = summed and set(x) ^ set(w) <= set(y) <= set(x + w) and _ANY not in summed + new
    if has_diagonal or not is_product:
        raise Refusal(NO_PRODUCT)
    if found := _in_place(linear, x, w, y, may_flip_batch):
        return found
    if _ANY in x:
        raise Refusal(UNKNOWN_RANK)
    # A stack of matrices lines up with the axes just before the last row axis.
    kept = rows[:-1] + _only_in(y, rows + new) + rows[-1:]
    if not (found := _in_place(linear, kept + summed, w, kept + new, False)):
        raise Refusal("an Einsum that multiplies each of its matrices by a single vector")
    return replace(found, x_order=_moving(x, kept + summed), y_order=_moving(kept + new, y))


def _in_place(linear: Linear, x: str, w: str, y: str, may_flip_batch: bool) -> Linear | None:
    """The product that reads x and writes y in these orders, if there is one."""
    summed, new = _only_in(x, y), _only_in(y, x)
    kept = _only_in(x, summed)
    batch, row = kept[:-1], kept[-1:]
    is_left = transposed = False
    if row and row in w:
        return None
    if (x, y) != (kept + summed, kept + new):
        has_rows_last = x == batch + summed + row
        is_left = len(new) == 1 and y == batch + new + row
        transposed = has_rows_last != is_left
        is_matrix = row not in ("", _ANY) and len(summed) == 1
        in_order = (has_rows_last or x == kept + summed) and (is_left or y == kept + new)
        if not (is_matrix and in_order) or (transposed and batch and not may_flip_batch):
            return None

    # The stack runs from the first batch axis that the weight has, and broadcasts over the rest.
    stacked = batch.lstrip(_only_in(batch, w))
    if stacked and (_ANY in stacked[1:] or row == _ANY):
        return None
    axes = _axes(w, len(linear.weight.shape))

    def sizes(labels: str) -> Shape:
        return tuple(linear.weight.shape[axis] for label in labels for axis in axes[label])

    stack = [size for label in stacked for size in (sizes(label) if label in w else (1,))]
    matrix = (new, summed) if is_left else (summed, new)
    order = [axis for label in stacked + "".join(matrix) for axis in axes.get(label, ())]
    shape = (*stack, *(math.prod(sizes(labels)) for labels in matrix))
    return replace(
        linear,
        weight=linear.weight.transpose(order).reshape(shape),
        features=(*sizes(new), 1) if is_left else sizes(new),
        ranks=_ranks(y),
        is_left=is_left,
        merged_axes=len(summed),
        x_ranks=_ranks(kept + summed[0]),
        transposed=transposed,
        split=None if len(new) == 1 else sizes(new),
    )


def _axes(labels: str, rank: int) -> dict[str, range]:
    axes, start = {}, 0
    for label in labels:
        axes[label] = range(start, start + (rank - len(labels) + 1 if label == _ANY else 1))
        start = axes[label].stop
    return axes


def _ranks(labels: str) -> range:
    count = len(labels)
    return range(count - 1, ANY_RANK.stop) if _ANY in labels else range(count, count + 1)


def _only_in(labels: str, others: Container[str]) -> str:
    return "".join(label for label in labels if label not in others)


def _moving(old: str, new: str) -> Shape:
    return tuple(map(old.index, new)) if old != new else ()
