"""The passes. Each matches on the view and says what should change; none edits a model."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from annc_opt.findings import Finding, Product, Skip, Tagged
from annc_opt.ir import Node, Replacement, View, ops
from annc_opt.ir.model import Model
from annc_opt.passes import arithmetic, conv, matmul, recurrent, transformer
from annc_opt.passes.context import Context
from annc_opt.passes.matches import Matches

Pass = Callable[[View, Context], Iterable[Replacement | Finding]]

# In the order in which they choose their nodes. The larger patterns come first.
PASSES: dict[str, Pass] = {
    "fuse_recurrent": recurrent.find,
    "fuse_transformer": transformer.find,
    "layout_conv": conv.find,
    "layout_matmul": matmul.find,
}
ALL = "all"
DEFAULT = ("layout_matmul",)
# Those that keep the host's nodes apart in their rows.
PACKING = ("fuse_recurrent", "layout_conv", "layout_matmul")
# Our sums differ from the host's in their last digit, and rounding turns that into a whole step.
_QUANTIZED = "the model is quantized (it has {}), so any change to its arithmetic would show"
QUANTIZED_PRECISION = "int8"  # the one in which a quantized model is taken
# The host would run what these passes leave of a quantized model in float32, which is slower.
_TAKERS = {
    ops.HostAttention: "fuse_transformer",
    ops.Recurrence: "fuse_recurrent",
    ops.Convolution: "layout_conv",
    ops.Multiplying: "layout_matmul",
}
_MOST_LEFT = 0.25  # of its arithmetic
_TOO_FEW_PASSES = (
    f"the model is quantized, and these passes would leave too much of it; use `{ALL}`"
)


def selected(names: Sequence[str]) -> list[str]:
    """The passes that these names stand for, in the order in which they run."""
    return [name for name in PASSES if name in names or ALL in names]


def match(
    model: Model,
    names: Sequence[str] = DEFAULT,
    exclude: Sequence[str] = (),
    precision: str = "f32",
    *,
    estimates_share: bool = False,
) -> Matches:
    """Widen the model, and run the passes on one view of it. Nothing is edited yet."""
    model.widen(dequantizes=precision == QUANTIZED_PRECISION)
    chosen = selected(names)
    found = []
    with model.viewed() as view:
        obstacle = _obstacle(view, chosen)
        context = Context(chosen, exclude, precision, len(chosen) == len(PASSES), obstacle)
        for name in context.passes:
            for item in PASSES[name](view, context):
                context.claim(item.nodes if isinstance(item, Replacement) else ())
                found.append(item)
        matches = Matches.of(view, context, _without_stale_skips(found))
        if estimates_share:
            matches.arithmetic_share = arithmetic.share(view, matches.taken)
    return matches


def _obstacle(view: View, chosen: Sequence[str]) -> str | None:
    """Why nothing in the model may change."""
    if not view.takes_quantized:
        return _QUANTIZED.format(view.quantizer.op) if view.quantizer else None
    kinds = [kind for kind, name in _TAKERS.items() if name not in chosen]
    left = {node for node in view.nodes if node.is_a(*kinds) and _has_quantized_weight(node)}
    return _TOO_FEW_PASSES if left and (arithmetic.share(view, left) or 0) > _MOST_LEFT else None


def _has_quantized_weight(node: Node) -> bool:
    return any(value.constant.is_quantized for value in node.inputs if value and value.constant)


def _without_stale_skips(found: Sequence[Replacement | Finding]) -> list[Replacement | Finding]:
    """A norm over an image is a near miss to fuse_transformer, but layout_conv may then take it."""
    taken = {node.site for each in found if isinstance(each, Replacement) for node in each.nodes}
    return [e for e in found if not (isinstance(e, Skip) and e.kind == "norm" and e.site in taken)]


def survey(model: Model) -> tuple[list[Tagged], bool]:
    """The model's tagged calls, and whether any other product could be packed."""
    findings = match(model).findings
    tagged = [finding for finding in findings if isinstance(finding, Tagged)]
    return tagged, any(isinstance(finding, Product) for finding in findings)
