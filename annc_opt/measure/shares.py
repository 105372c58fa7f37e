"""How much of a model's arithmetic and time `all` takes, judged by what it leaves to the host."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from annc_opt.report import Report
from annc_opt.sessions import NodeProfile

BETWEEN_OPS = "(between ops)"
# The ops may add up to this much less than the call through noise alone.
_NOISE = 0.25


def other_work(steps: Sequence[NodeProfile]) -> list[Report]:
    """The arithmetic that the host does, for each kind of op, largest first."""
    flops: Counter[str] = Counter()
    for step in steps:
        flops[step.op] += 0 if step.is_ours else step.flops
    return [{"op": op, "flops": count} for op, count in flops.most_common() if count]


def time_by_op(steps: Sequence[NodeProfile], call_seconds: float) -> list[Report]:
    """Each kind of op's share of a call's time, largest first. The shares add up to one."""
    # If some op does nothing, the quickest op's time is the profiler's own, which every op bears.
    has_idle_op = any(not step.outputs for step in steps)
    overhead = min(step.seconds / step.calls for step in steps) if has_idle_op else 0
    seconds: dict[tuple[str, bool], float] = {}
    calls: Counter[tuple[str, bool]] = Counter()
    for step in steps:
        key = step.op, step.is_ours
        seconds[key] = seconds.get(key, 0) + max(step.seconds - overhead * step.calls, 0)
        calls[key] += step.calls
    if (gap := call_seconds - sum(seconds.values())) > _NOISE * call_seconds:
        seconds[BETWEEN_OPS, False] = gap
    total = sum(seconds.values())
    return [
        {"op": op, "ours": is_ours, "calls": calls[op, is_ours], "time_share": own / total}
        for (op, is_ours), own in sorted(seconds.items(), key=lambda item: -item[1])
    ]
