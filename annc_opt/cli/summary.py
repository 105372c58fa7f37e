"""An optimization's report on one screen: like layers together, and skips by their reason."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence

from annc_opt.cli.console import print_table, say
from annc_opt.cli.listing import layout
from annc_opt.cli.units import counted, percent, weight_text
from annc_opt.report import Report, is_changed

_MAX_SHAPES = 2
_MAX_REASONS = 3
_MAX_MODELS = 10
# With more groups of layers than this, what they fuse no longer tells them apart.
_MAX_GROUPS = 5
_NOUNS = {
    "hidden": "closed op",
    "merged products": "merged product",
    "rotary": "rotary embedding",
    "matmul": "product",
    "recurrent": "recurrent product",
    "attention": "attention block",
    "cached-attention": "attention block",
    "norm": "normalization",
    "moments": "variance",
}
_PARTICULARS = re.compile(r"'[^']*'|\S*/\S*|\b\d+\b")


def print_summary(report: Report) -> None:
    rows = [*report["products"], *report["fusions"], *report["tables"]]
    if len(report.get("models", ())) > 1:
        _print_models(report["models"])
    else:
        _print_layers([row for row in report["products"] if row["status"] != "skipped"])
    for status in ("fused", "already fused"):
        if fused := [row for row in report["fusions"] if row["status"] == status]:
            say(f"{status.capitalize()}: {kinds(fused)}.", wrap=True)
    _print_reasons("Left alone", rows, "reason")
    for precision in ("f32", "f16-weights", "int16"):
        kept = [row for row in rows if row.get("precision") == precision]
        _print_reasons(f"Kept in {precision}", kept, "precision_reason")


def kinds(rows: Iterable[Report]) -> str:
    """How many rows there are of each kind: "3 products, 1 convolution"."""
    counts = Counter(row["kind"] for row in rows)
    return ", ".join(counted(count, _NOUNS.get(kind, kind)) for kind, count in counts.items())


def _print_models(models: Sequence[Report]) -> None:
    def cells(model: Report) -> tuple[str, ...]:
        if not (summary := model["summary"]):
            return model["model"], "", "", "", "", "copied; see above"
        share = model["arithmetic_share"]
        return (
            model["model"],
            *(f"{summary[key]:,}" for key in ("packed", "fused", "skipped")),
            "" if share is None else percent(share),
            "optimized" if is_changed(summary) else "unchanged",
        )

    headers = "Model", ">Packed", ">Fused", ">Skipped", ">Arithmetic", "Result"
    print_table(headers, map(cells, models), limit=_MAX_MODELS)


def _print_layers(products: Sequence[Report]) -> None:
    def storage(row: Report) -> Hashable:
        return row["kind"], row["status"], layout(row)

    groups = _grouped(products, lambda row: (storage(row), *row["fused"]))
    if len(groups) > _MAX_GROUPS:
        groups = _grouped(products, storage)
    print_table(
        ("Layers", "Status", "Weights", "Layout", "Fused"),
        (
            (
                kinds(group),
                group[0]["status"],
                _shapes(group),
                layout(group[0]),
                ", ".join(dict.fromkeys(step for row in group for step in row["fused"])),
            )
            for group in groups
        ),
    )


def _shapes(group: Sequence[Report]) -> str:
    shapes = dict.fromkeys(weight_text(row) for row in group)
    return ", ".join(shapes) if len(shapes) <= _MAX_SHAPES else counted(len(shapes), "shape")


def _print_reasons(title: str, rows: Iterable[Report], key: str) -> None:
    """Reasons that differ only in a name or a number count as one, and the first is shown."""
    groups = _grouped(
        (row for row in rows if row.get(key)), lambda row: _PARTICULARS.sub("", row[key])
    )
    groups.sort(key=len, reverse=True)
    for group in groups[:_MAX_REASONS]:
        first = group[0][key]
        is_exact = all(row[key] == first for row in group)
        say(f"{title}: {kinds(group)}: {'' if is_exact else 'for example, '}{first}.", wrap=True)
    if others := [row for group in groups[_MAX_REASONS:] for row in group]:
        say(f"{title}: {kinds(others)}, for other reasons.", wrap=True)


def _grouped(rows: Iterable[Report], key: Callable[[Report], Hashable]) -> list[list[Report]]:
    groups = defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    return list(groups.values())
