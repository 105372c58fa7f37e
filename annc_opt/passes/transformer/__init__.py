"""fuse_transformer: attention, norms, rotary positions and gates become tagged calls.

Each rule starts at one kind of node, and either yields replacements, or finds nothing, or raises a
`Refusal` with the reason why it left a near miss alone.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

from annc_opt.findings import Skip
from annc_opt.ir import Meaning, Node, Replacement, View, ops
from annc_opt.ir.symbolic.inference import Inference
from annc_opt.ir.symbolic.known import Unknowable
from annc_opt.passes.context import Context, Refusal
from annc_opt.passes.transformer import (
    attention,
    attention_op,
    cached_attention,
    gate,
    measuring,
    norm,
    rotary,
)
from annc_opt.passes.transformer.scope import Scope

_UNKNOWN_SHAPES = "the shapes of its operands cannot be worked out from those of the model's inputs"


class _Rule(NamedTuple):
    starts: tuple[type[Meaning], ...]
    fuse: Callable[[Node, Scope], Iterator[Replacement]]
    kind: str  # in the report


# Attention comes first: it merges the products that rotary positions then read.
_RULES = (
    _Rule((ops.Softmax,), attention.fuse, attention.KIND),
    _Rule((ops.HostAttention,), attention_op.fuse, attention.KIND),
    _Rule((ops.CachingAttention,), cached_attention.fuse, attention.KIND),
    _Rule((ops.Add,), rotary.fuse, rotary.KIND),
    _Rule((ops.Rotation,), rotary.fuse_op, rotary.KIND),
    _Rule((ops.Normalization,), norm.fuse_op, norm.KIND),
    _Rule((ops.Sqrt, ops.Rsqrt, ops.Pow), norm.fuse_spelled, norm.KIND),
    _Rule((ops.Mul,), gate.fuse, gate.KIND),
)


def find(view: View, context: Context) -> Iterator[Replacement | Skip]:
    inference = Inference(view)
    for graph in view.graphs:
        scope = Scope(graph, view, context, inference)
        for rule in _RULES:
            for node in graph.nodes:
                if node.is_a(*rule.starts) and not context.is_claimed(node):
                    yield from _apply(rule, node, scope)
        yield from measuring.redirect(scope)


def _apply(rule: _Rule, node: Node, scope: Scope) -> list[Replacement] | list[Skip]:
    try:
        return list(rule.fuse(node, scope))
    except (Refusal, Unknowable) as refusal:
        return [Skip(node.name, str(refusal) or _UNKNOWN_SHAPES, rule.kind, node.site)]
