"""How a pass says what it wants: old values, each with the expression that gives it instead.

An expression is written once however many others use it, even those of other replacements. It may
read any old value, also one that is itself replaced. Nodes that nothing then reads are removed.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from annc_opt.findings import Finding, Fusion, Product
from annc_opt.ir.constant import Constant
from annc_opt.ir.graph import Node, Value
from annc_opt.ir.ops import ANY_RANK
from annc_opt.ir.walks import reached
from kpgemm.shared.ops.algebra import StockKind


@dataclass(frozen=True, eq=False, slots=True)
class Stock:
    """An op of the host's own, by the name of its primitive in `kpgemm.shared.ops.algebra`."""

    kind: StockKind
    operands: Sequence[Term]
    attrs: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, eq=False, slots=True)
class Copy:
    """An old node again, on other inputs and with some of the format's own attributes changed."""

    node: Node
    operands: Sequence[Term | None]  # one for each of the node's `inputs`
    attrs: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, eq=False, slots=True)
class Part:
    """One output of a Copy or a Call. The whole itself stands for its first."""

    whole: Copy | Call
    position: int


@dataclass(frozen=True, eq=False, slots=True)
class Packed:
    """A float32 weight of `product.shape`, stored in the format that the plan gives the product."""

    weight: Constant
    product: Product


@dataclass(frozen=True, eq=False, slots=True)
class Call:
    """A tagged call."""

    name: str
    # One of kpgemm.shared.ops. If operands are Packed, a function from their Formats to the op.
    op: Any
    operands: Sequence[Term]
    ranks: range = ANY_RANK  # that the first operand may have, for `unpack` to choose an op
    # For a call that multiplies but has no Packed operand: the plan sets its op's `precision`.
    fusion: Fusion | None = None


Term = Value | Constant | Stock | Copy | Part | Packed | Call


@dataclass(frozen=True, eq=False, slots=True)
class Replacement:
    """`nodes` are those whose work the expressions take over. No later pass may take them."""

    nodes: Sequence[Node]
    results: Mapping[Value, Term]
    findings: Sequence[Finding]  # the report's rows, with the Product of each Packed


def operands_of(term: Term) -> Sequence[Term]:
    if isinstance(term, Part):
        return (term.whole,)
    if isinstance(term, Stock | Copy | Call):
        return [each for each in term.operands if each is not None]
    return ()


def terms_of(replacements: Iterable[Replacement]) -> list[Term]:
    return reached((term for each in replacements for term in each.results.values()), operands_of)
