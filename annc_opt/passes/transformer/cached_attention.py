"""ONNX Runtime's GroupQueryAttention, which keeps a decoder's cache itself.

before:  y, keys, values = GroupQueryAttention(q, k, v, past keys, past values, lengths, ...)
after:   y, keys, values = call(the same), with one product for q, k and v where that can be

The call also takes over a RotaryEmbedding of q and of k that comes just before it.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from annc_opt.ir import Call, Node, Part, Replacement, Term, Value, ops
from annc_opt.ir.symbolic.known import fixed
from annc_opt.passes.context import Refusal
from annc_opt.passes.matmul import Linear
from annc_opt.passes.transformer import attention, merge, rotary, walking
from annc_opt.passes.transformer.scope import Scope
from kpgemm.shared import ops as tagged
from kpgemm.shared.ops.cached_attention import CachedAttention


def fuse(node: Node, scope: Scope) -> Iterator[Replacement]:
    host = node.expect(ops.CachingAttention)
    scope.require_free(node.name, [node])
    scope.require_float32(host.parts)
    if not node.outputs[0]:
        raise Refusal("its output is not used")
    size = _head_size(host, scope)
    given, tables, positioned = host.parts, host.tables, 0
    is_interleaved = bool(tables) and host.is_interleaved
    if rotations := _rotations(node, size, scope):
        first = rotations[0].expect(ops.Rotation)
        assert first.positions
        given = [*(each.operands[0] for each in rotations), host.parts[2]]
        tables, is_interleaved = [*first.tables, first.positions], first.is_interleaved
        positioned = first.rotated or size
    merged = _merged(given, scope)
    op = CachedAttention(
        host.heads,
        host.kv_heads,
        size,
        attention.checked_scale(host.scale or 1 / math.sqrt(size)),
        host.softcap,
        host.window,
        packed=bool(merged) or len(host.parts) == 1,
        past=bool(host.past),
        rotary=bool(tables),
        interleaved=is_interleaved,
        positioned=positioned,
    )
    try:
        tagged.parse(op.tags)
    except ValueError:
        raise Refusal("its heads, its window or its soft cap are out of range") from None
    parts: Sequence[Term] = given
    if merged:
        yield merge.in_columns(merged, scope)
        parts = [scope.merged[given[0]].whole.term]
    fusion = attention.row(node.name, op)
    call = Call(node.name, op, (*parts, *host.past, *host.lengths, *tables), fusion=fusion)
    results: dict[Value, Term] = {v: Part(call, at) for at, v in enumerate(node.outputs[:3]) if v}
    yield Replacement([node, *scope.bypass(host.parts[: len(rotations)])], results, (fusion,))


def _head_size(host: ops.CachingAttention, scope: Scope) -> int:
    shapes = [scope.known.shape(each) for each in host.parts]
    counts = [host.heads, host.kv_heads, host.kv_heads]
    counts = counts if len(shapes) > 1 else [sum(counts)]
    if len(shapes[0]) != 3:
        raise Refusal("its queries do not have 3 axes")
    size = fixed(shapes[0][2]) // counts[0]
    # The host also takes a cache without any new keys, which layers that share one use.
    wanted = [(*shapes[0][:2], count * size) for count in counts]
    if not size or not all(map(scope.known.same, shapes, wanted)):
        raise Refusal("its queries, keys and values may not fit each other")
    return size


def _rotations(node: Node, size: int, scope: Scope) -> list[Node]:
    """The ops that turn the queries and the keys, if both do so alike and for this node alone."""
    host = node.expect(ops.CachingAttention)
    if host.tables or len(set(host.parts)) != 3:
        return []
    found, forms = [], set()
    for part, heads in zip(host.parts, (host.heads, host.kv_heads), strict=False):
        source = part.producer
        if not source or not (op := source.means(ops.Rotation)) or not op.positions:
            return []
        is_free = scope.context.is_free(source) and not scope.context.excluded(source.name)
        if not (is_free and walking.only_reader(part) and source.graph is node.graph):
            return []
        if not (rotated := rotary.rotated_features(op, heads, size, scope.known)):
            return []
        found.append(source)
        forms.add((op.positions, *op.tables, rotated, op.is_interleaved))
    return found if len(forms) == 1 else []


def _merged(parts: Sequence[Value], scope: Scope) -> list[Linear]:
    """The three products that give the parts, if they can be one."""
    nodes = dict.fromkeys(node for part in parts for node in merge.products_behind(part))
    found = filter(None, (merge.mergeable(node, scope) for node in nodes))
    linears = [each for each in found if not each.activation and each.split is None]
    are_parts = len(parts) == 3 and [each.result for each in linears] == list(parts)
    can_merge = are_parts and len(merge.grouped(linears, scope)) == 1
    return linears if can_merge and not merge.is_excluded(linears, scope) else []
