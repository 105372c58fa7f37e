"""layout_matmul: a product with a constant operand becomes a tagged call on a packed weight.

`recognize` finds the product itself, and `extend` takes in its neighbours. Other passes use both.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator

from annc_opt.findings import Skip
from annc_opt.ir import Constant, Replacement, View, ops
from annc_opt.ir.constant import Source
from annc_opt.passes.context import Context
from annc_opt.passes.matmul import chain, epilogue, input_scale, payoff, tables
from annc_opt.passes.matmul.linear import Linear
from annc_opt.passes.matmul.products import recognize

__all__ = ["Linear", "extend", "find", "recognize"]

_INSIDE_ATTENTION = "ONNX Runtime's optimizer has put it inside attention; see fuse_transformer"
_INSIDE_RECURRENCE = "its products are inside a recurrent op; see fuse_recurrent"


def find(view: View, context: Context) -> Iterator[Replacement | Skip]:
    found, forms = _match(view, context.fork(), ())
    # Folding would store such a weight once for each scale.
    if shared := {weight.main_source for weight, folded in forms.items() if len(folded) > 1}:
        found, _ = _match(view, context.fork(), shared)
    yield from (each for each in found if isinstance(each, Skip))
    linears = [each for each in found if isinstance(each, Linear)]
    runs = list(chain.runs(linears)) if context.has_every_pass else [[each] for each in linears]
    for run in runs:
        if reason := payoff.against(run, view, context):
            yield from (Skip(each.name, reason, site=each.nodes[0].site) for each in run)
        else:
            yield chain.replacement(run)
    yield from tables.find(view, context)  # last, when it is known which products are packed


def extend(linear: Linear, view: View, context: Context, fold_scales: bool = True) -> Linear:
    """The product with all that can be folded into its weight or done in its call."""
    fold_scales = fold_scales and linear.takes_scales(context.precision)
    if fold_scales:
        linear = input_scale.fold(linear, view, context)
    return epilogue.extend(linear, view, context, fold_scales) if linear.is_open else linear


def _match(
    view: View, context: Context, unscaled: Collection[Source]
) -> tuple[list[Linear | Skip], dict[Constant, set[Constant]]]:
    """Also gives the forms that folding made of each weight."""
    found: list[Linear | Skip] = []
    forms = defaultdict(set)
    for node in view.nodes:
        if (op := node.means(ops.HostAttention)) and op.weight and not context.is_claimed(node):
            found.append(Skip(node.name, _INSIDE_ATTENTION, site=node.site))
        if node.is_a(ops.Recurrence) and "fuse_recurrent" not in context.passes:
            found.append(Skip(node.name, _INSIDE_RECURRENCE, site=node.site))
        if not node.is_a(ops.Multiplying) or context.is_claimed(node):
            continue
        plain = recognize(node, view, context)
        if isinstance(plain, Skip):
            found.append(plain)
            continue
        linear = extend(plain, view, context, plain.weight.main_source not in unscaled)
        context.claim(linear.nodes)
        forms[plain.weight].add(linear.weight)
        found.append(linear)
    return found, forms
