"""load -> find -> plan -> rewrite -> save."""

from __future__ import annotations

from collections.abc import Iterable
from os import PathLike
from pathlib import Path

from annc_opt import destination, formats, plan, report
from annc_opt.formats import Source
from annc_opt.options import CheckOptions, OptionError, Options
from annc_opt.products import Model, Product
from annc_opt.progress import Observer
from annc_opt.report import Report
from annc_opt.staging import staged


def optimize(
    input: str | PathLike[str],
    output: str | PathLike[str] | None = None,
    *,
    panel: int = 4,
    precision: str = "f32",
    tolerance: float | None = None,
    exclude: str | Iterable[str] = (),
    check: bool = False,
    inputs: str | PathLike[str] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    dry_run: bool = False,
    force: bool = False,
) -> Report:
    """Run the layout_matmul pass, and return the content of annc-report.json.

    The options are those of the command line. Raises ModelError for a model or an output that
    cannot be used, its subclass CheckError for a failed check, and ValueError for bad options.
    """
    options = Options(
        panel=panel,
        precision=precision,
        tolerance=tolerance,
        exclude=(exclude,) if isinstance(exclude, str) else tuple(exclude),
        check=check,
        checking=CheckOptions(None if inputs is None else Path(inputs), rtol, atol),
        dry_run=dry_run,
        force=force,
    )
    return run(Path(input), None if output is None else Path(output), options, Observer())


def run(input: Path, output: Path | None, options: Options, observer: Observer) -> Report:
    if output is None and not options.dry_run:
        raise OptionError("an output is needed: add -O OUT, or --dry-run")
    source = formats.locate(input)
    observer.step("Reading the model")
    model = source.load()
    target = destination.choose(output, source, model.files, options.force) if output else None

    found = model.find()
    findings = plan.exclude(found, options.exclude)
    products = [finding for finding in findings if isinstance(finding, Product)]
    precisions = {product.name: options.precision for product in products}
    chosen = plan.decide(products, options.panel, precisions)
    stored = model.rewrite(chosen.decisions)
    result = report.of_optimization(source.kind, options, findings, chosen, stored)
    result["warnings"] += [
        f"--exclude {glob} matches no product or weight"
        for glob in plan.unmatched(found, options.exclude)
    ]
    if target and not options.dry_run:
        with staged(target) as draft:
            _save(model, Source(source.kind, draft.folder / target.entry), observer)
            draft.publish(result)
    return result


def unpack(input: Path, output: Path, force: bool, observer: Observer) -> Report:
    source = formats.locate(input)
    observer.step("Reading the model")
    model = source.load()
    target = destination.choose(output, source, model.files, force)
    result = report.of_unpacking(source.kind, model.unpack())
    with staged(target) as draft:
        _save(model, Source(source.kind, draft.folder / target.entry), observer)
        draft.publish(result)
    return result


def _save(model: Model, copy: Source, observer: Observer) -> None:
    observer.step("Writing the model")
    copy.path.parent.mkdir(exist_ok=True)
    model.save(copy.path, observer.advance)
