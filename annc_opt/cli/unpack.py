"""annc-opt unpack"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from annc_opt import tool
from annc_opt.cli import parameters
from annc_opt.cli.console import say, show, working
from annc_opt.cli.parameters import HELP, PATH
from annc_opt.cli.units import counted
from annc_opt.options import Options


@click.command(context_settings=HELP)
@click.option("-I", "--input", type=PATH, required=True, metavar="OPTIMIZED", help="The model.")
@click.option("-O", "--output", type=PATH, required=True, metavar="OUT", help="Where it goes.")
@parameters.single_file
@parameters.data_file
@parameters.force
@parameters.as_json
def unpack(input: Path, output: Path, as_json: bool, **options: Any) -> None:
    """Turn an optimized model back into a plain one.

    Weights come back bit for bit, except where folding or a lossy precision rounded them.
    """
    with working(as_json) as observer:
        report = tool.unpack(input, output, Options(**options), observer)
    count = report["summary"]["unpacked"]
    done = f"Unpacked {counted(count, 'product')} into {output}."
    copied = f"Nothing is packed in this model; copied it to {output}."
    show(report, as_json, lambda _: say(done if count else copied))
