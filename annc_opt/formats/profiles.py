"""What the formats' profilers share: from single executions of nodes to a list of steps."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

from annc_opt.sessions import NodeProfile
from kpgemm.shared.ops.attention import Attention

# The first run allocates memory, and noise only ever adds time.
PROFILED_RUNS = 6

Shape = Sequence[int]


def fastest(runs: Iterable[Iterable[tuple[str, NodeProfile]]]) -> list[NodeProfile]:
    """Sum each key's executions within a run, and keep the run in which that was fastest."""
    best: dict[str, NodeProfile] = {}
    for run in runs:
        totals: dict[str, NodeProfile] = {}
        for key, step in run:
            totals[key] = _sum(totals[key], step) if key in totals else step
        for key, step in totals.items():
            if key not in best or step.seconds < best[key].seconds:
                best[key] = step
    return list(best.values())


def einsum_depth(equation: str, shapes: Sequence[Shape]) -> int:
    """The number of terms in each sum of an Einsum."""
    operands, arrow, result = equation.replace(" ", "").partition("->")
    sizes: dict[str, int] = {}
    for labels, shape in zip(operands.split(","), shapes, strict=False):
        head, _, tail = labels.partition("...")
        sizes.update(zip(head, shape, strict=False))
        sizes.update(zip(reversed(tail), reversed(shape), strict=False))
    summed = [c for c in sizes if (c not in result if arrow else operands.count(c) > 1)]
    return math.prod(sizes[label] for label in summed)


def attention_depth(op: object, shapes: Sequence[Shape]) -> int:
    """The terms that a tagged attention sums for each output, with those of its scores; else 0."""
    if not isinstance(op, Attention):
        return 0
    keys = shapes[op.k.input][op.k.order.index("l")]
    return round(keys * (op.size + op.value_size) / op.value_size)


def _sum(first: NodeProfile, second: NodeProfile) -> NodeProfile:
    return replace(
        first,
        calls=first.calls + second.calls,
        seconds=first.seconds + second.seconds,
        outputs=first.outputs + second.outputs,
        nbytes=first.nbytes + second.nbytes,
    )
