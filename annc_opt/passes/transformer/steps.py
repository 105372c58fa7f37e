"""What happens to the scores between the two products, as the steps of the fused op."""

from __future__ import annotations

import math
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from annc_opt.ir import Stock, Value
from annc_opt.ir.constant import literal
from annc_opt.ir.symbolic import shapes, sizes
from annc_opt.ir.symbolic.known import Known, Unknowable
from annc_opt.ir.symbolic.sizes import Shape, Size
from annc_opt.passes.transformer.masks import Choice, Flags, Masks
from annc_opt.passes.transformer.ramps import Ramp, Slope
from annc_opt.passes.transformer.terms import Tensor
from kpgemm.shared.ops.attention import MAX_SHIFT, Step, StepKind

# In float32, adding this or less to any score below 1e27 gives the same sum.
_SWAMPING = -1e35


class Stage(NamedTuple):
    """The scores at one point of the graph."""

    shape: Shape
    order: tuple[int, ...]  # their axes: the leading ones, then the queries', then the keys'
    queries: Size  # if there is just one, a mask can give the scores more rows than this

    @property
    def leading(self) -> Shape:
        return tuple(self.shape[axis] for axis in self.order[:-2])

    @property
    def rows(self) -> Size:
        return self.shape[self.order[-2]]

    @property
    def keys(self) -> Size:
        return self.shape[self.order[-1]]

    def with_rank(self, rank: int) -> Stage:
        added = max(rank - len(self.shape), 0)
        order = (*range(added), *(axis + added for axis in self.order))
        return self._replace(shape=shapes.padded(self.shape, rank), order=order)


@dataclass(frozen=True)
class ScoreChange:
    """A step, and its input in the axes that the scores have at that stage."""

    step: Step
    stage: Stage
    given: Tensor | None = None


def adding(
    bias: Value, stage: Stage, masks: Masks, known: Known, is_first: bool = False
) -> list[ScoreChange]:
    """The changes for scores + bias. `is_first` says that nothing has hidden any scores yet."""
    choice = masks.choice(bias)
    for form in choice.forms() if choice else ():
        fill = float(form.failed)
        # A score that two tests hide gets the fill twice, and must come out as if only once.
        is_once = len(form.tests) <= 1 or fill == -math.inf
        if form.passed == 0 and (is_once or (is_first and fill <= _SWAMPING)):
            with suppress(Unknowable):
                changes = _of_tests(form, Step("keep", fill, adds=True), bias, stage, masks, known)
                changes += [] if is_once else [ScoreChange(Step("floor", fill), stage)]
                return _checked(changes, bias, stage, known)
    return _of_tensor(Step("bias"), bias, stage, masks, known)


def subtracting(bias: Value, stage: Stage, masks: Masks, known: Known) -> list[ScoreChange]:
    [change] = _of_tensor(Step("bias"), bias, stage, masks, known)
    assert change.given
    negated = Stock("mul", (change.given.term, literal(np.float32(-1))))
    return [replace(change, given=replace(change.given, term=negated))]


def selecting(
    condition: Value, keeps_true: bool, fill: float, stage: Stage, masks: Masks, known: Known
) -> list[ScoreChange]:
    """The changes for Where(condition, scores, fill), or with its branches swapped."""
    choice = masks.choice(condition)
    for form in choice.forms() if choice else ():
        if form.passed == keeps_true:
            with suppress(Unknowable):
                changes = _of_tests(form, Step("keep", fill), condition, stage, masks, known)
                return _checked(changes, condition, stage, known)
    return _of_tensor(Step("keep" if keeps_true else "drop", fill), condition, stage, masks, known)


def _of_tensor(
    step: Step, value: Value, stage: Stage, masks: Masks, known: Known
) -> list[ScoreChange]:
    with suppress(Unknowable):
        return _checked([ScoreChange(step, stage, masks.narrowed(value))], value, stage, known)
    return [ScoreChange(step, stage, Tensor(value, known.shape(value)))]


def _of_tests(
    choice: Choice, step: Step, mask: Value, stage: Stage, masks: Masks, known: Known
) -> list[ScoreChange]:
    changes, unproved = [], []
    for test in choice.tests:
        if isinstance(test, Flags):
            kind: StepKind = "keep" if test.wanted else "drop"
            changes.append(ScoreChange(replace(step, kind=kind), stage, test.tensor))
            continue
        edge, columns = _of_ramp(test, step, stage, known)
        changes.append(ScoreChange(edge, stage))
        if not known.equations.same(columns, stage.keys) and columns not in unproved:
            unproved.append(columns)
    if unproved and not any(change.step.is_window for change in changes):
        raise Unknowable
    checks = (masks.failing_unless_equal(columns, stage.keys, mask) for columns in unproved)
    return [*changes, *(ScoreChange(step, stage, check) for check in checks)]


def _of_ramp(ramp: Ramp, step: Step, stage: Stage, known: Known) -> tuple[Step, Size]:
    """For a ramp that says: key j is seen if j <= query i + offset, or that says the opposite.

    Also gives the number of keys that the step is right for.
    """
    query_axis, key_axis = (axis - len(stage.shape) for axis in stage.order[-2:])
    if key_axis in ramp.slopes and ramp.slopes[key_axis].step > 0:
        ramp, step = ramp.opposite, replace(step, opposite=True)
    slopes = dict(ramp.slopes)
    rows, columns = slopes.pop(query_axis, Slope(1, 1)), slopes.pop(key_axis, Slope(-1, 1))
    same, offset = known.equations.same, known.equations.simplify(ramp.offset)
    if slopes or (rows.step, columns.step) != (1, -1) or not same(rows.length, stage.queries):
        raise Unknowable
    cached = columns.length - rows.length
    # A single column is broadcast over the keys. If the offset is not negative there is then a
    # single row, which sees every key either way.
    if same(offset, cached) and sizes.is_natural(offset):
        return replace(step, kind="causal-end"), stage.keys
    starts: dict[StepKind, Size] = {"causal-end": cached, "causal": 0}
    for kind, start in starts.items():
        shift = 0 if same(offset, start) else known.equations.simplify(offset - start)
        if isinstance(shift, int) and abs(shift) <= MAX_SHIFT and key_axis in ramp.slopes:
            return replace(step, kind=kind, shift=shift), columns.length
    raise Unknowable


def _checked(
    changes: list[ScoreChange], mask: Value, stage: Stage, known: Known
) -> list[ScoreChange]:
    """A smaller mask will do only if the axes that it lost did not make the scores larger."""

    def grown(others: Iterable[Shape]) -> list[Size]:
        shape = shapes.broadcast([stage.shape, *others])
        return [shape[axis] for axis in stage.order[:-1]]  # more keys would fail to meet the values

    kept = [change.given.shape for change in changes if change.given]
    if not known.same(grown(kept), grown([known.shape(mask)])):
        raise Unknowable
    return changes
