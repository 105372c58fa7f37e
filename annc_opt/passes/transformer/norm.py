"""LayerNorm and RMSNorm over the last axis, with the residual sum before them.

before:  norm(x + residual), as one op or spelled out
after:   call(x, residual, scale, bias)
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from annc_opt.findings import Finding, Fusion
from annc_opt.ir import Call, Node, Replacement, Term, Value, ops
from annc_opt.ir.symbolic import shapes
from annc_opt.ir.symbolic.known import Unknowable, from_front
from annc_opt.passes import matmul
from annc_opt.passes.context import Refusal
from annc_opt.passes.matmul import Linear
from annc_opt.passes.transformer import merge, spelled_norm, walking
from annc_opt.passes.transformer.scope import Scope
from annc_opt.passes.transformer.spelled_norm import Parts
from kpgemm.shared.ops.norm import Norm

KIND = "norm"


def fuse_spelled(root: Node, scope: Scope) -> Iterator[Replacement]:
    try:
        parts = spelled_norm.recognize(root, scope.known)
    except Unknowable:
        return
    if parts:
        yield _replace(root, parts, scope)


def fuse_op(node: Node, scope: Scope) -> Iterator[Replacement]:
    op, [x] = node.expect(ops.Normalization), node.operands
    result, *others = node.outputs
    total = op.total
    if not result or any(
        each.readers or each.is_output for each in others if each and each is not total
    ):
        raise Refusal("its mean or its variance is also used")
    if op.axis != -1:
        rank = len(scope.known.shape(x))
        if from_front(op.axis, rank) != rank - 1:
            raise Refusal("it is over more axes than the last")
    parts = Parts(x, op.epsilon, op.centered, result, [node], op.scale, op.bias)
    yield _with_skip(node, op.skip, parts, scope) if op.skip else _replace(node, parts, scope)


def _replace(node: Node, parts: Parts, scope: Scope) -> Replacement:
    size = _checked_size(node, parts, scope)
    addends = [parts.x]
    if total := _residual_sum(parts, size, scope):
        addends, parts.nodes = list(total.operands), [*parts.nodes, total]
    call, row = _call(node, parts, size, addends, scope)
    skipped = (
        each for inner in parts.nodes for each in inner.outputs if each and each is not parts.result
    )
    scope.bypass(skipped)
    return Replacement(parts.nodes, {parts.result: call}, (row,))


def _with_skip(node: Node, skip: Value, parts: Parts, scope: Scope) -> Replacement:
    """ONNX Runtime's form, which first adds a residual and a bias, and may give the sum too."""
    op, size = node.expect(ops.Normalization), _checked_size(node, parts, scope)
    x: Term = parts.x
    findings: list[Finding] = []
    if bias := op.skip_bias:
        x = scope.terms.stock("add", x, bias)
        # The optimizer took this bias from the product before, which can add it for free.
        if linear := _product_without_bias(parts.x, scope):
            linear = replace(linear, bias=bias)
            findings.append(product := linear.describe())
            x, parts.nodes = linear.term(product), [*parts.nodes, *linear.nodes]
    addends, results = [x, skip], {}
    if total := op.total:
        results[total] = scope.terms.stock("add", *addends)
        addends = [results[total]] if total.readers or total.is_output else addends
    call, row = _call(node, parts, size, addends, scope)
    return Replacement(parts.nodes, {**results, parts.result: call}, (*findings, row))


def _product_without_bias(value: Value, scope: Scope) -> Linear | None:
    node = value.producer
    if not (
        node
        and value.sole_reader
        and node.is_a(ops.MatMul, ops.TaggedCall)
        and scope.context.is_free(node)
    ):
        return None
    linear = matmul.recognize(node, scope.view, scope.context)
    if not isinstance(linear, Linear) or not merge.can_be_repacked(linear):
        return None
    is_bare = linear.takes_rows and linear.is_open and not (linear.bias or linear.residual)
    return linear if is_bare and linear.split is None else None


def _checked_size(node: Node, parts: Parts, scope: Scope) -> int:
    known = scope.known
    scope.require_free(node.name, parts.nodes)
    vectors = [each for each in (parts.scale, parts.bias) if each]
    scope.require_float32([parts.x, parts.result, *vectors])
    if not (math.isfinite(parts.epsilon) and parts.epsilon >= 0):
        raise Refusal("its epsilon is negative or not finite")
    # A scale of several numbers only fits an x of as many.
    ends = [known.shape(each)[-1:] for each in (parts.x, *vectors) if known.has_shape(each)]
    size = next((end[0] for end in ends if end and isinstance(end[0], int)), 0)
    if size < 2:
        raise Refusal("the size of its last axis is unknown, or 1")
    for shape in map(known.shape, vectors):
        if shape != shapes.padded((size,), len(shape)):
            raise Refusal("its scale or its bias does not hold one number for each feature")
    return size


def _residual_sum(parts: Parts, size: int, scope: Scope) -> Node | None:
    """The sum that only the norm reads. A constant is a bias, which a product adds for free."""
    x, known = parts.x, scope.known
    total = x.producer
    if not total or not total.is_a(ops.Add) or total.graph is not scope.graph:
        return None
    made = (each for node in parts.nodes for each in node.outputs if each)
    copies = [x, *(each for each in made if walking.plain(each, known) is x)]
    readers = (reader for each in copies for reader in walking.data_readers(each))
    is_private = set(readers) <= set(parts.nodes) and not any(each.is_output for each in copies)
    fits = all(
        not each.is_fixed and known.has_shape(each) and known.shape(each)[-1:] == (size,)
        for each in total.operands
    )
    return total if is_private and fits and scope.context.is_free(total) else None


def _call(
    node: Node, parts: Parts, size: int, addends: Sequence[Term], scope: Scope
) -> tuple[Call, Fusion]:
    terms = scope.terms
    vectors = [
        terms.reshaped(terms.of(each), (size,), node).term
        for each in (parts.scale, parts.bias)
        if each
    ]
    op = Norm(
        size, parts.epsilon, parts.centered, len(addends) > 1, bool(parts.scale), bool(parts.bias)
    )
    details = {"form": "layer" if op.centered else "rms", "size": size, "residual": op.residual}
    return Call(node.name, op, (*addends, *vectors)), Fusion(node.name, KIND, details)
