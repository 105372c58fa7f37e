"""layout_matmul: a product with a constant operand becomes a tagged call on a packed weight.

`recognize` finds the product itself, and `extend` takes in its neighbours. Other passes use both.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

from annc_opt.findings import Skip
from annc_opt.ir import Constant, Replacement, View, ops
from annc_opt.ir.constant import Source
from annc_opt.passes.context import Context
from annc_opt.passes.matmul import chain, epilogue, input_scale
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
    if _is_best_left_alone(runs, view, context):
        yield from (Skip(each.name, chain.CANNOT_WIN, site=each.nodes[0].site) for each in linears)
    else:
        yield from map(chain.replacement, runs)


def extend(linear: Linear, view: View, context: Context, fold_scales: bool = True) -> Linear:
    """The product with all that can be folded into its weight or done in its call."""
    # A weight of a narrower type is stored as it is, and could not hold the scaled values.
    fold_scales = fold_scales and linear.exact == "f32"
    if fold_scales:
        linear = input_scale.fold(linear, view, context)
    return epilogue.extend(linear, view, context, fold_scales) if linear.is_open else linear


def _is_best_left_alone(runs: Sequence[Sequence[Linear]], view: View, context: Context) -> bool:
    """Beside anything that we gain on, what a tiny product loses does not show."""
    if not (context.has_every_pass and context.precision == "f32"):
        return False
    is_ours = (node.is_a(ops.TaggedCall) or context.is_claimed(node) for node in view.nodes)
    return all(chain.cannot_win(run, view) for run in runs) and not any(is_ours)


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
