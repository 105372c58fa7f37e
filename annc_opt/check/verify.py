"""Decides whether an optimized model agrees with its original, and what could not be tested."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from annc_opt import passes
from annc_opt.check import compare, inputs, routing, weights
from annc_opt.check.host import STOCK, TRACED, started
from annc_opt.check.inputs import ids
from annc_opt.check.limits import DEFAULT_RTOL, least_exact
from annc_opt.check.messages import listed
from annc_opt.check.trial import Hints, Trial
from annc_opt.formats import Source
from annc_opt.options import CheckOptions
from annc_opt.products import ModelError, Tagged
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
    original: Source,
    optimized: Source,
    options: CheckOptions,
    observer: Observer,
    *,
    expect_packed: bool = True,
    tolerance: float | None = None,
) -> Report:
    """Run both models, the optimized one with and without KPGEMM, and return the report's `check`.

    With `expect_packed`, a model that could be packed but is not fails; without, it is taken for a
    copy of the original. `tolerance` replaces the default rtol on the user's own inputs.
    """
    original.require_same_host(optimized)
    observer.step("Loading both models")
    with started(original, STOCK) as stock, started(original, TRACED) as traced:
        tagged, is_packable, table_sizes, differing = _read(original, optimized)
        formats = [call.op.format for call in tagged if hasattr(call.op, "format")]
        precision = least_exact(stored.precision for stored in formats)
        hints = Hints(inputs.widths(formats), table_sizes, is_lossy=precision != "f32")
        reference = stock.open(original)
        given = inputs.read(options.inputs, reference.signatures) if options.inputs else {}
        trial = Trial(reference, traced.open(optimized), stock.open(optimized), hints)
        trial.run(given, observer)
        outputs = []
        for signature, name in trial.records:
            rtol = tolerance if options.rtol is None and signature in given else options.rtol
            outputs.append(_judge(trial, signature, name, precision, rtol, options.atol or 0.0))

    not_run = routing.not_run(tagged, trial.trace, optimized.kind != "onnx")
    failures, warnings = list(trial.mismatched), list[str]()
    # A signature that we cannot feed matters unless others reached everything that is packed.
    is_fatal = not given and (bool(not_run) or not trial.runs)
    (failures if is_fatal else warnings).extend(trial.unfed)
    failures += [f"output {row['name']} {row['fault']}" for row in outputs if not row["passed"]]
    if trial.runs:
        if not _has_finite_value(trial):
            failures.append("the outputs hold no finite value to compare; pass other --inputs")
        if tagged and not trial.trace:
            hint = "" if optimized.kind == "onnx" else " (jit_compile needs `annc-opt build-xla`)"
            failures.append(f"KPGEMM did not run in {optimized.host}; see `annc-opt doctor`{hint}")
        elif not_run:
            warnings.append(f"these inputs never reached KPGEMM for {listed(not_run)}")
        elif is_packable and expect_packed and not tagged:
            failures.append("nothing in it is packed, so KPGEMM did not run")
    if not failures:
        warnings += _untested_outputs(trial, outputs)
        if differing:
            is_wrong = any(differing.values()) and options.rtol is None and options.atol is None
            (failures if is_wrong else warnings).append(
                f"the weights of {listed(list(differing))} differ from the original's, "
                "though the outputs on these inputs do not show it"
            )
    if not (tagged or expect_packed):  # it is the original, whatever its runs showed
        failures, warnings = [], warnings + failures
    return {
        "passed": not failures,
        "failures": failures,
        "warnings": warnings,
        "precision": precision,
        "kpgemm": {
            "calls": len(trial.trace),
            "isa": sorted({call.isa for _, call in trial.trace}),
            "packed_products": len(formats),
            "not_run": not_run,
        },
        "differing_weights": list(differing),
        "runs": trial.runs,
        "outputs": outputs,
    }


def _read(
    original: Source, optimized: Source
) -> tuple[list[Tagged], bool, list[int], dict[str, bool]]:
    """Learn what we can from the files, and free them before the hosts load the models.

    Returns the tagged ops, whether more could be packed, the sizes of the embedding tables, and the
    weights that differ.
    """
    before, after = original.load(), optimized.load()
    with before.viewed() as view:
        table_sizes = ids.table_sizes(view)
    return *passes.survey(after), table_sizes, weights.differing(before, after)


def _judge(
    trial: Trial, signature: str, output: str, precision: str, rtol: float | None, atol: float
) -> Report:
    routed, stock = (record.difference() for record in trial.records[signature, output])
    if rtol is None:
        # An output in half precision cannot agree more closely than its own rounding.
        rtol = max(DEFAULT_RTOL[precision], 2 * routed.resolution)
    fault = None
    for side, where in ((stock, "without KPGEMM"), (routed, "on KPGEMM")):
        if not side.is_within(rtol, atol):
            excess = f"differs by {side.relative:.2g}, past the limit of {rtol:g}"
            fault = f"{where} {side.fault or excess}"
    if fault and (unsteadiness := trial.unsteadiness(signature, output, rtol, atol)):
        fault += f"; the original itself {unsteadiness}"
    is_numeric = not (routed.fault or routed.is_count)
    return {
        "signature": signature,
        "name": output,
        "error": _finite(routed.relative),
        "absolute_error": _finite(routed.amount) if is_numeric else None,
        "cosine_distance": routed.cosine_distance,
        "stock_error": _finite(stock.relative),
        "rtol": rtol,
        "atol": atol,
        "passed": fault is None,
        "fault": fault,
    }


def _has_finite_value(trial: Trial) -> bool:
    runs = (expected for routed, _ in trial.records.values() for expected, _ in routed.pairs)
    return any(run.size and (run.dtype.kind not in "fc" or np.isfinite(run).any()) for run in runs)


def _untested_outputs(trial: Trial, outputs: list[Report]) -> Iterator[str]:
    """Warn of the outputs that passed, but would also have passed with a gross error."""
    by_reason: dict[str, dict[str, None]] = defaultdict(dict)
    for row in outputs:
        routed, stock = trial.records[row["signature"], row["name"]]
        if reason := compare.why_uninformative([expected for expected, _ in routed.pairs]):
            by_reason[reason][row["name"]] = None
        # In a lossy model, rounding alone can drown a small column.
        elif row["rtol"] <= DEFAULT_RTOL["f32-fast"] and not row["atol"]:
            found = (compare.drowned_columns(side.pairs, row["rtol"]) for side in (routed, stock))
            if columns := next(filter(None, found), None):
                yield (
                    f"output {row['name']} differs at {listed([str(c) for c in columns])} on its "
                    "last axis; its larger values set the limit, so that part was not tested"
                )
    for reason, names in by_reason.items():
        yield f"output {listed(list(names))} was not tested, as it {reason}; pass other --inputs"


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
