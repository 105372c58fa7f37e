"""Decides whether an optimized model agrees with its original, and what could not be tested."""

from __future__ import annotations

from pathlib import Path
from tempfile import TemporaryDirectory

from annc_opt.check import inputs, requests, routing
from annc_opt.check.budget import release_memory
from annc_opt.check.facts import Facts
from annc_opt.check.host import STOCK, TRACED, started
from annc_opt.check.messages import listed
from annc_opt.check.outputs import Limits, Outputs
from annc_opt.check.provenance import Provenance
from annc_opt.check.trial import Trial
from annc_opt.errors import ModelError
from annc_opt.formats import ModelFile
from annc_opt.options import CheckOptions
from annc_opt.progress import Observer
from annc_opt.report import Report


class CheckError(ModelError):
    """The optimized model failed its check, and was not published. `report` has the details."""

    def __init__(self, message: str, report: Report) -> None:
        super().__init__(message)
        self.report = report

    def __reduce__(self) -> tuple[type, tuple[str, Report]]:
        return type(self), (str(self), self.report)


def verify(
    original: ModelFile,
    optimized: ModelFile,
    options: CheckOptions,
    observer: Observer,
    *,
    expect_packed: bool = True,
    made: Provenance | None = None,
) -> Report:
    """Run both models, the optimized one with and without KPGEMM, and return the report's `check`.

    With `expect_packed`, a model that could be packed but is not fails; without, it is taken for a
    copy of the original. `made` is read from the optimized model's report unless it is given.
    """
    original.require_same_host(optimized)
    made = made or Provenance.find(optimized)
    observer.step("Comparing weights")
    release_memory()
    with (
        TemporaryDirectory(prefix="annc-opt-") as scratch,
        started(original, STOCK) as stock,
        started(original, TRACED) as traced,
    ):
        facts = Facts.read(original, optimized, made, Path(scratch))
        release_memory()
        observer.step("Running the original")
        with stock.open(original) as session:
            given = inputs.read(options.inputs, session.signatures) if options.inputs else {}
            found = requests.find(session, given, facts.hints)
        trial = Trial(stock, facts.reference, found.found, facts.traits.is_random)
        observer.step("Comparing outputs")
        limits = Limits(facts.precision, options, made.tolerance, given)
        outputs = Outputs(trial, traced, optimized, facts, limits)
        failures, warnings = outputs.verdict(observer)
        if facts.widened_from:
            excesses, doubts = outputs.rounding_verdict(original, facts.widened_from)
            failures, warnings = failures + excesses, warnings + doubts

    trace = outputs.routed.trace
    not_run = routing.not_run(facts.tagged, trace, optimized.kind != "onnx")
    # A signature that we cannot feed matters unless others reached everything that is packed.
    is_fatal = not given and (bool(not_run) or not found.found)
    if is_fatal:
        failures[:0] = found.unfed
    warnings += found.warnings + ([] if is_fatal else found.unfed)
    if facts.differing:
        failures.append(f"the weights of {listed(facts.differing)} differ from the original's")
    if found.found and facts.tagged and not trace:
        hint = "" if optimized.kind == "onnx" else " (jit_compile needs `annc-opt build-xla`)"
        failures.append(f"KPGEMM did not run in {optimized.host}; see `annc-opt doctor`{hint}")
    elif found.found and not_run:
        warnings.append(f"these inputs never reached KPGEMM for {listed(not_run)}")
    elif facts.is_packable and expect_packed and not facts.tagged:
        failures.append("nothing in it is packed, so KPGEMM did not run")
    if not (facts.tagged or facts.narrowed or expect_packed):  # then it is the original
        failures, warnings = [], warnings + failures
    return {
        "passed": not failures,
        "failures": failures,
        "warnings": warnings,
        "precision": facts.precision,
        "kpgemm": {
            "calls": len(trace),
            "isa": sorted({call.isa for _, call in trace}),
            "packed_products": len(facts.formats),
            "not_run": not_run,
        },
        "differing_weights": facts.differing,
        "departing_ops": outputs.departing_ops,
        "runs": [request.describe() for request in found.found],
        "outputs": list(outputs.rows.values()),
    }
