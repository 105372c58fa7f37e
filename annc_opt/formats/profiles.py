"""What the formats' profilers share: from single executions of nodes to a list of steps."""

from __future__ import annotations

import math
import threading
import time
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import replace

from annc_opt.sessions import NodeProfile
from kpgemm.shared.ops.attention import Attention

# The first runs allocate memory, and noise only ever adds time.
TIMED_RUNS = 4
_SAMPLING_SECONDS = 0.0005

Shape = Sequence[int]


class CpuClock:
    """Notes the calling thread's CPU time at short intervals, while a host's profiler runs.

    Profilers read the wall clock, which on a busy machine charges an op for other programs' turns.
    """

    def __init__(self) -> None:
        self._clock = time.pthread_getcpuclockid(threading.get_ident())
        self._readings: list[tuple[int, float]] = []
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._keep_reading)

    def __enter__(self) -> CpuClock:
        self._read()
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._thread.join()
        self._read()

    def seconds(self, start_ns: int, duration_ns: int) -> float:
        """A span's length, but at most the CPU time between the readings on either side of it."""
        before = bisect_left(self._readings, (start_ns,)) - 1
        after = bisect_left(self._readings, (start_ns + duration_ns,))
        if before < 0 or after == len(self._readings):
            return duration_ns * 1e-9
        return min(duration_ns * 1e-9, self._readings[after][1] - self._readings[before][1])

    def _read(self) -> None:
        self._readings.append((time.time_ns(), time.clock_gettime(self._clock)))

    def _keep_reading(self) -> None:
        while not self._stop.wait(_SAMPLING_SECONDS):
            self._read()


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
