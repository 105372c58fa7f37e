"""Runs an original and an optimized model side by side, the latter with and without KPGEMM."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from annc_opt.check import inputs
from annc_opt.check.compare import Difference, difference, is_finite
from annc_opt.check.host import STOCK, TRACED, HostError, RemoteSession, started
from annc_opt.check.inputs import Sizes
from annc_opt.formats import Source
from annc_opt.options import CheckOptions
from annc_opt.products import Arrays, ModelError, Tagged
from annc_opt.progress import Observer
from annc_opt.report import Report
from annc_opt.trace import Call

# Well above what a deep model shows in each mode, and far below what a misplaced panel causes.
DEFAULT_RTOL = {
    "f32": 1e-4,
    "f32-fast": 2e-4,
    "f16-weights": 1e-2,
    "bf16-weights": 5e-2,
    "bf16": 1e-1,
}
# One row, a part of a tile, and several tiles with an edge.
SIZES = (Sizes(1, 5), Sizes(3, 16), Sizes(19, 7))
# Some outputs hold infinities by design, so we do not insist.
_TRIES_FOR_FINITE = 4


class CheckError(ModelError):
    """The optimized model failed its check, and was not published. `report` has the details."""

    def __init__(self, message: str, report: Report) -> None:
        super().__init__(message)
        self.report = report

    def __reduce__(self) -> tuple[type, tuple[str, Report]]:
        return type(self), (str(self), self.report)


@dataclass
class _Trial:
    """The three sessions see the same calls in the same order, so their state stays in step."""

    original: RemoteSession
    routed: RemoteSession
    stock: RemoteSession
    runs: list[Report] = field(default_factory=list)
    # By signature and output: the difference on KPGEMM, and that on stock ops.
    differences: dict[tuple[str, str], list[Difference]] = field(
        default_factory=lambda: defaultdict(lambda: [Difference(), Difference()])
    )
    latest: dict[str, tuple[Arrays, Arrays]] = field(default_factory=dict)
    reruns: dict[str, tuple[Arrays, Arrays]] = field(default_factory=dict)
    mismatched: list[str] = field(default_factory=list)  # signatures that differ
    unfed: list[str] = field(default_factory=list)  # and those that take none of our inputs

    def compare_all(
        self, given: Mapping[str, Arrays], widths: Sequence[int], observer: Observer
    ) -> None:
        observer.step("Comparing outputs")
        for done, (signature, specs) in enumerate(self.original.signatures.items()):
            observer.advance(done, len(self.original.signatures))
            own = self.routed.signatures.get(signature)
            if own is None or own.keys() != specs.keys():
                self.mismatched.append(f"signature {signature} is missing or takes other inputs")
            elif feed := given.get(signature):
                self._compare(signature, feed, self.original.run(signature, feed), is_given=True)
            else:
                self._compare_generated(signature, widths)

    def _compare(self, signature: str, feed: Arrays, expected: Arrays, is_given: bool) -> None:
        for side, session in enumerate((self.routed, self.stock)):
            try:
                actual, fault = session.run(signature, feed), None
            except HostError as error:
                actual, fault = {}, Difference(fault=f"cannot be computed: {error.cause}")
            for name, value in expected.items():
                sides = self.differences[signature, name]
                sides[side] = sides[side].joined(fault or difference(value, actual.get(name)))
        shapes = {name: list(array.shape) for name, array in feed.items()}
        origin = "given" if is_given else "generated"
        self.runs.append({"signature": signature, "inputs": origin, "shapes": shapes})
        self.latest[signature] = feed, expected

    def _compare_generated(self, signature: str, widths: Sequence[int]) -> None:
        specs = self.original.signatures[signature]
        objection = None
        for seed, sizes in enumerate(SIZES):
            accepted = 0
            for feed in inputs.guesses(specs, sizes, widths, seed):
                try:
                    expected = self.original.run(signature, feed)
                except HostError as error:
                    objection = objection or error.cause
                    continue
                self._compare(signature, feed, expected, is_given=False)
                accepted += 1
                if all(map(is_finite, expected.values())) or accepted == _TRIES_FOR_FINITE:
                    break
        if signature not in self.latest:
            self.unfed.append(inputs.cannot_generate(signature, objection))

    def judge(self, signature: str, output: str, rtol: float, atol: float) -> Report:
        routed, stock = self.differences[signature, output]
        fault = None
        for side, where in ((stock, "without KPGEMM"), (routed, "on KPGEMM")):
            if not side.is_within(rtol, atol):
                excess = f"differs by {side.relative:.2g}, past the limit of {rtol:g}"
                fault = f"{where} {side.fault or excess}"
        if fault and (unsteadiness := self._unsteadiness(signature, output, rtol, atol)):
            fault += f"; the original itself {unsteadiness}"
        is_numeric = not (routed.fault or routed.is_count)
        return {
            "signature": signature,
            "name": output,
            "error": _finite(routed.relative),
            "absolute_error": _finite(routed.amount) if is_numeric else None,
            "stock_error": _finite(stock.relative),
            "rtol": rtol,
            "atol": atol,
            "passed": fault is None,
            "fault": fault,
        }

    def _unsteadiness(self, signature: str, output: str, rtol: float, atol: float) -> str | None:
        """Why even right products could not reproduce an output. It excuses no failure."""
        _, expected = self.latest[signature]
        if output not in expected:
            return None
        again, nudged = self._rerun(signature)
        if difference(expected[output], again.get(output)).relative > 0:
            return "gives another answer on each run"
        moved = difference(expected[output], nudged.get(output))
        if moved.fault or moved.is_within(rtol, atol):
            return None
        return f"moves by {moved.relative:.2g} when its inputs change in their last bit"

    def _rerun(self, signature: str) -> tuple[Arrays, Arrays]:
        """The original's outputs for its latest inputs, and for those nudged if it takes them."""
        if signature not in self.reruns:
            feed, _ = self.latest[signature]
            again = self.original.run(signature, feed)
            try:
                nudged = self.original.run(signature, inputs.nudged(feed))
            except HostError:
                nudged = {}
            self.reruns[signature] = again, nudged
        return self.reruns[signature]


