"""Joins the reports of a folder's models into one."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from annc_opt.report import Report

_EXCLUDE_WARNING = "--exclude "


def merged(reports: Mapping[str, Report]) -> Report:
    """One report with the keys of a model's own. Each row says which model it is about."""
    first = next(iter(reports.values()))
    whole = {**first, "format": "folder", "warnings": _warnings(reports)}
    whole["format_version"] = max(report["format_version"] for report in reports.values())
    whole["summary"] = _summed([report["summary"] for report in reports.values()])
    for key, value in first.items():
        if isinstance(value, list) and key != "warnings":
            whole[key] = [
                {"model": name, **row} for name, report in reports.items() for row in report[key]
            ]
    whole.update(dict.fromkeys(first.keys() & {"arithmetic_share", "auto"}))
    if checks := {name: each["check"] for name, each in reports.items() if each.get("check")}:
        whole["check"] = merged_check(checks)
    return whole


def merged_check(checks: Mapping[str, Report]) -> Report:
    lines = {
        key: [f"{name}: {line}" for name, check in checks.items() for line in check[key]]
        for key in ("failures", "warnings")
    }
    return {"passed": all(check["passed"] for check in checks.values()), **lines}


def _summed(summaries: Sequence[Mapping[str, Any]]) -> Report:
    return {key: sum(summary[key] for summary in summaries) for key in summaries[0]}


def _warnings(reports: Mapping[str, Report]) -> list[str]:
    """What holds for every model is said once. A glob needs to match in only one of them."""
    own = {name: report.get("warnings", []) for name, report in reports.items()}
    counts = Counter(line for lines in own.values() for line in set(lines))
    common = [line for line in next(iter(own.values())) if counts[line] == len(own) > 1]
    return common + [
        f"{name}: {line}"
        for name, lines in own.items()
        for line in lines
        if line not in common and (len(own) == 1 or not line.startswith(_EXCLUDE_WARNING))
    ]
