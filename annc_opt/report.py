"""The report. Its keys are promised: add to them, never rename or remove one.

It holds no path and no time, so the same input gives the same bytes.
"""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from annc_opt import passes
from annc_opt.findings import Finding, Fusion, Product, Skip, Stored, Table, Tagged
from annc_opt.ir.change import Plan
from annc_opt.options import Options
from annc_opt.passes import hidden
from kpgemm.shared.format import VERSION, Format
from kpgemm.shared.ops.conv import Conv
from kpgemm.shared.ops.matmul import Op

Report = dict[str, Any]


def of_optimization(
    kind: str, options: Options, findings: Sequence[Finding], plan: Plan, stored: Sequence[Stored]
) -> Report:
    products = product_rows(findings, plan)
    statuses = [product["status"] for product in products]
    tables = [_table_row(finding) for finding in findings if finding.kind == Table.kind]
    others = (each for each in findings if not (_has_weight(each) or each.kind == Table.kind))
    fusions = [_fusion_row(finding, plan) for finding in others]
    return {
        **_header("optimize", kind),
        "options": {
            "passes": passes.selected(options.passes),
            "panel": options.panel_width,
            "precision": options.precision,
            "tolerance": options.tolerance,
            "exclude": list(options.exclude),
            "dry_run": options.dry_run,
        },
        "summary": {
            "packed": statuses.count("packed"),
            "already_packed": statuses.count("already packed"),
            "skipped": statuses.count("skipped"),
            "fused": sum(fusion["status"] == "fused" for fusion in fusions),
            "narrowed": sum(table["status"] == "narrowed" for table in tables),
            "packed_bytes": sum(weight.format.nbytes for weight in stored),
            "growth_bytes": sum(weight.format.nbytes for weight in stored if weight.copy_reason),
        },
        "arithmetic_share": None,
        "products": products,
        "fusions": fusions,
        "tables": tables,
        "weights": [_weight_row(weight) for weight in stored],
        "warnings": _hidden_weights(products),
        "auto": None,
        "check": None,
        "model": None,
        "files": {},
    }


def of_unpacking(kind: str, count: int) -> Report:
    return {**_header("unpack", kind), "summary": {"unpacked": count}}


def product_rows(findings: Sequence[Finding], plan: Plan) -> list[Report]:
    rows = []
    for finding in filter(_has_weight, findings):
        row: Report = {
            "name": finding.name,
            "kind": finding.kind,
            "status": "skipped",
            "reason": finding.reason if isinstance(finding, Skip) else None,
            "weights": list(getattr(finding, "weights", ())),
            "shape": None,
            "layout": None,
            "precision": None,
            "precision_reason": plan.kept_exact.get(finding.name),
            "fused": [],
            "folded": [],
            "folding_rounds": False,
        }
        if isinstance(op := getattr(finding, "op", None), Conv):
            row["convolution"] = _convolution(op)
        if isinstance(finding, Tagged):
            row.update(_storage(finding.op.format), status="already packed")
            row.update(fused=_fused(finding.op))
        elif isinstance(finding, Product):
            row.update(_storage(plan.formats[finding.name]), status="packed", fused=_fused(finding))
            row.update(folded=list(finding.folded), folding_rounds=finding.folding_rounds)
        rows.append(row)
    return rows


def is_changed(summary: Report) -> bool:
    return bool(summary["packed"] or summary["fused"] or summary["narrowed"])


def json_text(report: Mapping[str, Any]) -> str:
    return json.dumps(report, indent=2, allow_nan=False) + "\n"


def _header(command: str, kind: str) -> Report:
    return {"command": command, "format": kind, "format_version": VERSION}


def _hidden_weights(products: Sequence[Report]) -> list[str]:
    """A model can be nearly all such ops, and must not look as if it had nothing to gain."""
    names = defaultdict(list)
    for row in products:
        if row["kind"] == hidden.KIND:
            names[row["reason"]].append(row["name"])
    return [
        f"{first}{f' (and {len(others):,} more)' if others else ''}: {reason}"
        for reason, (first, *others) in names.items()
    ]


def _has_weight(finding: Finding) -> bool:
    """Whether its row belongs among the products, and not among the fusions."""
    return finding.kind in ("matmul", "convolution", "recurrent", hidden.KIND)


def _fusion_row(finding: Finding, plan: Plan) -> Report:
    row: Report = {"name": finding.name, "kind": finding.kind, "status": "fused", "reason": None}
    if isinstance(finding, Skip):
        return row | {"status": "skipped", "reason": finding.reason}
    if isinstance(finding, Fusion):
        if finding.precisions:
            row["precision"] = plan.precisions[finding.name]
            row["precision_reason"] = plan.kept_exact.get(finding.name)
        return row | dict(finding.details)
    return row | {"status": "already fused"}


def _table_row(finding: Finding) -> Report:
    row: Report = {"name": finding.name, "kind": finding.kind}
    if not isinstance(finding, Table):
        return row | {"status": "skipped", "reason": getattr(finding, "reason", None)}
    return row | {
        "status": "narrowed",
        "reason": None,
        "shape": list(finding.shape),
        "precision": finding.precision,
        "precision_reason": finding.precision_reason,
        "bytes": finding.nbytes,
    }


def _storage(stored: Format) -> Report:
    return {"shape": list(stored.shape), "layout": stored.layout, "precision": stored.precision}


def _convolution(op: Conv) -> Report:
    window = asdict(op.spread.window if op.spread else op.window)
    row: Report = {key: v if isinstance(v, str) else list(v) for key, v in window.items()}
    row |= {"channels": op.channels, "filters": op.output_channels, "groups": op.groups}
    if op.spread:
        row |= {"transposed": True, "output_padding": list(op.spread.output_padding)}
    return row


def _fused(op: Product | Op) -> list[str]:
    steps = ("bias" if op.bias else None, "residual" if op.residual else None, op.activation)
    return [step for step in steps if step]


def _weight_row(weight: Stored) -> Report:
    return {
        "name": weight.weight,
        **_storage(weight.format),
        "bytes": weight.format.nbytes,
        "products": list(weight.products),
        "copy_reason": weight.copy_reason,
    }
