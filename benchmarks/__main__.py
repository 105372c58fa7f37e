"""Runs the suites, each in a process of its own, and writes the report and the docs' figures."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import click

from benchmarks import cache, machine, suites, timing
from benchmarks.report import details, docs
from benchmarks.report.cases import Case


def _measure(suite: str, threads: int, models: list[str]) -> Iterator[Case]:
    """A new process for each thread count, since TensorFlow sizes its pool only once."""
    command = [sys.executable, "-m", "benchmarks.worker", suite, str(threads), *models]
    # TensorFlow reaches KPGEMM through the flag, and ONNX Runtime through each session's options.
    environment = os.environ | {"ANNC_FLAGS": f"--layout-matmul={suite == 'tensorflow':d}"}
    # Exporting a model starts TensorFlow's pool too, before any session can give its size.
    environment["TF_NUM_INTRAOP_THREADS"] = str(threads)
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as worker:
        for line in worker.stdout:
            yield from json.loads(line)


def _run_suite(suite: str, models: list[str], results: dict, file: Path) -> list[str]:
    """Replace these models' cases, saving after each. Return a line for each model that failed."""
    start, failures = time.monotonic(), []
    cases = results["cases"]
    cases[:] = [case for case in cases if case["suite"] != suite or case["model"] not in models]
    cores = 1 if suite in suites.ON_ONE_THREAD else results["machine"]["cores"]
    for threads in sorted({1, cores}):
        missing = set(models)
        for case in _measure(suite, threads, models):
            cases.append(case)
            missing.discard(case["model"])
            file.write_text(json.dumps(results, indent=1))
        failures += [f"{suite} --model {name}, threads: {threads}" for name in sorted(missing)]
    # A model that was run again keeps its place in the tables.
    order = [(name, model) for name in suites.NAMES for model in suites.subjects(name)]
    cases.sort(key=lambda case: order.index((case["suite"], case["model"])))
    file.write_text(json.dumps(results, indent=1))
    click.echo(f"{suite} took {time.monotonic() - start:.0f} s", err=True)
    return failures


def _earlier_results(file: Path) -> dict | None:
    """Results from another CPU, or from another kind of run, are not mixed with new ones."""
    results = json.loads(file.read_text()) if file.exists() else None
    return results if results and results["machine"] == machine.describe() else None


@click.command()
@click.argument("names", metavar="[SUITES]...", nargs=-1, type=click.Choice(suites.NAMES))
@click.option("--model", "models", multiple=True, help="Run only this one. May be repeated.")
@click.option("--output", type=Path, default=Path("build/bench"), show_default=True)
@click.option("--quick", is_flag=True, help="Try suites out for one round; leave the docs alone.")
@click.option("--report-only", is_flag=True, help="Measure nothing; redo the tables.")
def main(
    names: tuple[str, ...], models: tuple[str, ...], output: Path, quick: bool, report_only: bool
) -> None:
    """Run SUITES, or all of them. What is left out keeps its last results from this machine.

    The README and docs/benchmarks.md are updated once every published model has results.
    """
    known = {suite: list(suites.subjects(suite)) for suite in names or suites.NAMES}
    choices = dict.fromkeys(name for each in known.values() for name in each)
    if unknown := sorted(set(models) - choices.keys()):
        raise click.UsageError(f"no model {unknown[0]!r}; choose from {', '.join(choices)}")
    if quick:
        output /= "quick"
        os.environ[timing.QUICK_VARIABLE] = "1"
    output.mkdir(parents=True, exist_ok=True)
    file = output / "results.json"
    results = _earlier_results(file) if names or models or report_only else None
    results = results or {"machine": machine.describe(), "cases": []}

    failures = []
    with TemporaryDirectory() as derived:
        os.environ[cache.DERIVED_VARIABLE] = derived
        for suite, subjects in known.items():
            chosen = [name for name in subjects if name in models or not models]
            if chosen and not report_only:
                failures += _run_suite(suite, chosen, results, file)
                (output / "report.md").write_text(details.markdown(results))
    (output / "report.md").write_text(details.markdown(results))
    click.echo(f"Wrote {output / 'report.md'}")
    if not quick and docs.update(results, list(suites.subjects("published"))):
        click.echo("Updated the README and docs/benchmarks.md")
    if failures:
        raise click.ClickException("\n  ".join(["these failed:", *failures]))


if __name__ == "__main__":
    main()
