"""The steps for one loaded model: match, plan, edit, write, check. It knows no output path."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from annc_opt import passes, plan, report
from annc_opt.check import auto, folds
from annc_opt.check.provenance import Provenance
from annc_opt.check.verify import CheckError, verify
from annc_opt.findings import Finding, Fusion, Product, Saved, Skip, Stored, Tagged
from annc_opt.formats import ModelFile
from annc_opt.ir.change import Change
from annc_opt.ir.model import Model
from annc_opt.options import AUTO, Options
from annc_opt.progress import Observer
from annc_opt.report import Report

# Writes the edited model as a draft, and returns where.
Save = Callable[[], tuple[ModelFile, Saved]]


class Edited(NamedTuple):
    """The report of an edit, and what its rows were made from."""

    report: Report
    findings: list[Finding]
    stored: list[Stored]


def edit(source: ModelFile, model: Model, options: Options, observer: Observer) -> Edited:
    """Match, plan and edit the model in memory."""
    matches = passes.match(
        model, options.passes, options.exclude, options.precision, estimates_share=True
    )
    search = None
    if options.precision == AUTO:
        search = auto.tune(source, matches.findings, options, observer)
    precisions = search.precisions if search else options.precision
    chosen = plan.decide(matches.findings, options.panel_width, precisions)
    formulas = folds.rows(matches.replacements)
    version, stored = _apply(model, matches.change(chosen))

    result = report.of_optimization(source.kind, options, matches.findings, chosen, stored)
    result["folds"] = formulas
    result["arithmetic_share"] = matches.arithmetic_share
    earlier = (found.op.version for found in matches.findings if isinstance(found, Tagged))
    result["format_version"] = max([version, model.least_version, *earlier])
    result["warnings"] += [
        f"--exclude {glob} matches no product or weight" for glob in matches.unmatched
    ]
    if search:
        search.explain(result)
    result["warnings"] += _what_int8_would_do(source, options, matches.findings)
    return Edited(result, matches.findings, stored)


def optimize(
    source: ModelFile, model: Model, options: Options, observer: Observer, save: Save | None
) -> Report:
    """Without `save`, this is a dry run that checks nothing."""
    result = edit(source, model, options, observer).report
    if save:
        copy, _ = save()
        model.release()  # the check needs the room
        _check(source, copy, options, result, observer)
    return result


def unpack(
    source: ModelFile, model: Model, options: Options, observer: Observer, save: Save | None
) -> Report:
    result = report.of_unpacking(source.kind, model.unpack())
    if save:
        save()
    return result


def _what_int8_would_do(source: ModelFile, options: Options, found: list[Finding]) -> list[str]:
    """A line for a quantized model, which no other precision takes."""
    precision = passes.QUANTIZED_PRECISION
    is_quantized = any("quantized" in each.reason for each in found if isinstance(each, Skip))
    if not is_quantized or source.kind != "onnx" or options.precision == precision:
        return []
    possible = passes.match(source.load(), [passes.ALL], options.exclude, precision)
    would = f"the model is quantized; `{passes.ALL} --precision {precision}` would"
    if (packed := len(possible.products)) > sum(isinstance(each, Product) for each in found):
        return [
            f"{would} dequantize its weights and pack {packed:,} of them, with our own scales for "
            "the activations"
        ]
    refused = {each.name for each in found if isinstance(each, Skip)}
    fused = sum(isinstance(each, Fusion) and each.name in refused for each in possible.findings)
    return [f"{would} fuse {fused:,} of its ops, such as attention and norms"] if fused else []


def _apply(model: Model, change: Change) -> tuple[int, list[Stored]]:
    """Returning from here frees the change and its view, before the model is written."""
    return change.format_version(), model.edit(change)


def _check(
    source: ModelFile, copy: ModelFile, options: Options, result: Report, observer: Observer
) -> None:
    if not options.runs_check:
        return
    packed = result["summary"]["packed"] + result["summary"]["fused"] > 0
    check = result["check"] = verify(
        source, copy, options.checking, observer, expect_packed=packed, made=Provenance.of(result)
    )
    if not check["passed"]:
        cause = check["failures"][0]
        raise CheckError(
            f"{source.name}: the check failed, so nothing was written: {cause}", result
        )