def verify(
    original: Source,
    optimized: Source,
    options: CheckOptions,
    observer: Observer,
    *,
    expect_packed: bool = True,
    tolerance: float | None = None,
) -> Report:
    """With `expect_packed`, a model that could be packed but is not fails; without, it is taken
    for a copy. `tolerance` stands in for the default rtol on the user's own inputs."""
    original.require_same_host(optimized)
    observer.step("Loading both models")
    with started(original, STOCK) as stock, started(original, TRACED) as traced:
        tagged, is_packable = optimized.survey()
        reference = stock.open(original)
        given = inputs.read(options.inputs, reference.signatures) if options.inputs else {}
        trial = _Trial(reference, traced.open(optimized), stock.open(optimized))
        traced.take_trace()  # what runs while loading proves nothing about a signature
        trial.compare_all(given, inputs.widths(p.op.format for p in tagged), observer)
        calls = traced.take_trace()

        precisions = {"f32", *(product.op.format.precision for product in tagged)}
        precision = max(precisions, key=DEFAULT_RTOL.__getitem__)
        outputs = []
        for (signature, name), (routed, _) in trial.differences.items():
            rtol = tolerance if options.rtol is None and signature in given else options.rtol
            if rtol is None:
                # An output in half precision cannot agree more closely than its own rounding.
                rtol = max(DEFAULT_RTOL[precision], 2 * routed.resolution)
            outputs.append(trial.judge(signature, name, rtol, options.atol or 0.0))

    not_run = _not_run(tagged, calls)
    failures, warnings = list(trial.mismatched), list[str]()
    # A signature that we cannot feed matters unless others reached everything that is packed.
    is_fatal = not given and (bool(not_run) or not trial.runs)
    (failures if is_fatal else warnings).extend(trial.unfed)
    failures += [f"output {row['name']} {row['fault']}" for row in outputs if not row["passed"]]
    if trial.runs:
        if not any(routed.compared or routed.fault for routed, _ in trial.differences.values()):
            failures.append("the outputs hold no finite value to compare; pass other --inputs")
        if tagged and not calls:
            hint = "" if optimized.kind == "onnx" else " (jit_compile needs `annc-opt build-xla`)"
            failures.append(f"KPGEMM did not run in {optimized.host}; see `annc-opt doctor`{hint}")
        elif not_run:
            warnings.append(f"these inputs never reached KPGEMM for {_listed(not_run)}")
        elif is_packable and expect_packed and not tagged:
            failures.append("nothing in it is packed, so KPGEMM did not run")
    if not (tagged or expect_packed):  # it is the original, whatever its runs showed
        failures, warnings = [], warnings + failures
    return {
        "passed": not failures,
        "failures": failures,
        "warnings": warnings,
        "precision": precision,
        "kpgemm": {
            "calls": len(calls),
            "isa": sorted({call.isa for call in calls}),
            "packed_products": len(tagged),
            "not_run": not_run,
        },
        "runs": trial.runs,
        "outputs": outputs,
    }


def _not_run(tagged: Sequence[Tagged], calls: Sequence[Call]) -> list[str]:
    """The trace has no names, so products of one shape vouch for each other."""
    ran = {(call.layout, call.k, call.n) for call in calls}
    formats = {product.name: product.op.format for product in tagged}
    return [name for name, f in formats.items() if (f.layout, f.k, f.n) not in ran]


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
