"""An optimization's report in full: a line for each op."""

from __future__ import annotations

from annc_opt.cli.console import print_table
from annc_opt.cli.units import si, weight_text
from annc_opt.report import Report


def print_listing(report: Report) -> None:
    print_table(
        ("Model", "Product", "Status", ">Weight", "Layout", "Notes"),
        (
            (*_identity(row), row["status"], weight_text(row), layout(row), _notes(row))
            for row in report["products"]
        ),
        limit=None,
    )
    print_table(
        ("Model", "Op", "Kind", "Status", "Notes"),
        (
            (*_identity(row), row["kind"], row["status"], _details(row))
            for row in (*report["fusions"], *report["tables"])
        ),
        limit=None,
    )
    print_table(
        ("Model", "Packed copy of", ">Adds", "Because"),
        (
            (*_identity(row), si(row["bytes"], "B"), row["copy_reason"])
            for row in report["weights"]
            if row["copy_reason"]
        ),
        limit=None,
    )


def layout(product: Report) -> str:
    if product["precision"] in (None, "f32"):
        return product["layout"] or ""
    return f"{product['layout']} {product['precision']}"


def _identity(row: Report) -> tuple[str, str]:
    return row.get("model", ""), row["name"]


def _notes(product: Report) -> str:
    notes = [product["reason"]]
    if product["fused"]:
        notes.append(f"fuses {', '.join(product['fused'])}")
    if product["folded"]:
        rounding = " (rounds)" if product["folding_rounds"] else ""
        notes.append(f"folds {', '.join(product['folded'])}{rounding}")
    if product["precision_reason"]:
        notes.append(f"stays {product['precision']}: {product['precision_reason']}")
    return "; ".join(filter(None, notes))


def _details(fusion: Report) -> str:
    """The reason for a skip, or the keys that this kind of op adds to its row."""
    common = ("model", "name", "kind", "status")
    notes = []
    for key, value in fusion.items():
        if value and key not in common:
            label = "" if key == "reason" else key.replace("_", " ")
            text = ", ".join(map(str, value)) if isinstance(value, list) else value
            notes.append(label if value is True else f"{label} {text}".strip())
    return "; ".join(notes)
