"""Times an original and an optimized model in turns, each in a process of its own."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from annc_opt import passes
from annc_opt.check import inputs
from annc_opt.check.host import ROUTED, STOCK, TRACED, LimitError, RemoteSession, started
from annc_opt.check.inputs import decoder
from annc_opt.formats import ModelFile
from annc_opt.measure.sample import Sample, SampleOptions, samples
from annc_opt.progress import Observer
from annc_opt.report import Report

SIDES = ("original", "optimized")
DEFAULT_BATCHES = (1, 32)
ROUNDS = 10
# Untimed, before each turn: caches refill, and the other process's threads stop spinning.
_SETTLE_SECONDS = 0.03


@dataclass(frozen=True)
class BenchOptions:
    sampling: SampleOptions
    batches: Sequence[int] = ()
    threads: Sequence[int] = (1,)
    seconds: float = 2.0  # for each case, both models together
    min_speedup: float | None = None


def bench(
    original: ModelFile, optimized: ModelFile, options: BenchOptions, observer: Observer
) -> Report:
    original.require_same_host(optimized)
    observer.step("Checking that KPGEMM runs")
    requests, kpgemm_calls, warnings = _prepare(optimized, options)
    if not kpgemm_calls:
        warnings.append(f"KPGEMM did not run in {optimized.name}; see `annc-opt verify`")
    if missing := sorted(set(options.batches) - {request.batch for request in requests}):
        warnings.append(f"the model's input shape is fixed, so --batch {missing[0]} does not apply")

    startup, cases = [], []
    for threads in options.threads:
        observer.step(f"Timing with --threads {threads}")
        with started(original, STOCK) as stock, started(original, ROUTED) as routed:
            # Neither may still be importing while the other one's load is timed.
            for host in (stock, routed):
                host.wait_until_ready()
            sessions = stock.open(original, threads), routed.open(optimized, threads)
            starts = [_start(session, requests[0]) for session in sessions]
            for done, request in enumerate(requests):
                observer.advance(done, len(requests))
                cases.append({"threads": threads, **_race(sessions, request, options.seconds)})
            for start, session in zip(starts, sessions, strict=True):
                start["peak_memory_bytes"], start["private_memory_bytes"] = session.host.memory()
            startup.append({"threads": threads, **dict(zip(SIDES, starts, strict=True))})

    slowest = min(case["speedup"] for case in cases)
    return {
        "passed": options.min_speedup is None or slowest >= options.min_speedup,
        "host": original.host,
        "signature": requests[0].signature,
        "kpgemm_calls": kpgemm_calls,
        "min_speedup": options.min_speedup,
        "lowest_speedup": slowest,
        "cases": cases,
        "startup": startup,
        "warnings": warnings,
    }


def _prepare(optimized: ModelFile, options: BenchOptions) -> tuple[list[Sample], int, list[str]]:
    """The requests, KPGEMM's calls for one, and warnings. Tracing is slow, so it has a process."""
    usual: Sequence[int | None] = (None,) if options.sampling.inputs else DEFAULT_BATCHES
    found, warnings = list[Sample](), list[str]()
    with started(optimized, TRACED) as host:
        tagged, _ = passes.survey(optimized.load())
        widths = inputs.widths(call.op.format for call in tagged if hasattr(call.op, "format"))
        session = host.open(optimized)
        for batch in options.batches or usual:
            try:
                found += samples(session, options.sampling, batch, widths)
            except LimitError as error:
                if options.batches or not found:
                    raise
                warnings.append(f"a batch of {batch} was left out: {error.cause}")
        requests = list({(each.batch, each.cached_tokens): each for each in found}.values())
        specs = session.signatures[requests[0].signature]
        warnings += decoder.missing_steps(specs, [each.inputs for each in requests])
        host.take_trace()
        session.run(requests[0].signature, requests[0].inputs)
        return requests, len(host.take_trace()), warnings


def _start(session: RemoteSession, request: Sample) -> Report:
    (first_call,) = session.time(request.signature, request.inputs, 0)
    return {"load_seconds": session.load_seconds, "first_call_seconds": first_call}


def _race(sessions: Sequence[RemoteSession], request: Sample, seconds: float) -> Report:
    """Each round compares neighbours in time, so that drift in the machine's speed cancels."""
    turns: tuple[list[list[float]], ...] = ([], [])
    for number in range(ROUNDS):
        for side in (1, 0) if number % 2 else (0, 1):
            turn = seconds / ROUNDS / 2
            sessions[side].time(request.signature, request.inputs, min(turn, _SETTLE_SECONDS))
            turns[side].append(sessions[side].time(request.signature, request.inputs, turn))
    ratios = [np.median(slow) / np.median(fast) for slow, fast in zip(*turns, strict=True)]
    low, middle, high = np.percentile(ratios, (10, 50, 90)).tolist()
    return {
        "batch": request.batch,
        "cached_tokens": request.cached_tokens,
        "shapes": request.shapes,
        **{side: _latency(own, request.batch) for side, own in zip(SIDES, turns, strict=True)},
        "speedup": middle,
        "speedup_low": low,
        "speedup_high": high,
    }


def _latency(turns: Sequence[list[float]], batch: int) -> Report:
    durations = np.concatenate(turns)
    p50, p99 = np.percentile(durations, (50, 99)).tolist()
    return {
        "calls": len(durations),
        "p50_seconds": p50,
        "p99_seconds": p99,
        "rows_per_second": batch / float(durations.mean()),
    }
