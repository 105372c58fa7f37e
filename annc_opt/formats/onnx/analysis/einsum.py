"""An Einsum with one constant operand, as a MatMul between stock moves of its other tensors."""

from __future__ import annotations

import math
import re
from collections import Counter
from dataclasses import dataclass, replace

from annc_opt.formats.onnx.analysis.shapes import Sizes
from annc_opt.formats.onnx.analysis.views import Constant, Shape

UNKNOWN_RANK = "packing it needs the other operand's rank, which is unknown"
NO_PRODUCT = "an Einsum that is not a product of two operands"

_TERM = r"([A-Za-z]*(?:\.\.\.)?[A-Za-z]*)"
_EQUATION = re.compile(rf"{_TERM},{_TERM}(?:->{_TERM})?")
_MAX_EQUATION = 256
_ELLIPSIS = "..."
_FIRST_EXTRA_LABEL = 0x100  # past those that an equation can hold


@dataclass(frozen=True, slots=True)
class Moves:
    """What happens to a tensor beside the product. In a shape, 0 keeps an axis as it is."""

    axes: Shape = ()
    shape: Shape | None = None


@dataclass(frozen=True)
class Lowered:
    weight: Constant
    is_left: bool
    before: Moves  # a transposition, then a reshape
    after: Moves  # a reshape, then a transposition
    rank: int | None  # of x, as the product sees it


def lower(equation: str, weight: Constant, is_first: bool, x_sizes: Sizes | None) -> Lowered | str:
    """`is_first` says which operand the weight is. Gives the reason where there is no product."""
    terms = _terms(equation.replace(" ", ""), is_first)
    if not terms:
        return NO_PRODUCT
    x, w, y = terms
    w = w.replace(_ELLIPSIS, "")
    is_ranked = _ELLIPSIS not in x or x_sizes is not None
    # One label stands for an unknown number of axes, which must then lead and stay as they are.
    count = len(x_sizes) - len(x.replace(_ELLIPSIS, "")) if x_sizes is not None else 1
    extra = "".join(chr(_FIRST_EXTRA_LABEL + at) for at in range(count if _ELLIPSIS in x else 0))
    x, y = x.replace(_ELLIPSIS, extra), y.replace(_ELLIPSIS, extra)
    if len(w) != len(weight.shape) or not _is_product(x, w, y):
        return NO_PRODUCT
    # ONNX Runtime stretches a summed axis of size 1, which no MatMul does.
    known = dict(zip(x, x_sizes or (), strict=False))
    for label, size in zip(w, weight.shape, strict=True):
        if label not in y and (known.get(label) or max(size, 2)) != size:
            return "an Einsum whose operands may differ in the size of a summed axis"

    lowered = _as_left(x, w, y, weight) or _as_right(x, w, y, weight)
    if isinstance(lowered, str) or is_ranked:
        return lowered
    is_plain = lowered.before == lowered.after == Moves() and len(lowered.weight.shape) == 2
    if not (is_plain and x[0] == y[0] == extra):
        return UNKNOWN_RANK
    return replace(lowered, rank=None)


def _terms(equation: str, is_first: bool) -> tuple[str, str, str] | None:
    """Those of x, the weight and the result."""
    if not (match := len(equation) <= _MAX_EQUATION and _EQUATION.fullmatch(equation)):
        return None
    first, second, result = match.groups()
    if result is None:
        counts = Counter((first + second).replace(".", ""))
        once = sorted(label for label, count in counts.items() if count == 1)
        result = _ELLIPSIS * (_ELLIPSIS in equation) + "".join(once)
    return (second, first, result) if is_first else (first, second, result)


def _is_product(x: str, w: str, y: str) -> bool:
    """It takes no diagonal, sums over some axis, and sums only over those that both have."""
    return (
        all(len(set(term)) == len(term) for term in (x, w, y))
        and set(x) ^ set(w) <= set(y) <= set(x + w)
        and bool(set(w) - set(y))
    )


def _as_left(x: str, w: str, y: str, weight: Constant) -> Lowered | None:
    """Where the weight multiplies from the left, and so nothing need move."""
    if len(w) != 2 or len(x) < 2 or len(y) < 2:
        return None
    if {y[-2], x[-2]} != set(w) or (y[:-2], y[-1]) != (x[:-2], x[-1]):
        return None
    return Lowered(weight.transposed(_order(w, y[-2] + x[-2])), True, Moves(), Moves(), len(x))


def _as_right(x: str, w: str, y: str, weight: Constant) -> Lowered | str:
    stack = "".join(label for label in y if label in x and label in w)
    rows = "".join(label for label in x if label not in w)
    summed = "".join(label for label in x if label not in y)
    columns = "".join(label for label in y if label not in x)
    if stack and not rows:
        return "an Einsum that multiplies each of its matrices by a single vector"
    # A stack of matrices lines up with the axes just before the last row axis.
    kept = rows[:-1] + stack + rows[-1:]
    sizes = dict(zip(w, weight.shape, strict=True))
    k, n = (math.prod(sizes[label] for label in part) for part in (summed, columns))
    weight = weight.transposed(_order(w, stack + summed + columns))
    weight = weight.reshaped((*(sizes[label] for label in stack), k, n))

    same = (0,) * len(kept)
    before = Moves(_moving(x, kept + summed), (*same, k) if len(summed) > 1 else None)
    split = (*same, *(sizes[label] for label in columns)) if len(columns) != 1 else None
    return Lowered(weight, False, before, Moves(_moving(kept + columns, y), split), len(kept) + 1)


def _order(old: str, new: str) -> Shape:
    return tuple(old.index(label) for label in new)


def _moving(old: str, new: str) -> Shape:
    return _order(old, new) if old != new else ()
