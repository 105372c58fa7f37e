"""annc-opt verify"""

from __future__ import annotations

from pathlib import Path

import click

from annc_opt.cli import parameters
from annc_opt.cli.console import fail, print_table, say, show, working
from annc_opt.cli.parameters import HELP, PATH
from annc_opt.cli.units import counted
from annc_opt.folder import pairs
from annc_opt.options import CheckOptions
from annc_opt.report import Report


@click.command(context_settings=HELP)
@click.argument("original", type=PATH)
@click.argument("optimized", type=PATH)
@parameters.inputs
@parameters.rtol
@parameters.atol
@parameters.as_json
def verify(
    original: Path,
    optimized: Path,
    inputs: Path | None,
    rtol: float | None,
    atol: float | None,
    as_json: bool,
) -> None:
    """Prove that a model runs on KPGEMM, with the same answers.

    Runs every signature of both models, the optimized one with and without KPGEMM, on inputs made
    up at several sizes or on --inputs. Exits 1 if they disagree.
    """
    with working(as_json) as observer:
        options = CheckOptions(inputs, rtol, atol)
        check = pairs.verify(original, optimized, options, observer)
    show(check, as_json, print_checks)
    if not check["passed"]:
        fail(f"{optimized}: {check['failures'][0]}")


def print_checks(check: Report) -> None:
    """Print one model's check, or those of a folder's models."""
    if "models" not in check:
        print_check(check)
    for row in check.get("models", ()):
        say(row["model"] + ("" if row["check"] else " was not compared."), "bold")
        if row["check"]:
            print_check(row["check"])


def print_check(check: Report) -> None:
    has_several = len({output["signature"] for output in check["outputs"]}) > 1
    print_table(
        (
            "Signature",
            "Output",
            ">Error on KPGEMM",
            ">Without it",
            ">Limit",
            ">In norm",
            ">Cosine distance",
            "Result",
        ),
        (
            (
                output["signature"] if has_several else "",
                output["name"],
                _error(output["error"]),
                _error(output["stock_error"]),
                f"{output['rtol']:.2g}" + (f" + {output['atol']:g}" if output["atol"] else ""),
                _norm_error(output),
                _error(output["cosine_distance"]),
                _result(output),
            )
            for output in check["outputs"]
        ),
    )
    if not check["runs"]:
        return
    origins = " and ".join(sorted({run["inputs"] for run in check["runs"]}))
    lossy = "" if check["precision"] == "f32" else f" The model is lossy ({check['precision']})."
    say(f"Errors are shares of each output's largest value.{lossy}")
    print_rounding(check["outputs"])
    kpgemm, runs = check["kpgemm"], f"{counted(len(check['runs']), 'run')} on {origins} inputs"
    if kpgemm["calls"]:
        say(
            f"KPGEMM ({', '.join(kpgemm['isa'])}) ran {counted(kpgemm['calls'], 'time')} in {runs}."
        )
    elif not kpgemm["packed_products"]:
        say(f"Nothing is packed, so KPGEMM had no part in the {runs}.")
    print_verdict(check)


def print_rounding(outputs: list[Report]) -> None:
    """Errors leave out the rounding of a float16 or quantized original, so say how large it is."""
    if errors := [error for output in outputs if (error := output["rounding_error"])]:
        say(f"That leaves out the original's own rounding, which is {max(errors):.1e} in norm.")


def print_verdict(check: Report) -> None:
    """A failure is not printed here, since it becomes the command's error."""
    if check["passed"] and check["warnings"]:
        say("The check passed, but see the warnings above.", "bold yellow")
    elif check["passed"]:
        say("The models agree.", "bold green")


def _norm_error(output: Report) -> str:
    """Only the lossy modes are judged in norm."""
    limit = output["norm_limit"]
    return "" if limit is None else f"{_error(output['norm_error'])} of {limit:.2g}"


def _result(output: Report) -> str:
    if output["op_error"] is not None:
        return f"ok op by op ({_error(output['op_error'])})"
    return "ok" if output["passed"] else "FAILED"


def _error(error: float | None) -> str:
    return "-" if error is None else f"{error:.1e}" if error else "0"
