"""annc-opt -I MODEL -O OUT PASS..."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from annc_opt import tool
from annc_opt.check.verify import CheckError
from annc_opt.cli import parameters
from annc_opt.cli.console import fail, show, working
from annc_opt.cli.outcome import print_ops, print_outcome
from annc_opt.cli.parameters import HELP, PATH
from annc_opt.options import AUTO, PANELS, PASS_NAMES, CheckOptions, Options
from kpgemm.shared.format import PRECISIONS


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
    help="Panel width of float32 weights.  [default: 16, or 4 for layout_matmul alone]",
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
@click.option(
    "--bundle-runtime",
    is_flag=True,
    help="Copy our library beside an ONNX model, for onnxruntime-genai, C, C#, Java and Rust.",
)
@parameters.force
@click.option("-v", "--verbose", is_flag=True, help="List every op and output, not a summary.")
@parameters.as_json
@click.version_option(package_name="annc-opt", message="annc-opt %(version)s")
def optimize(
    input: Path,
    output: Path | None,
    panel: str | None,
    inputs: Path | None,
    rtol: float | None,
    atol: float | None,
    verbose: bool,
    as_json: bool,
    **others: Any,
) -> None:
    """Prepare a model, or a folder of models, for KPGEMM.

    The passes are layout_matmul (matrix products), fuse_transformer (attention and normalization),
    layout_conv (convolutions), fuse_recurrent (LSTM and GRU layers), and all.

    The result gives the same answers anywhere, and runs on KPGEMM where annc-opt is installed and
    ANNC_FLAGS=--layout-matmul is set.
    """
    with working(as_json) as observer:
        width = int(panel) if panel else None
        options = Options(panel=width, checking=CheckOptions(inputs, rtol, atol), **others)
        try:
            report, failure = tool.run(input, output, options, observer), None
        except CheckError as error:
            report, failure = error.report, str(error)
    show(report, as_json, lambda report: print_ops(report, verbose))
    if failure:
        fail(failure)
    if not as_json:
        print_outcome(report, input, output, inputs, verbose)
