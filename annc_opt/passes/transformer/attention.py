"""Attention that is spelled out in stock ops.

before:  softmax(mask(scale * q @ k.T)) @ v, with any reshapes and transposes between
after:   call(q, k, v, masks...), which reads the heads where the projections left them
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from annc_opt.findings import Fusion
from annc_opt.ir import Call, Node, Replacement, ops
from annc_opt.passes.context import Refusal
from annc_opt.passes.transformer import merge, scores
from annc_opt.passes.transformer.layout import best_layout
from annc_opt.passes.transformer.scope import Scope, numbered
from annc_opt.passes.transformer.steps import ScoreChange
from kpgemm.shared import ops as tagged
from kpgemm.shared.ops.attention import MAX_STEPS, PRECISIONS, Attention, Softmax, Step
from kpgemm.shared.ops.cached_attention import CachedAttention
from kpgemm.shared.ops.heads import Heads

KIND = "attention"
# ONNX's Where came in opset 9, and Range in 11.
_FIRST_OPSET = {
    **dict.fromkeys(("keep", "drop", "floor", "ceiling", "nan-to-zero", "empty-to-zero"), 9),
    **dict.fromkeys(("causal", "causal-end"), 11),
}


def fuse(softmax: Node, scope: Scope) -> Iterator[Replacement]:
    if not (path := scores.find_path(softmax)):
        return
    scope.require_float32(path)
    known = scope.known.assuming()
    found = scores.Follower(path, softmax, known, scope.masks).follow()
    scope.require_free(softmax.name, found.nodes)
    layout = best_layout(found, path[-2], path[-1], known, scope)
    q, k, v = layout.operands
    scale = checked_scale(found.scale * q.scale * k.scale)
    steps = checked_steps(found.changes, found.softmax, scope)

    yield from merge.projections([each.source for each in layout.operands], scope)
    inputs, (in_q, in_k, in_v) = numbered(
        [scope.read(each, found.nodes[0]) for each in layout.operands]
    )
    op = Attention(
        layout.heads,
        k.count,
        q.size,
        v.size,
        in_q,
        in_k,
        in_v,
        out=layout.output.order,
        scale=scale,
        steps=steps,
        softmax=found.softmax,
    )
    products = [node.name for node in found.nodes if node.is_a(ops.Multiplying)]
    fusion = row(softmax.name, op, products)
    result = layout.output.finish(Call(softmax.name, op, (*inputs, *layout.masks), fusion=fusion))
    skipped = (*path, *q.bypassed, *k.bypassed, *v.bypassed, *layout.output.values)
    nodes = [*found.nodes, *scope.bypass(skipped, known)]
    yield Replacement(nodes, {layout.output.values[-1]: result}, (fusion,))


def checked_scale(scale: float) -> float:
    if not np.finfo(np.float32).tiny <= abs(scale) <= float(np.finfo(np.float32).max):
        raise Refusal("its scale is beyond the range of float32")
    return float(np.float32(scale))


def checked_steps(
    changes: Sequence[ScoreChange], softmax: Softmax, scope: Scope
) -> tuple[Step, ...]:
    """The steps, if the runtime takes them and the model's opset can spell them."""
    if len(changes) > MAX_STEPS:
        raise Refusal(f"its scores are changed in more than {MAX_STEPS} steps")
    with np.errstate(over="ignore"):
        steps = tuple(replace(c.step, value=float(np.float32(c.step.value))) for c in changes)
    try:
        tagged.parse(Attention(1, 1, 1, 1, Heads(), Heads(), Heads(), steps=steps).tags)
    except ValueError:
        raise Refusal("its scores meet a NaN, +inf or a factor out of range") from None
    needs = [_FIRST_OPSET.get(step.kind, 0) for step in steps]
    scope.require_opset(max([*needs, _FIRST_OPSET.get(softmax, 0)]))
    return steps


def row(name: str, op: Attention | CachedAttention, products: Sequence[str] = ()) -> Fusion:
    if isinstance(op, Attention):
        steps: list[str] = ["window" if step.is_window else step.kind for step in op.steps]
    else:
        has = {"rotary": op.rotary, "cap": op.cap, "causal-end": True, "window": op.window}
        steps = [step for step, is_used in has.items() if is_used]
    details = {
        "heads": op.heads,
        "kv_heads": op.kv_heads,
        "head_size": op.size,
        "steps": steps,
        "products": list(products),
    }
    return Fusion(name, KIND, details, precisions=PRECISIONS)
