"""One loaded model's way: find -> plan -> rewrite -> save -> check. It knows no output path."""

from __future__ import annotations

from collections.abc import Callable

from annc_opt import plan, report
from annc_opt.check import auto
from annc_opt.check.verify import CheckError, verify
from annc_opt.formats import Source
from annc_opt.options import AUTO, Options
from annc_opt.products import Model, Product, Saved
from annc_opt.progress import Observer
from annc_opt.report import Report

# Writes the edited model as a draft, and returns where.
Save = Callable[[], tuple[Source, Saved]]


def optimize(
    source: Source, model: Model, options: Options, observer: Observer, save: Save | None
) -> Report:
    """Without `save`, this is a dry run that checks nothing."""
    found = model.find()
    findings = plan.exclude(found, options.exclude)
    products = [finding for finding in findings if isinstance(finding, Product)]
    search = None
    if options.precision == AUTO:
        search = auto.tune(source, products, options, observer)
    precisions = search.precisions if search else {p.name: options.precision for p in products}
    chosen = plan.decide(products, options.panel, precisions)
    stored = model.rewrite(chosen.decisions)

    result = report.of_optimization(source.kind, options, findings, chosen, stored)
    result["warnings"] += [
        f"--exclude {glob} matches no product or weight"
        for glob in plan.unmatched(found, options.exclude)
    ]
    if search:
        search.explain(result)

    if save:
        copy, saved = save()
        result["format_version"] = saved.format_version
        _check(source, copy, options, result, observer)
    return result


def unpack(
    source: Source, model: Model, options: Options, observer: Observer, save: Save | None
) -> Report:
    result = report.of_unpacking(source.kind, model.unpack())
    if save:
        save()
    return result


def _check(
    source: Source, copy: Source, options: Options, result: Report, observer: Observer
) -> None:
    if not options.runs_check:
        return
    packed = result["summary"]["packed"] > 0
    check = result["check"] = verify(
        source, copy, options.checking, observer, expect_packed=packed, tolerance=options.tolerance
    )
    if not check["passed"]:
        cause = check["failures"][0]
        raise CheckError(
            f"{source.name}: the check failed, so nothing was written: {cause}", result
        )
