"""annc-opt -I MODEL -O OUT PASS..."""

from __future__ import annotations

from collections import Counter
from pathlib import Path
from typing import Any

import click

from annc_opt import tool
from annc_opt.check.verify import CheckError
from annc_opt.cli import parameters
from annc_opt.cli.console import fail, print_json, print_table, say, warn, working
from annc_opt.cli.parameters import HELP, PATH
from annc_opt.cli.units import counted, dimensions, si
from annc_opt.cli.verify import print_check
from annc_opt.options import AUTO, PANELS, PASS_NAMES, CheckOptions, Options
from annc_opt.report import Report
from kpgemm._format import PRECISIONS


def _check_passes(
    _: click.Context, __: click.Parameter, passes: tuple[str, ...]
) -> tuple[str, ...]:
    unknown = [name for name in passes if name not in PASS_NAMES]
    if unknown or not passes:
        fault = f"Unknown pass or command {unknown[0]!r}" if unknown else "Name a pass"
        raise click.UsageError(f"{fault}. The passes are: {', '.join(PASS_NAMES)}.")
    return passes


@click.command(
    context_settings=HELP, no_args_is_help=True, options_metavar="-I MODEL -O OUT [OPTIONS]"
)
@click.argument("passes", nargs=-1, metavar="PASS...", callback=_check_passes)
@click.option(
    "-I",
    "--input",
    type=PATH,
    required=True,
    metavar="MODEL",
    help="A SavedModel, a GraphDef (.pb, .pbtxt), an .onnx file, or a folder of models.",
)
@click.option("-O", "--output", type=PATH, metavar="OUT", help="A folder, or an .onnx or .pb file.")
@click.option(
    "--panel",
    type=click.Choice([str(width) for width in PANELS]),
    default="4",
    help="Panel width of float32 right operands.  [default: 4]",
)
@click.option(
    "--precision",
    type=click.Choice([*PRECISIONS, AUTO]),
    default="f32",
    metavar="P",
    help=f"f32 (the default), or lossy: {', '.join(PRECISIONS[1:])}, or {AUTO}.",
)
@click.option(
    "--tolerance",
    type=float,
    metavar="T",
    help="The error that --precision auto may spend, as a share of each output's largest value.",
)
@click.option(
    "--exclude",
    multiple=True,
    metavar="GLOB",
    help="Leave alone the products or weights with such a name. May be repeated.",
)
@click.option("--check", is_flag=True, help="Run both models, and publish only if they agree.")
@parameters.inputs
@parameters.rtol
@parameters.atol
@click.option("--dry-run", is_flag=True, help="Show what would be packed, and write nothing.")
@parameters.single_file
@parameters.data_file
@parameters.force
@parameters.as_json
@click.version_option(package_name="annc-opt", message="annc-opt %(version)s")
def optimize(
    input: Path,
    output: Path | None,
    panel: str,
    inputs: Path | None,
    rtol: float | None,
    atol: float | None,
    as_json: bool,
    **others: Any,
) -> None:
    """Pack the constant operands of a model's matrix products for KPGEMM.

    The result gives the same answers anywhere, and runs on KPGEMM where annc-opt is installed and
    ANNC_FLAGS=--layout-matmul is set.
    """
    with working(as_json) as observer:
        options = Options(panel=int(panel), checking=CheckOptions(inputs, rtol, atol), **others)
        try:
            report, failure = tool.run(input, output, options, observer), None
        except CheckError as error:
            report, failure = error.report, str(error)
    check = report["check"]
    for warning in report["warnings"] + (check["warnings"] if check else []):
        warn(warning)
    if as_json:
        print_json(report)
    else:
        _print_products(report)
        if check:
            print_check(check)
        if not failure:
            _print_outcome(report, output)
    if failure:
        fail(failure)


def _print_products(report: Report) -> None:
    print_table(
        ("Product", "Status", ">Weight", "Layout", "Notes"),
        (
            (
                product["name"],
                product["status"],
                dimensions(product["shape"]),
                _layout(product),
                _notes(product),
            )
            for product in report["products"]
        ),
    )
    copies = [weight for weight in report["weights"] if weight["copy_reason"]]
    print_table(
        ("Packed copy of", ">Adds", "Because"),
        ((weight["name"], si(weight["bytes"], "B"), weight["copy_reason"]) for weight in copies),
    )


def _layout(product: Report) -> str:
    if product["precision"] in (None, "f32"):
        return product["layout"] or ""
    return f"{product['layout']} {product['precision']}"


def _notes(product: Report) -> str:
    notes = [product["reason"]]
    if product["fused"]:
        notes.append(f"fuses {', '.join(product['fused'])}")
    if product["folded"]:
        rounding = " (rounds)" if product["folding_rounds"] else ""
        notes.append(f"folds {', '.join(product['folded'])}{rounding}")
    if product["precision_reason"]:
        notes.append(f"stays f32: {product['precision_reason']}")
    return "; ".join(filter(None, notes))


def _print_outcome(report: Report, output: Path | None) -> None:
    summary, is_dry = report["summary"], report["options"]["dry_run"]
    total = counted(len(report["products"]), "product")
    if summary["packed"]:
        verb = "Would pack" if is_dry else "Packed"
        say(
            f"{verb} {summary['packed']:,} of {total} ({si(summary['packed_bytes'], 'B')}).", "bold"
        )
    elif summary["already_packed"]:
        say("Nothing more to pack: this model is already optimized.", "bold")
    else:
        say("Nothing to pack: no matrix product has a constant that we can take.", "bold")
    if search := report["auto"]:
        modes = Counter(product["precision"] for product in report["products"])
        choices = ", ".join(f"{modes[mode]} {mode}" for mode in PRECISIONS if modes[mode])
        say(f"Chose {choices} in {counted(search['trials'], 'trial')}.")
    if summary["growth_bytes"]:
        say(f"Packed copies add {si(summary['growth_bytes'], 'B')}; --exclude NAME avoids one.")
    if is_dry:
        say("Dry run: nothing was written.")
    elif summary["packed"]:
        say(f"Wrote {output}. Serve it with ANNC_FLAGS=--layout-matmul.")
    else:
        say(f"Copied the model unchanged to {output}.")
