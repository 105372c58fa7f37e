"""Attention as one op of the host's: ONNX's own, or one that ONNX Runtime's optimizer wrote.

    before:  Attention(q, k, v, mask, past)    or    Attention(x, weight, bias, padding)
    after:   call(q, k, v, masks...), after a packed product if the op held the weight

Where ONNX Runtime and the specification differ, as on a row with every key hidden, this follows
ONNX Runtime: its answers are the ones that the model's users have.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from annc_opt.findings import Finding
from annc_opt.ir import Call, Constant, Node, Replacement, Term, Value, ops
from annc_opt.ir.symbolic.known import fixed
from annc_opt.ir.symbolic.sizes import Size
from annc_opt.passes.context import Refusal
from annc_opt.passes.matmul import Linear
from annc_opt.passes.transformer import attention, heads, merge, op_masks, output, walking
from annc_opt.passes.transformer.heads import Located
from annc_opt.passes.transformer.scope import Scope, numbered
from annc_opt.passes.transformer.steps import Stage
from kpgemm.shared.ops.attention import Attention, Softmax
from kpgemm.shared.ops.heads import Heads


@dataclass(frozen=True)
class _HeadSizes:
    """Of the queries, the keys or the values."""

    batch: Size
    heads: int
    length: Size
    size: int

    @property
    def width(self) -> int:
        return self.heads * self.size


@dataclass
class _Fusing:
    node: Node
    host: ops.HostAttention
    scope: Scope
    sizes: list[_HeadSizes]
    inputs: list[tuple[Term, Heads]] = field(default_factory=list)
    earlier: list[Replacement] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    results: dict[Value, Term] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)


def fuse(node: Node, scope: Scope) -> Iterator[Replacement]:
    host, result = node.expect(ops.HostAttention), node.outputs[0]
    scope.require_free(node.name, [node])
    scope.require_float32(each for each in (*node.operands, host.value) if each)
    if not result:
        raise Refusal("its output is not used")
    if host.weight:
        weight = _constant_weight(host.weight, scope)
        q, k, v = sizes = _sizes_with_weight(host, weight, scope)
    else:
        q, k, v = sizes = _sizes(host, scope)
    if q.size != k.size or k.heads != v.heads or q.heads % k.heads:
        raise Refusal("its queries, keys and values do not fit each other")
    scale = attention.checked_scale(host.scale or 1 / math.sqrt(q.size))
    past = scope.known.shape(host.past[0])[-2] if host.past else 0
    stage = Stage((q.batch, q.heads, q.length, past + k.length), (0, 1, 2, 3), q.length)
    changes = op_masks.changes_of(node, stage, past, scope)
    may_hide_a_row = host.is_standard and (host.mask or host.has_window)
    softmax: Softmax = "empty-to-zero" if may_hide_a_row else "plain"
    steps = attention.checked_steps(changes, softmax, scope)
    masks = [change.given.term for change in changes if change.given]
    whole = (q.batch, q.heads, q.length, v.size)
    is_flat = len(scope.known.shape(node.operands[0])) == 3
    plan = (
        None
        if is_flat
        else output.plan(result, whole, whole, (0, 1, 2, 3), scope.known, scope.terms)
    )

    draft = _Fusing(node, host, scope, sizes)
    if host.weight:
        _project(draft, weight)
    elif host.bias:
        _add_biases(draft, host.bias)
    else:
        _read_in_place(draft)
    _extend_cache(draft)
    inputs, (in_q, in_k, in_v) = numbered(draft.inputs)
    order = plan.order if plan else "blw"
    kv_heads = draft.sizes[1].heads
    op = Attention(
        q.heads, kv_heads, q.size, v.size, in_q, in_k, in_v, order, scale, steps, softmax
    )
    fusion = attention.row(node.name, op)
    call = Call(node.name, op, (*inputs, *masks), fusion=fusion)
    draft.results[plan.values[-1] if plan else result] = plan.finish(call) if plan else call
    nodes = [node, *draft.nodes, *scope.bypass(plan.values if plan else ())]
    yield from draft.earlier
    yield Replacement(nodes, draft.results, (*draft.findings, fusion))


def _operands(host: ops.HostAttention) -> tuple[Value, Value, Value]:
    assert host.key and host.value
    return host.operands[0], host.key, host.value


def _sizes(host: ops.HostAttention, scope: Scope) -> list[_HeadSizes]:
    found = []
    for value, count in zip(
        _operands(host), (host.heads, host.kv_heads, host.kv_heads), strict=True
    ):
        shape = scope.known.shape(value)
        if len(shape) == 4:
            found.append(_HeadSizes(shape[0], fixed(shape[1]), shape[2], fixed(shape[3])))
        elif len(shape) == 3:
            found.append(_cut(shape[0], count, shape[1], fixed(shape[2])))
        else:
            raise Refusal("its operands have neither 3 nor 4 axes")
    if any(not each.width for each in found):
        raise Refusal("its heads are empty")
    return found


def _cut(batch: Size, count: int, length: Size, width: int) -> _HeadSizes:
    if count <= 0 or width <= 0 or width % count:
        raise Refusal("its width does not divide into its heads")
    return _HeadSizes(batch, count, length, width // count)


def _constant_weight(weight: Value, scope: Scope) -> Constant:
    if weight.constant is None:
        raise Refusal(weight.why_not_constant or "its weight is not constant")
    if reason := scope.context.excluded(weight.constant.main_source.name):
        raise Refusal(reason)
    return weight.constant


def _sizes_with_weight(host: ops.HostAttention, weight: Constant, scope: Scope) -> list[_HeadSizes]:
    shape, columns = scope.known.shape(host.operands[0]), weight.shape[1:]
    widths = host.widths or [sum(columns) // 3] * 3
    if len(shape) != 3 or len(widths) != 3 or columns != (sum(widths),):
        raise Refusal("its weight does not fit its input and its heads")
    return [_cut(shape[0], host.heads, shape[1], width) for width in widths]


def _project(draft: _Fusing, weight: Constant) -> None:
    node = draft.node
    linear = Linear(
        name=f"{node.name}/qkv",
        weights=(weight.main_source.name,),
        nodes=(node,),
        result=node.operands[0],  # no value of the graph holds it
        weight=weight,
        features=None,
        ranks=range(3, 4),
        bias=draft.host.bias,
        x=node.operands[0],
        x_ranks=range(3, 4),
    )
    draft.findings.append(product := linear.describe())
    term, start = linear.term(product), 0
    for each in draft.sizes:
        draft.inputs.append((term, Heads(start=start)))
        start += each.width


def _read_in_place(draft: _Fusing) -> None:
    node, scope = draft.node, draft.scope
    draft.earlier += merge.projections(_operands(draft.host), scope)
    q, k, v = draft.sizes
    queries, keys, values = (
        _places(*pair, scope) for pair in zip(_operands(draft.host), draft.sizes, strict=True)
    )
    # Exporters repeat grouped heads before the op, though it could take them as they are.
    pairs = (pair for pair in itertools.product(keys, values) if pair[0].count == pair[1].count)
    kept = next(pair for pair in pairs if pair[0].count == k.heads or not _has_cache(draft.host))
    draft.sizes[1:] = [replace(each, heads=kept[0].count) for each in (k, v)]
    for found in (next(each for each in queries if each.count == q.heads), *kept):
        draft.inputs.append(scope.read(found, node))
        draft.nodes += scope.bypass(found.bypassed)


def _places(value: Value, sizes: _HeadSizes, scope: Scope) -> list[Located]:
    """Where the operand can be read from. The last is the operand itself."""
    if len(scope.known.shape(value)) == 3:
        return [_flat(value, sizes)]
    earlier = heads.locate(value, lambda x: x, scope.known, scope.terms, takes_scales=False)
    return [*earlier, Located(value, (), Heads(order="bhld"), sizes.heads, sizes.size)]


def _flat(value: Value, sizes: _HeadSizes) -> Located:
    return Located(
        value, (sizes.batch, sizes.length, sizes.width), Heads(), sizes.heads, sizes.size
    )


def _has_cache(host: ops.HostAttention) -> bool:
    is_read = any(each.readers or each.is_output for each in host.present if each)
    return is_read or bool(host.past)


def _add_biases(draft: _Fusing, bias: Value) -> None:
    """ONNX Runtime's optimizer moved these out of the products, which can add them for free."""
    node, scope = draft.node, draft.scope
    operands, linears, start = _operands(draft.host), [], 0
    added: dict[int, tuple[Term, Heads]] = {}
    for position, (value, sizes) in enumerate(zip(operands, draft.sizes, strict=True)):
        stop = start + sizes.width
        is_private = walking.only_reader(value) and operands.count(value) == 1
        linear = merge.mergeable(value.producer, scope) if value.producer and is_private else None
        if len(scope.known.shape(value)) == 4:  # these have their bias already
            added[position] = value, Heads(order="bhld")
        elif bias.constant and linear and not (linear.bias or linear.activation):
            linears.append(replace(linear, bias=bias.constant.slice([slice(start, stop)])))
        else:
            part = scope.terms.stock("slice", bias, axis=0, start=start, stop=stop)
            added[position] = scope.terms.stock("add", value, part), Heads()
        start = stop
    draft.earlier += [merge.in_columns(group, scope) for group in merge.grouped(linears, scope)]
    for position, (value, sizes) in enumerate(zip(operands, draft.sizes, strict=True)):
        draft.inputs.append(added.get(position) or scope.read(_flat(value, sizes), node))


