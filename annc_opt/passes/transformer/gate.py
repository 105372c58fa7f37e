"""The first half of a gated feed-forward layer.

before:  activation(x @ wa) * (x @ wb)
after:   gate(call(x, packed [wa wb]))
"""

from __future__ import annotations

from collections.abc import Iterator

from annc_opt.findings import Fusion
from annc_opt.ir import Call, Node, Replacement, Value, ops
from annc_opt.passes.matmul import Linear
from annc_opt.passes.transformer import merge, walking
from annc_opt.passes.transformer.scope import Scope
from kpgemm.shared.ops.gate import Gate

KIND = "gate"


def fuse(node: Node, scope: Scope) -> Iterator[Replacement]:
    """`node` is any multiplication."""
    if len(node.operands) != 2 or not node.result or any(each.is_fixed for each in node.operands):
        return
    behind = [list(merge.products_behind(each)) for each in node.operands]
    if [len(each) for each in behind] != [1, 1] or behind[0] == behind[1]:
        return
    found = [
        _linear(product, value, node, scope)
        for [product], value in zip(behind, node.operands, strict=True)
    ]
    linears = sorted(filter(None, found), key=lambda linear: linear.activation is None)
    if len(linears) != 2:
        return
    a, b = linears
    if b.activation or a.n != b.n or merge.sharing(a, scope) != merge.sharing(b, scope):
        return
    scope.require_free(node.name, [node])
    term, findings = merge.joined(linears)
    call = Call(node.name, Gate(a.n, a.activation), (term,))
    row = Fusion(node.name, KIND, {"size": a.n, "activation": a.activation})
    # The unread copies are replaced too, or they would keep the old products in the graph.
    results = dict.fromkeys([node.result, *_unread(a), *_unread(b)], call)
    yield Replacement([*a.nodes, *b.nodes, node], results, [*findings, row])


def _linear(product: Node, value: Value, reader: Node, scope: Scope) -> Linear | None:
    """The product, if it ends in this value and only the gate reads that."""
    linear = merge.mergeable(product, scope)
    if (
        not linear
        or linear.split is not None
        or linear.result is not walking.plain(value, scope.known)
    ):
        return None
    readers = [each for each in linear.result.readers if each.result not in _unread(linear)]
    is_private = len(readers) == 1 and not linear.result.is_output
    return (
        linear if is_private and (value is linear.result or value.sole_reader is reader) else None
    )


def _unread(linear: Linear) -> list[Value]:
    """Copies of the result that nothing reads. TensorFlow leaves one after each SiLU."""
    copies = (each.result for each in linear.result.readers if each.is_a(ops.Identity))
    return [each for each in copies if each and not (each.readers or each.is_output)]
