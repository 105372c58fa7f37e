"""Which neighbouring elementwise ops share a formula, and the call of each such formula."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence

from annc_opt.ir import Node, Term, Value
from annc_opt.passes.conv import formulas
from annc_opt.passes.conv.channels_last.step import RegionOp
from annc_opt.passes.conv.formulas import Apply
from kpgemm.shared.ops.formula import MOST_STEPS


class Merged:
    """Each of `steps` comes after those whose results it reads.

    `is_private` says whether nothing but these steps needs a result, and `size` guesses its size.
    """

    def __init__(
        self,
        steps: Sequence[RegionOp],
        is_private: Callable[[Value], bool],
        size: Callable[[Value], int],
    ) -> None:
        # The results that exist only inside a formula, each with the step that ends that formula.
        self.unstored: dict[Value, RegionOp] = {}
        self._pending: dict[Value, Apply] = {}
        self._nodes: dict[RegionOp, list[Node]] = defaultdict(list)
        lengths: Counter[RegionOp] = Counter()
        # For each value, the formulas that read it. None stands for a reader that needs it stored.
        readers: dict[Value, set[RegionOp | None]] = defaultdict(set)
        for step in reversed(steps):
            value, inlined, ending = step.outputs[0], step.inlined, step
            other = next(iter(readers[value])) if len(readers[value]) == 1 else None
            has_room = inlined and other and lengths[other] + inlined.steps <= MOST_STEPS
            # A small tensor would be computed again for each pixel that it is broadcast to.
            if other and has_room and is_private(value) and size(value) >= size(other.outputs[0]):
                self.unstored[value] = ending = other
            lengths[ending] += inlined.steps if inlined else 0
            self._nodes[ending] += step.nodes
            for each in step.inputs:
                readers[each].add(ending if inlined and not inlined.needs_whole_inputs else None)

    def is_in_formula(self, step: RegionOp) -> bool:
        values = (*step.inputs, step.outputs[0])
        return not step.build or any(value in self.unstored for value in values)

    def nodes(self, ending: RegionOp) -> Sequence[Node]:
        """Of the whole formula that ends with this step."""
        return self._nodes[ending]

    def terms(self, step: RegionOp, given: Mapping[Value, Term]) -> dict[Value, Term]:
        """The step's outputs that are stored, from the inputs that are. Call it on each in turn."""
        if step.build and not self.is_in_formula(step):
            built = step.build(*(given[value] for value in step.inputs))
            return dict(zip(step.outputs, built, strict=True))
        assert step.inlined
        applied = step.inlined.express(*(self._pending.get(x) or given[x] for x in step.inputs))
        if (result := step.outputs[0]) in self.unstored:
            self._pending[result] = applied
            return {}
        return {result: formulas.call(step.nodes[-1].name, applied)}
