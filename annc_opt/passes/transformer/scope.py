"""What the rules share while they work on one graph."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from annc_opt.ir import Graph, Node, Term, Value, View
from annc_opt.ir.symbolic.inference import Inference
from annc_opt.ir.symbolic.known import Known
from annc_opt.passes.context import Context, Refusal
from annc_opt.passes.transformer.heads import Located
from annc_opt.passes.transformer.masks import Masks
from annc_opt.passes.transformer.terms import Tensor, Terms
from annc_opt.passes.transformer.walking import describe
from kpgemm.shared.ops.heads import Heads


class Columns(NamedTuple):
    """Where a product's result lies in that of the product that it was merged into."""

    whole: Tensor
    start: int
    width: int


@dataclass
class Scope:
    graph: Graph
    view: View
    context: Context
    inference: Inference
    merged: dict[Value, Columns] = field(default_factory=dict)
    # Values that need no longer be computed, unless something asks for their shape.
    bypassed: dict[Value, Known] = field(default_factory=dict)

    @cached_property
    def known(self) -> Known:
        return self.inference.of(self.graph)

    @cached_property
    def terms(self) -> Terms:
        return Terms(self.graph, self.known, self.bypassed)

    @cached_property
    def masks(self) -> Masks:
        return Masks(self.known, self.terms)

    def require_free(self, name: str, nodes: Iterable[Node]) -> None:
        if reason := self.context.excluded(name):
            raise Refusal(reason)
        for node in nodes:
            if not self.context.is_free(node):
                raise Refusal(
                    node.meaning.obstacle or f"{describe(node)} is part of another fusion"
                )

    def require_opset(self, first: int) -> None:
        if self.view.format == "onnx" and self.view.opset < first:
            raise Refusal(f"the model's opset is {self.view.opset}; {first} or later is needed")

    def require_float32(self, values: Iterable[Value]) -> None:
        for dtype in map(self.known.dtype, values):
            if dtype != "float32":
                raise Refusal(
                    f"it computes in {dtype}, not float32" if dtype else "its type is unknown"
                )

    def read(self, found: Located, before: Node) -> tuple[Term, Heads]:
        """The input that holds these heads, which is a merged product if that can be done."""
        source, columns = self.terms.of(found.source), self.merged.get(found.source)
        if (
            columns
            and not found.order
            and found.heads.order != "bhld"
            and found.shape[-1] == columns.width
        ):
            source = columns.whole
            heads = replace(found.heads, start=found.heads.start + columns.start)
            found = replace(found, shape=(*found.shape[:-1], source.shape[-1]), heads=heads)
        return found.tensor(source, self.terms, before).term, found.heads

    def bypass(self, values: Iterable[Value], known: Known | None = None) -> list[Node]:
        """Returns their producers. Those must be claimed, since their operands are now read."""
        found = dict.fromkeys(values, known or self.known)
        self.bypassed.update(found)
        return [value.producer for value in found if value.producer]


def numbered(inputs: Sequence[tuple[Term, Heads]]) -> tuple[list[Term], list[Heads]]:
    """The distinct inputs, and the heads with the number of the input that each is in."""
    terms = list(dict.fromkeys(term for term, _ in inputs))
    return terms, [replace(heads, input=terms.index(term)) for term, heads in inputs]
