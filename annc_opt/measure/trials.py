"""What `all` gains in one precision: it is run into a scratch folder, and the result is timed."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from annc_opt import passes, pipeline
from annc_opt.check.host import RemoteSession
from annc_opt.formats import ModelFile
from annc_opt.measure.sample import Sample
from annc_opt.options import Options
from annc_opt.progress import Observer
from annc_opt.report import Report, is_changed

TURN_SECONDS = 0.02
# ONNX Runtime plans its memory in the first call, and first touches that memory in the second.
_COLD_CALLS = 2
_LEAST_ROUNDS, _MOST_ROUNDS, _ENOUGH_SECONDS = 3, 9, 1.0
# A call that takes longer than this hardly notices what the other model left in the caches.
_LONG_CALL_SECONDS = 0.1


@contextmanager
def optimized(source: ModelFile, precision: str) -> Iterator[tuple[ModelFile, Report]]:
    """Yield what `all` makes of a model, and its report. That is `source` if nothing changes."""
    model, options = source.load(), Options(passes=(passes.ALL,), precision=precision)
    report = pipeline.edit(source, model, options, Observer()).report
    with TemporaryDirectory(prefix="annc-opt-") as scratch:
        if is_changed(report["summary"]):
            source, _ = source.save_copy(model, Path(scratch, source.entry.name), Observer())
        model.release()  # the host needs the room
        yield source, report


def gains(original: RemoteSession, copy: ModelFile, requests: Sequence[Sample]) -> list[float]:
    """How many times as fast as the original the copy answers each request, on one thread."""
    if copy == original.source:
        return [1.0] * len(requests)
    with original.host.open(copy, threads=1) as session:
        return [_gain(original, session, request) for request in requests]


def _gain(original: RemoteSession, copy: RemoteSession, request: Sample) -> float:
    for _ in range(_COLD_CALLS):
        copy.time(request.signature, request.inputs, 0)
    return median(before / after for before, after in race((original, copy), request))


def race(sessions: Sequence[RemoteSession], request: Sample) -> list[list[float]]:
    """Each round's seconds for a call of each model. Taking turns cancels the machine's drift."""
    rounds: list[list[float]] = []
    while len(rounds) < _MOST_ROUNDS:
        needs_warming = bool(rounds) and min(rounds[-1]) < _LONG_CALL_SECONDS
        rounds.append([_turn(session, request, needs_warming) for session in sessions])
        if len(rounds) >= _LEAST_ROUNDS and sum(map(sum, rounds)) > _ENOUGH_SECONDS:
            break
    return rounds


def _turn(session: RemoteSession, request: Sample, needs_warming: bool) -> float:
    if needs_warming:
        session.time(request.signature, request.inputs, 0)
    return session.typical_time(request.signature, request.inputs, TURN_SECONDS)
