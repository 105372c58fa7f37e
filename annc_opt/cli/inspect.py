"""annc-opt inspect"""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import fields
from pathlib import Path
from typing import Any

import click

from annc_opt import formats
from annc_opt.cli import findings, page, parameters
from annc_opt.cli.console import print_table, say, show, working
from annc_opt.cli.parameters import HELP, PATH
from annc_opt.cli.units import PREFIXES
from annc_opt.measure import inspection
from annc_opt.measure.inspection import InspectOptions
from annc_opt.measure.roofline import Device
from annc_opt.measure.sample import SampleOptions
from annc_opt.output import guard
from annc_opt.report import Report
from kpgemm.shared.format import PRECISIONS

_DEVICE_EXAMPLE = "peak=67T,bandwidth=3.35T,link=128G,launch=10us"
_SETTING = re.compile(
    r"\s*(?P<name>\w+)\s*=\s*(?P<number>(\d+\.?\d*|\.\d+)(e[-+]?\d{1,2})?)\s*"
    r"(?P<prefix>[nuµmkMGTP]?)(FLOP/s|FLOPS|B/s|s)?\s*"
)
_SIZE = re.compile(r"(?P<number>\d{1,13}(\.\d+)?)\s*(?P<prefix>[KMG]?)(i?B)?", re.IGNORECASE)
_BINARY = {"": 1, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30}


def _parse_device(_: click.Context, __: click.Parameter, text: str | None) -> Device | None:
    if text is None:
        return None
    settings = [_SETTING.fullmatch(part) for part in text.split(",")]
    values = {
        setting["name"]: float(setting["number"]) * PREFIXES[setting["prefix"].replace("u", "µ")]
        for setting in settings
        if setting
    }
    if len(values) != len(settings) or values.keys() != {field.name for field in fields(Device)}:
        raise click.BadParameter(f"give all four values, as in {_DEVICE_EXAMPLE}")
    if min(values["peak"], values["bandwidth"], values["link"]) < 1e6:
        raise click.BadParameter(f"rates are in FLOP/s and bytes/s, as in {_DEVICE_EXAMPLE}")
    return Device(**values)


def _parse_size(_: click.Context, __: click.Parameter, text: str | None) -> int | None:
    if text is None:
        return None
    size = _SIZE.fullmatch(text.strip())
    nbytes = int(float(size["number"]) * _BINARY[size["prefix"].upper()]) if size else 0
    if not _BINARY["K"] <= nbytes <= 1024 * _BINARY["G"]:
        raise click.BadParameter("give a size from 1K to 1024G, such as 108K or 2M")
    return nbytes


def _check_page(_: click.Context, __: click.Parameter, file: Path | None) -> Path | None:
    if file and file.suffix.lower() in formats.KINDS:
        raise click.BadParameter(f"{file} is the name of a model, not of a page")
    return file


@click.command(context_settings=HELP)
@click.argument("model", type=PATH)
@click.option("--batch", type=parameters.COUNT, metavar="N", help="Batch size.  [default: 1]")
@parameters.length
@parameters.inputs
@parameters.signature
@click.option(
    "--precision",
    "precisions",
    type=click.Choice(PRECISIONS),
    multiple=True,
    metavar="P",
    help="Try only this precision, which is quicker. May be repeated.",
)
@click.option(
    "--device",
    callback=_parse_device,
    metavar="SPEC",
    help=f"Find the batch from which an accelerator wins: {_DEVICE_EXAMPLE}",
)
@click.option(
    "--buffer",
    callback=_parse_size,
    metavar="SIZE",
    help="Tile convolutions for a buffer of this size, such as 108K or 2M.  [default: L2's]",
)
@click.option(
    "--html",
    type=PATH,
    callback=_check_page,
    metavar="FILE",
    help="Also write a page with a roofline plot.",
)
@click.option("--remeasure", is_flag=True, help="Measure this machine's roofline again.")
@click.option("-v", "--verbose", is_flag=True, help="Also list every product and convolution.")
@parameters.as_json
def inspect(
    model: Path,
    batch: int | None,
    precisions: tuple[str, ...],
    device: Device | None,
    buffer: int | None,
    html: Path | None,
    remeasure: bool,
    verbose: bool,
    as_json: bool,
    **sampling: Any,
) -> None:
    """Show what `all` would gain in each precision, and what holds the rest of the time.

    It optimizes the model into a temporary folder, and times each result on one thread.
    """
    with working(as_json) as observer:
        tried = [each for each in PRECISIONS if each in precisions or not precisions]
        options = InspectOptions(SampleOptions(**sampling), batch, device, remeasure, buffer, tried)
        source = formats.locate(model)
        if html:
            read = [source.entry, *source.data_files().values(), options.sampling.inputs]
            guard.require_free_for_page(html, filter(None, read))
        result = inspection.inspect(source, options, observer)
        if html:
            guard.write_page(html, page.render(str(model), result))
    show(result, as_json, lambda result: _print_result(result, verbose))
    if html and not as_json:
        say(f"Wrote {html}.")


def _print_result(result: Report, is_verbose: bool) -> None:
    say(findings.verdict(result), "bold", wrap=True)
    say("")
    _print_section(findings.overview(result), findings.facts(result))
    if is_verbose:
        say("")
        _print_section(findings.details(result), findings.detailed_facts(result))
    else:
        say("--verbose lists every product and convolution.", "dim")


def _print_section(tables: Iterable[findings.Table], facts: Iterable[tuple[str, str]]) -> None:
    for table in tables:
        print_table(table.headers, table.rows)
    for term, fact in facts:
        say(f"{term}: {fact}.", wrap=True)
