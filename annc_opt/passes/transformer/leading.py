"""Maps whatever axes come before the queries and keys onto the op's two: batch and heads.

A graph may have (batch, heads), (batch * heads,), (batch, groups, heads in a group) or none at all,
and may change between these on the way. They always count the same matrices in the same order.
"""

from __future__ import annotations

from typing import NamedTuple

from annc_opt.ir.symbolic import sizes
from annc_opt.ir.symbolic.known import Known, Unknowable
from annc_opt.ir.symbolic.sizes import Shape, Size

_MAX_HEADS = 256


class Folded(NamedTuple):
    expanded: Shape  # what the tensor's own axes must be broadcast to first
    batch: Size
    heads: Size


def head_counts(leading: Shape, known: Known) -> list[int]:
    """The numbers of heads worth trying. Each of them is right; some need fewer copies."""
    factor = sizes.split(known.equations.simplify(sizes.product(leading)))[0].numerator
    return [count for count in range(min(factor, _MAX_HEADS), 0, -1) if factor % count == 0]


def assume_heads(own: Size, broadcast: Size, known: Known) -> None:
    """Where the -1 of a Reshape gave a number of heads, take it to be that of the others.

    It could also be 1, if two inputs had different batch sizes. The fused op then fails.
    """
    if isinstance(broadcast, int) and known.equations.is_quotient(own):
        known.equations.learn(broadcast, own)


def fold(own: Shape, leading: Shape, heads: int, known: Known) -> Folded:
    """For a tensor with the axes `own`, which broadcast against the scores' `leading` ones."""
    own, leading = (tuple(map(known.equations.simplify, each)) for each in (own, leading))
    for split in range(len(leading), -1, -1):
        if sizes.product(leading[split:]) == heads:
            batch = _grouped(own[:split], leading[:split], known, may_grow=True)
            within = _grouped(own[split:], leading[split:], known, may_grow=False)
            return Folded(batch + within, sizes.product(batch), sizes.product(within))
    if all(size == 1 for size in own):
        return Folded(own, 1, 1)
    expanded = _full(own, leading, known)
    if (batches := known.equations.quotient(sizes.product(expanded), heads)) is None:
        raise Unknowable
    return Folded(expanded, batches, heads)


def _grouped(own: Shape, leading: Shape, known: Known, may_grow: bool) -> Shape:
    """Several axes that become one. The op broadcasts that as a whole or not at all."""
    used = [size for mine, size in zip(own, leading, strict=True) if (mine, size) != (1, 1)]
    is_one_axis = len(used) == 1 and (may_grow or used[0] != 1)
    return own if is_one_axis or all(size == 1 for size in own) else _full(own, leading, known)


def _full(own: Shape, leading: Shape, known: Known) -> Shape:
    result = []
    for mine, size in zip(own, leading, strict=True):
        is_equal = known.equations.same(mine, size) or (_is_plural(mine) and _is_plural(size))
        if mine != 1 and not is_equal:
            raise Unknowable
        result.append(size if mine == 1 else mine)
    return tuple(result)


def _is_plural(size: Size) -> bool:
    """Two such sizes can only broadcast by being equal."""
    return sizes.is_whole(size) and sizes.split(size)[0] > 1
