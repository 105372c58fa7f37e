"""Products that share their input, as one product. Its input is then staged or quantized once.

before:  q = x @ wq + bq    k = x @ wk + bk    v = x @ wv + bv
after:   call(x, packed [wq wk wv], [bq bk bv]), whose columns the fused ops read in place
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from annc_opt.findings import Finding, Fusion
from annc_opt.ir import Constant, Node, Replacement, Term, Value, ops
from annc_opt.ir.constant import concatenate, literal
from annc_opt.passes import matmul
from annc_opt.passes.matmul import Linear
from annc_opt.passes.matmul.epilogue import bias_values
from annc_opt.passes.matmul.fused import reshape_end
from annc_opt.passes.transformer import walking
from annc_opt.passes.transformer.scope import Columns, Scope
from annc_opt.passes.transformer.terms import Tensor

KIND = "merged products"
_MAX_VISITED = 96


def projections(operands: Sequence[Value], scope: Scope) -> Iterator[Replacement]:
    """Merges the products that an attention's queries, keys and values come from."""
    nodes = dict.fromkeys(node for value in operands for node in products_behind(value))
    linears = filter(None, (mergeable(node, scope) for node in nodes))
    for group in grouped([each for each in linears if not each.activation], scope):
        if len(group) > 1 and not is_excluded(group, scope):
            yield in_columns(group, scope)


def grouped(linears: Sequence[Linear], scope: Scope) -> list[list[Linear]]:
    groups: dict[Hashable, list[Linear]] = defaultdict(list)
    for linear in linears:
        groups[sharing(linear, scope)].append(linear)
    return list(groups.values())


def products_behind(value: Value) -> Iterator[Node]:
    """The nearest products that the value's content comes from."""
    values = [value]
    for each in itertools.islice(values, _MAX_VISITED):
        node = each.producer
        if node is None or node.graph is not value.graph or each.is_fixed or node.is_a(ops.ShapeOf):
            continue
        if node.is_a(ops.Multiplying, ops.TaggedCall):
            yield node
        else:
            known_part = node.operands[:1] if node.is_a(ops.Reshape) else node.operands
            values += [
                operand
                for operand in known_part or node.inputs[:1]
                if operand and operand not in values
            ]


def mergeable(node: Node, scope: Scope) -> Linear | None:
    """The product with its bias and activation, if it is x @ w with nothing else."""
    found = (
        matmul.recognize(node, scope.view, scope.context) if scope.context.is_free(node) else None
    )
    if not isinstance(found, Linear):
        return None
    linear = matmul.extend(found, scope.view, scope.context, fold_scales=False)
    is_plain = linear.takes_rows and replace(linear, activation=None).is_open
    if not is_plain or linear.residual or not can_be_repacked(linear):
        return None
    if not (scope.known.has_shape(linear.x) and scope.known.has_shape(linear.result)):
        return None
    linear = _unflattened(linear, scope)
    has_fixed_bias = linear.bias is None or bias_values(linear) is not None
    return linear if has_fixed_bias and not linear.reshapes else None


def _unflattened(linear: Linear, scope: Scope) -> Linear:
    """Without a reshape of x to a matrix and back, of which each product has its own."""
    known, before = scope.known, walking.made_by(linear.x, scope.known, ops.Reshape)
    after = linear.result.sole_reader
    nodes, result = linear.nodes, linear.result
    if not linear.reshapes and after and after.is_a(ops.Reshape) and scope.context.is_free(after):
        nodes, result = (*nodes, after), after.result or result
    if not before or not known.has_shape(before.operands[0]) or not known.has_shape(result):
        return linear
    x = walking.plain(before.operands[0], known)
    *rows, k = known.shape(x) or (1,)
    if k != linear.k or not known.same(known.shape(result), (*rows, linear.n)):
        return linear
    ranks = range(len(rows) + 1, len(rows) + 2)
    return replace(linear, x=x, x_ranks=ranks, nodes=nodes, result=result, reshapes=(), split=None)


def can_be_repacked(linear: Linear) -> bool:
    """A weight that an earlier run stored as integers would be rounded a second time."""
    return not linear.exact.startswith("int")


def sharing(linear: Linear, scope: Scope) -> Hashable:
    """Equal for products that can be merged."""
    return walking.plain(linear.x, scope.known), linear.k, linear.exact


def joined(group: Sequence[Linear]) -> tuple[Term, list[Finding]]:
    """The results before any activation, side by side, and the report's rows."""
    has_bias = any(each.bias for each in group)
    merged = replace(
        group[0],
        weights=tuple(dict.fromkeys(name for each in group for name in each.weights)),
        weight=concatenate([each.weight for each in group], -1),
        bias=concatenate([_bias(each) for each in group], 0) if has_bias else None,
        activation=None,
        split=None,
        folded=tuple(fold for each in group for fold in each.folded),
    )
    product = merged.describe()
    row = Fusion(
        "+".join(each.name for each in group), KIND, {"products": [each.name for each in group]}
    )
    return merged.term(product), [product, row] if len(group) > 1 else [product]


def is_excluded(group: Sequence[Linear], scope: Scope) -> bool:
    return bool(scope.context.excluded("+".join(each.name for each in group)))


def _bias(linear: Linear) -> Constant:
    return (bias_values(linear) or literal(np.float32(0)).broadcast((linear.n,))).cast(np.float32)


def in_columns(group: Sequence[Linear], scope: Scope) -> Replacement:
    """Readers other than the fused ops get their columns from a Slice."""
    term, findings = joined(group)
    *rows, _ = scope.known.shape(group[0].x)
    whole = Tensor(term, (*rows, sum(each.n for each in group)))
    results, start = {}, 0
    for each in group:
        scope.merged[each.result] = Columns(whole, start, each.n)
        part: Term = scope.terms.stock(
            "slice", term, axis=len(rows), start=start, stop=start + each.n
        )
        results[each.result] = (
            part if each.split is None else reshape_end(part, 1, each.split, len(rows) + 1)
        )
        results.update(_cut_into_heads(each.result, Tensor(part, (*rows, each.n)), scope))
        start += each.n
    nodes = [node for each in group for node in each.nodes]
    return Replacement([*nodes, *scope.bypass(results)], results, findings)


def _cut_into_heads(result: Value, part: Tensor, scope: Scope) -> Iterator[tuple[Value, Term]]:
    """A reshape of the last axis alone can do without the ops that compute its sizes."""
    for node in result.readers:
        is_ours = (
            node.is_a(ops.Reshape) and node.graph is scope.graph and scope.context.is_free(node)
        )
        if is_ours and node.result and scope.known.has_shape(node.result):
            shape, kept = scope.known.shape(node.result), len(part.shape) - 1
            if shape[:kept] == part.shape[:kept] and all(isinstance(s, int) for s in shape[kept:]):
                yield node.result, scope.terms.reshaped(part, shape, node).term
