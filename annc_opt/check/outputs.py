"""Judges the optimized model's outputs, and says what to do about those that fail."""

from __future__ import annotations

import math
import shlex
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from annc_opt.check import compare, opwise, rounding
from annc_opt.check.compare import Difference
from annc_opt.check.facts import Facts
from annc_opt.check.host import Host, HostError
from annc_opt.check.limits import DEFAULTS, Limit, limit_for
from annc_opt.check.messages import listed
from annc_opt.check.trial import Output, Trial
from annc_opt.formats import ModelFile
from annc_opt.options import CheckOptions
from annc_opt.progress import Observer
from annc_opt.report import Report

# An original amplifies rounding if a change in the last bits of its products moves an output by
# this part of the limit. Ordinary models stay far below it.
_AMPLIFIED_SHARE = 0.1
_REAL_INPUTS = "--inputs with real data"


@dataclass(frozen=True)
class Limits:
    precision: str
    options: CheckOptions
    tolerance: float | None  # that the model was built with
    given: Collection[str]  # the signatures that run on the user's inputs

    def of(self, signature: str, found: Difference) -> Limit:
        rtol, atol = self.options.rtol, self.options.atol or 0.0
        if self.tolerance is not None and (signature in self.given or not self.given):
            return Limit(self.tolerance if rtol is None else rtol, None, atol)
        return limit_for(self.precision, rtol, atol, found.resolution)


