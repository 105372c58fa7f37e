"""Runs the suites, each in a process of its own, and writes the results, tables and plot."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import click

from benchmarks import cache, conv_names, machine, page

# Each suite, and whether it runs again on all cores.
SUITES = {
    "overview": (),
    "products": (),
    "onnx_models": ("all cores",),
    "tensorflow_models": (),
    "keras_ranker": (),
    "precisions": (),
    "integer_models": ("all cores",),
    "integer_tensorflow": ("all cores",),
    "convolutions": ("all cores",),
    "sequences": ("all cores",),
    "embeddings": (),
    "transformer_models": ("all cores",),
    "overheads": (),
    "auto_jit": (),
    "predictions": (),
    "scaling": (),
}
# What --reruns adds, which more than doubles the time.
RERUNS = {
    "products": ("all cores", "avx2"),
    "onnx_models": ("avx2",),
    "tensorflow_models": ("all cores", "avx2", "onednn"),
    "precisions": ("all cores",),
}
ROUTED = {"ANNC_FLAGS": "--layout-matmul"}
ENVIRONMENTS = {
    "tensorflow_models": ROUTED,
    "keras_ranker": ROUTED,
    "integer_tensorflow": ROUTED,
    "convolutions": ROUTED,
    "auto_jit": {**ROUTED, "TF_XLA_FLAGS": "--tf_xla_auto_jit=2 --tf_xla_cpu_global_jit"},
}
# ONNX Runtime has no such switch, so it sits out. XLA's large products keep their AVX-512 speed.
HOLD_TO_AVX2 = {
    "KPGEMM_ISA": "avx2",
    "OPENBLAS_CORETYPE": "Haswell",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "XLA_FLAGS": "--xla_cpu_max_isa=AVX2",
}


def _runs(suite: str, about: dict, reruns: bool) -> Iterator[tuple[int, str, dict[str, str]]]:
    """(threads, instruction set, environment) for each process of a suite."""
    isa, cores = about["isa"], about["cores"]
    ways = SUITES[suite] + (RERUNS.get(suite, ()) if reruns else ())
    settings = [(1, isa, {})]
    if "all cores" in ways and cores > 1:
        settings.append((cores, isa, {}))
    if "avx2" in ways and isa == "avx512":
        settings.append((1, "avx2", HOLD_TO_AVX2))
    for threads, isa, environment in settings:
        environment = {**environment, **ENVIRONMENTS.get(suite, {})}
        yield threads, isa, environment
        if "onednn" in ways:
            yield (
                threads,
                isa,
                {**environment, "TF_ENABLE_ONEDNN_OPTS": str(int(not about["onednn"]))},
            )


def _measure(suite: str, about: dict, reruns: bool, models: tuple[str, ...]) -> Iterator[dict]:
    for threads, isa, environment in _runs(suite, about, reruns):
        start = time.monotonic()
        click.echo(f"{suite}: {threads} thread(s), {isa} ", nl=False, err=True)
        command = [sys.executable, "-m", "benchmarks.worker", suite, str(threads), *models]
        environment = {**os.environ, **environment, "PYTHONUNBUFFERED": "1"}
        with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) as worker:
            for line in worker.stdout:
                click.echo(".", nl=False, err=True)
                yield {"threads": threads, "isa": isa, **json.loads(line)}
        click.echo(f" {time.monotonic() - start:.0f} s", err=True)
        if worker.returncode:
            raise click.ClickException(f"{suite} failed")


@click.command()
@click.argument("suites", nargs=-1, type=click.Choice(list(SUITES)))
@click.option(
    "--model",
    "models",
    multiple=True,
    type=click.Choice(conv_names.ALL),
    help="Run the suite `convolutions` on this model alone. May be repeated.",
)
@click.option("--output", type=Path, default=Path("build/bench"), show_default=True)
@click.option("--report-only", is_flag=True, help="Measure nothing; redo the tables and the plot.")
@click.option(
    "--reruns", is_flag=True, help="Also on all cores, held to AVX2, and with oneDNN toggled."
)
def main(
    suites: tuple[str, ...], models: tuple[str, ...], output: Path, report_only: bool, reruns: bool
) -> None:
    """Run SUITES, or all of them. What is left out keeps its last results from this CPU.

    `overview`, `convolutions` and `sequences` update their own parts of docs/benchmarks.md. The
    other parts are replaced once every suite has results.
    """
    if models and set(suites) != {"convolutions"}:
        raise click.UsageError("--model goes with the suite `convolutions` alone")
    output.mkdir(parents=True, exist_ok=True)
    file = output / "results.json"
    results = json.loads(file.read_text()) if file.exists() and (suites or report_only) else {}
    if not report_only:
        if not results or results["machine"]["cpu"] != machine.cpu_name():
            results = {"machine": machine.describe()}
        with TemporaryDirectory() as derived:
            os.environ[cache.DERIVED_VARIABLE] = derived
            for suite in suites or SUITES:
                earlier = results.get(suite, []) if models else []
                kept = [case for case in earlier if case["model"] not in models]
                results[suite] = [*kept, *_measure(suite, results["machine"], reruns, models)]
                file.write_text(json.dumps(results, indent=1))
    click.echo(page.write(results, output, has_every_suite=results.keys() >= SUITES.keys()))


if __name__ == "__main__":
    main()