def _extend_cache(draft: _Fusing) -> None:
    """The host appends the new keys and values, since the longer cache is an output."""
    host, terms = draft.host, draft.scope.terms
    past, present = host.past, host.present
    if not _has_cache(draft.host):
        return
    parts = [_by_head(draft, position) for position in (1, 2)]
    if host.weight:  # one tensor holds the keys and then the values
        parts = [
            terms.stock(
                "concat", *(terms.stock("unsqueeze", each, axes=(0,)) for each in parts), axis=0
            )
        ]
    if past:
        parts = [
            terms.stock("concat", old, new, axis=-2) for old, new in zip(past, parts, strict=True)
        ]
    draft.results.update((old, new) for old, new in zip(present, parts, strict=False) if old)
    if host.weight:
        halves = (terms.stock("slice", parts[0], axis=0, start=at, stop=at + 1) for at in (0, 1))
        parts = [terms.stock("squeeze", half, axis=0) for half in halves]
    if past:
        draft.inputs[1:] = [(part, Heads(order="bhld")) for part in parts]


def _by_head(draft: _Fusing, position: int) -> Term:
    """The keys or the values as (batch, heads, length, size)."""
    (term, place), sizes, terms = draft.inputs[position], draft.sizes[position], draft.scope.terms
    if not draft.host.weight:
        value = _operands(draft.host)[position]
        if len(draft.scope.known.shape(value)) == 4:
            return value
    part = terms.stock("slice", term, axis=2, start=place.start, stop=place.start + sizes.width)
    part = terms.stock("reshape_end", part, axes=1, sizes=(sizes.heads, sizes.size), rank=3)
    return terms.stock("transpose", part, perm=(0, 2, 1, 3))
