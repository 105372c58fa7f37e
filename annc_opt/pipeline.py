"""load -> find -> plan -> rewrite -> save -> check -> publish."""

from __future__ import annotations

from collections.abc import Iterable
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory

from annc_opt import formats, plan, report
from annc_opt.check import auto
from annc_opt.check.verify import CheckError, verify
from annc_opt.formats import Source
from annc_opt.options import AUTO, CheckOptions, OptionError, Options
from annc_opt.output import destination
from annc_opt.output.staging import staged
from annc_opt.products import Product, Saved
from annc_opt.progress import Observer
from annc_opt.report import Report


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

    def write(entry: Path) -> Saved:
        copy, saved = source.save_copy(model, entry, observer)
        result["format_version"] = saved.format_version
        _check(source, copy, options, result, observer)
        return saved

    if target and not options.dry_run:
        with staged(target) as draft:
            saved = write(draft.folder / target.entry)
            observer.step("Publishing")
            draft.publish(result, saved.hashed)
    elif options.runs_check:
        with TemporaryDirectory(prefix="annc-opt-") as folder:
            write(Path(folder, "draft", target.entry if target else source.entry.name))
    return result


def unpack(input: Path, output: Path, force: bool, observer: Observer) -> Report:
    source = formats.locate(input)
    observer.step("Reading the model")
    model = source.load()
    target = destination.choose(output, source, model.files, force)
    result = report.of_unpacking(source.kind, model.unpack())
    with staged(target) as draft:
        _, saved = source.save_copy(model, draft.folder / target.entry, observer)
        draft.publish(result, saved.hashed)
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
