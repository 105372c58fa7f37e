"""Shapes that are taken of values which the fused ops no longer compute.

before:  Shape(repeat_heads(k)), which would keep the repeating alive
after:   the same numbers, from the shapes of earlier tensors
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress

from annc_opt.ir import Replacement, ops
from annc_opt.ir.symbolic import items
from annc_opt.ir.symbolic.known import Unknowable
from annc_opt.passes.transformer.scope import Scope


def redirect(scope: Scope) -> Iterator[Replacement]:
    for value, known in scope.bypassed.items():
        for node in value.readers:
            is_ours = node.graph is scope.graph and scope.context.is_free(node)
            if (op := node.means(ops.ShapeOf)) and is_ours and node.result and value.producer:
                with suppress(Unknowable):
                    term = scope.terms.sizes(items.measured(op, known), value.producer)
                    if (dtype := known.dtype(node.result)) != "int64":
                        term = scope.terms.stock("cast", term, to=dtype)
                    yield Replacement([node], {node.result: term}, ())