class Outputs:
    """Runs the optimized model with and without KPGEMM. `rows` are those of the report."""

    def __init__(
        self, trial: Trial, traced: Host, optimized: ModelFile, facts: Facts, limits: Limits
    ) -> None:
        self._trial, self._optimized, self._facts, self._limits = trial, optimized, facts, limits
        self.routed = trial.answers(traced, optimized)
        self._stock = trial.answers(trial.stock, optimized)
        self._traced = traced
        self._failing_hosts: dict[Host, None] = {}
        self.rows = {output: self._row(output) for output in trial.runs_of}
        self.departing_ops: list[str] = []

    def verdict(self, observer: Observer) -> tuple[list[str], list[str]]:
        """Return the failures and the warnings."""
        failed = [output for output, row in self.rows.items() if not row["passed"]]
        warnings = []
        if failed:
            observer.step("Comparing op by op")
            comparison = self._compare_ops()
            worst = comparison.worst
            if comparison.first_failure or not worst or not self._amplifies_rounding(failed):
                lines = [f"output {name} {self.rows[s, name]['fault']}" for s, name in failed]
                return [lines[0] + self._diagnosis(comparison, failed[0][0]), *lines[1:]], []
            for output in failed:
                self.rows[output].update(passed=True, fault=None, op_error=worst.error)
            warnings.append(
                f"the original amplifies rounding on the way to {_names(failed)}, so what was "
                "proved is that each of our ops agrees when it is given the original's own values "
                f"(the largest error is {worst.error:.1e})"
            )

        reasons = {
            output: compare.why_uninformative(self._trial.expected_of(output))
            for output in self.rows
        }
        telling = [
            each for each in self.rows if not compare.is_blank(self._trial.expected_of(each))
        ]
        untested = list(_untested(reasons))
        if self.rows and not telling:
            return [f"nothing was compared: {untested[0]}"], warnings
        if telling and not self._depend_on_our_ops(telling):
            failure = (
                f"nothing that depends on our ops was compared: {_names(telling)} would be the "
                f"same if they were wrong; pass {_REAL_INPUTS}"
            )
            return [failure], warnings + untested
        varied = {output for output, reason in reasons.items() if not reason} - set(failed)
        return [], [*warnings, *untested, *self._drowned_columns(varied)]

    def rounding_verdict(self, original: ModelFile, precision: str) -> tuple[list[str], list[str]]:
        """The failures and the warnings from comparing an original with its widened form."""
        trial, failures, unlike = self._trial, [], []
        published = trial.answers(trial.stock, original)
        for output, row in self.rows.items():
            error = rounding.own_error(trial, output, published)
            limit = rounding.limit(trial, output, precision, self._limits.options.rtol)
            row["rounding_error"] = None if error is None else _finite(error)
            if error is not None and error > limit and not self._amplifies_rounding([output]):
                fault = (
                    f"differs by {error:.2g} without the original's own rounding, past {limit:g}"
                )
                row.update(passed=False, fault=row["fault"] or fault)
                is_given = output[0] in self._limits.given
                advice = "start from the float32 model" if is_given else f"try {_REAL_INPUTS}"
                failures.append(f"output {output[1]} {fault}; {advice}")
            elif error is None or error > rounding.NOTABLE_SHARE * limit:
                unlike.append(output)
        warning = (
            f"the original's own rounding changes {_names(unlike)} a lot; the optimized model does "
            "not repeat that, and was compared with the original as computed in float32"
        )
        return failures, [warning] if unlike else []

    def _row(self, output: Output) -> Report:
        routed, stock = (self._trial.difference(output, e) for e in (self.routed, self._stock))
        limit, fault = self._limits.of(output[0], routed), None
        sides = (stock, self._trial.stock, "without KPGEMM"), (routed, self._traced, "on KPGEMM")
        for found, host, where in sides:
            if excess := found.excess(limit):
                fault = f"{where} {excess}"
                self._failing_hosts[host] = None
        is_numeric = not (routed.fault or routed.is_count)
        return {
            "signature": output[0],
            "name": output[1],
            "error": _finite(routed.relative),
            "absolute_error": _finite(routed.amount) if is_numeric else None,
            "norm_error": _finite(routed.in_norm) if is_numeric else None,
            "cosine_distance": routed.cosine_distance,
            "stock_error": _finite(stock.relative),
            "op_error": None,
            "rounding_error": None,
            "rtol": limit.rtol,
            "norm_limit": limit.norm,
            "atol": limit.atol,
            "passed": fault is None,
            "fault": fault,
        }

    def _compare_ops(self) -> opwise.Comparison:
        points, hosts = self._facts.checkpoints, list(self._failing_hosts)[::-1]
        if not points:
            return opwise.Comparison()
        try:
            return opwise.compare(self._trial, points, hosts, self._optimized, self._limits.of)
        except HostError as error:  # as under XLA, or for want of memory
            return opwise.Comparison(obstacle=error.cause)

    def _amplifies_rounding(self, outputs: Sequence[Output]) -> bool:
        """Whether no arithmetic but the original's own could reproduce these outputs."""
        # Their shapes were right op by op, so rounding tipped a count, such as a sound's length.
        outputs = [output for output in outputs if not self._has_other_shape(output)]
        if not outputs:
            return True
        moved = opwise.rounded_otherwise(self._trial, self._facts.checkpoints)
        return not moved.refusals and all(
            self._trial.difference(output, moved).relative
            > _AMPLIFIED_SHARE * max(self.rows[output]["rtol"], DEFAULTS["f32"].rtol)
            for output in outputs
        )

    def _has_other_shape(self, output: Output) -> bool:
        pairs = (pair for e in (self.routed, self._stock) for pair in self._trial.pairs(output, e))
        return any(got is not None and got.shape != wanted.shape for wanted, got in pairs)

    def _depend_on_our_ops(self, outputs: Sequence[Output]) -> bool:
        """An output that differs at all does. If none differs, we spoil our ops' results to see."""
        rows = [self.rows[output] for output in outputs]
        points = self._facts.checkpoints
        if not (points and self.routed.trace) or any(row["error"] != 0 for row in rows):
            return True
        try:
            spoiled = opwise.with_wrong_results(self._trial, points)
        except HostError:
            return True
        # Taps alone can change the rounding, since a host fuses fewer ops around them.
        least = DEFAULTS["f32"].rtol
        return any(self._trial.difference(output, spoiled).relative > least for output in outputs)

    def _diagnosis(self, comparison: opwise.Comparison, signature: str) -> str:
        """Say where the difference arises, and what to try next."""
        first, worst, differing = comparison.first_failure, comparison.worst, self._facts.differing
        blamed = first or worst
        ops = list(blamed.ops) if blamed else []
        self.departing_ops = ops = [op for op in ops if op in differing] or ops
        parts, among = [], "" if len(ops) == 1 else "one of "
        if first and ops:
            parts.append(f"the first op to depart from the original is {among}{listed(ops)}")
        elif first:
            parts.append("our ops agree with the original's, so the difference arises after them")
        elif worst:
            parts.append(
                f"no op alone is past the limit, and the furthest off is {among}{listed(ops)}"
            )
        elif comparison.obstacle:
            parts.append(f"the ops could not be compared one by one ({comparison.obstacle})")
        if differing:
            parts.append(f"the weights of {listed(differing)} differ, so optimize the model again")
        elif steps := list(self._next_steps(ops, signature)):
            parts.append(f"try {', or '.join(steps)}")
        return "".join(f"; {part}" for part in parts)

    def _next_steps(self, ops: Sequence[str], signature: str) -> Iterator[str]:
        if signature not in self._limits.given:
            is_tuned = self._limits.tolerance is not None
            yield "the --inputs that it was tuned on" if is_tuned else _REAL_INPUTS
        if ops:
            yield f"--exclude {shlex.quote(ops[0])}"
        if self._limits.precision != "f32" and self._limits.tolerance is None:
            yield "--precision auto"

    def _drowned_columns(self, outputs: Collection[Output]) -> Iterator[str]:
        for output, row in self.rows.items():
            # In a lossy model, rounding alone can drown a small column.
            if output in outputs and row["rtol"] <= DEFAULTS["f32-fast"].rtol and not row["atol"]:
                sides = (self._trial.pairs(output, side) for side in (self.routed, self._stock))
                found = (compare.drowned_columns(pairs, row["rtol"]) for pairs in sides)
                if columns := next(filter(None, found), None):
                    yield (
                        f"output {row['name']} differs at {listed([*map(str, columns)])} on its "
                        "last axis; its larger values set the limit, so that part was not tested"
                    )


def _untested(reasons: dict[Output, str | None]) -> Iterator[str]:
    """Name the outputs that passed, but would also have passed with a gross error."""
    by_reason = defaultdict(list)
    for output, reason in reasons.items():
        if reason:
            by_reason[reason].append(output)
    for reason, outputs in by_reason.items():
        yield f"{_names(outputs)} was not tested, as it {reason}; pass other --inputs"


def _names(outputs: Sequence[Output]) -> str:
    return f"output {listed(list(dict.fromkeys(name for _, name in outputs)))}"


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
