"""annc-opt bench"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from annc_opt import formats
from annc_opt.cli import parameters
from annc_opt.cli.console import fail, print_table, say, show, working
from annc_opt.cli.parameters import HELP, PATH, Positive, counts
from annc_opt.cli.units import counted, plain, si
from annc_opt.measure import bench as timing
from annc_opt.measure.bench import SIDES, BenchOptions
from annc_opt.measure.sample import SampleOptions
from annc_opt.report import Report


@click.command(context_settings=HELP)
@click.argument("original", type=PATH)
@click.argument("optimized", type=PATH)
@counts("--batch", "Batch sizes.  [default: 1,32, or that of --inputs]")
@counts("--threads", "Thread counts.  [default: 1]")
@parameters.length
@parameters.inputs
@parameters.signature
@click.option(
    "--seconds",
    type=Positive(86_400),
    default=2.0,
    metavar="S",
    help="Time for each case.  [default: 2]",
)
@click.option(
    "--min-speedup", type=Positive(10**9), metavar="X", help="Exit 1 if any case is below X."
)
@parameters.as_json
def bench(
    original: Path,
    optimized: Path,
    batch: list[int],
    threads: list[int],
    seconds: float,
    min_speedup: float | None,
    as_json: bool,
    **sampling: Any,
) -> None:
    """Time both models in their own framework, taking turns.

    The original runs on stock ops and the optimized model on KPGEMM, whatever ANNC_FLAGS says.
    """
    with working(as_json) as observer:
        options = BenchOptions(
            SampleOptions(**sampling), batch, threads or [1], seconds, min_speedup
        )
        result = timing.bench(*formats.locate_pair(original, optimized), options, observer)
    show(result, as_json, _print_result)
    if not result["passed"]:
        fail(
            f"the speed-up is {result['lowest_speedup']:.3f}×, below --min-speedup {min_speedup:g}"
        )


def _print_result(result: Report) -> None:
    calls = counted(result["kpgemm_calls"], "product")
    say(f"{result['host']}, signature {result['signature']}; each call runs {calls} on KPGEMM.")
    say("")
    print_table(
        (">Threads", ">Batch", "Step", "Model", ">p50", ">p99", ">Rows/s", "Speed-up"),
        (
            (
                str(case["threads"]),
                str(case["batch"]),
                _step(case["cached_tokens"]),
                side,
                si(case[side]["p50_seconds"], "s"),
                si(case[side]["p99_seconds"], "s"),
                plain(case[side]["rows_per_second"]),
                _speedup(case) if side == "optimized" else "",
            )
            for case in result["cases"]
            for side in SIDES
        ),
    )
    print_table(
        (">Threads", "Model", ">Load", ">First call", ">Peak memory", ">Private memory"),
        (
            (
                str(start["threads"]),
                side,
                si(start[side]["load_seconds"], "s"),
                si(start[side]["first_call_seconds"], "s"),
                si(start[side]["peak_memory_bytes"], "B"),
                si(start[side]["private_memory_bytes"], "B"),
            )
            for start in result["startup"]
            for side in SIDES
        ),
    )
    say(f"Speed-ups are the median of {timing.ROUNDS} rounds, with the 10th and 90th percentiles.")


def _step(cached_tokens: int | None) -> str:
    if cached_tokens is None:
        return ""
    return f"after {counted(cached_tokens, 'token')}" if cached_tokens else "first"


def _speedup(case: Report) -> str:
    return f"{case['speedup']:.2f}× ({case['speedup_low']:.2f}–{case['speedup_high']:.2f})"
