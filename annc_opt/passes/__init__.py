"""The passes. Each matches on the view and says what should change; none edits a model."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from annc_opt.findings import Finding, Product, Skip, Tagged
from annc_opt.ir import Replacement, View
from annc_opt.ir.model import Model
from annc_opt.passes import arithmetic, conv, matmul, recurrent, transformer
from annc_opt.passes.context import Context
from annc_opt.passes.matches import Matches

Pass = Callable[[View, Context], Iterable[Replacement | Finding]]

# In the order in which they choose their nodes. The larger patterns come first.
PASSES: dict[str, Pass] = {
    "fuse_transformer": transformer.find,
    "fuse_recurrent": recurrent.find,
    "layout_conv": conv.find,
    "layout_matmul": matmul.find,
}
ALL = "all"
DEFAULT = ("layout_matmul",)
# Those that keep the host's nodes apart in their rows.
PACKING = ("fuse_recurrent", "layout_conv", "layout_matmul")
# Our sums differ from the host's in their last digit, and rounding turns that into a whole step.
_QUANTIZED = "the model is quantized (it has {}), so any change to its arithmetic would show"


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
    """Run the passes on one view of the model. Changes nothing."""
    chosen = selected(names)
    found = []
    with model.viewed() as view:
        obstacle = _QUANTIZED.format(view.quantizer.op) if view.quantizer else None
        context = Context(chosen, exclude, precision, len(chosen) == len(PASSES), obstacle)
        for name in context.passes:
            for item in PASSES[name](view, context):
                context.claim(item.nodes if isinstance(item, Replacement) else ())
                found.append(item)
        matches = Matches.of(view, context, _without_stale_skips(found))
        if estimates_share:
            matches.arithmetic_share = arithmetic.share(view, matches.taken)
    return matches


def _without_stale_skips(found: Sequence[Replacement | Finding]) -> list[Replacement | Finding]:
    """A norm over an image is a near miss to fuse_transformer, but layout_conv may then take it."""
    taken = {node.site for each in found if isinstance(each, Replacement) for node in each.nodes}
    return [e for e in found if not (isinstance(e, Skip) and e.kind == "norm" and e.site in taken)]


def survey(model: Model) -> tuple[list[Tagged], bool]:
    """The model's tagged calls, and whether any other product could be packed."""
    findings = match(model).findings
    tagged = [finding for finding in findings if isinstance(finding, Tagged)]
    return tagged, any(isinstance(finding, Product) for finding in findings)
