"""Interleaved timing, so that a noisy machine slows every contestant alike."""

import statistics
import time
from collections.abc import Callable, Mapping

Call = Callable[[], object]


def _wait_for_idle_threads() -> None:
    """A pool that still spins after its turn would take a core from the next contestant."""
    for _ in range(100):
        before = time.process_time()
        time.sleep(0.002)
        if time.process_time() - before < 0.0005:
            return


def _seconds_each(call: Call, repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - start) / repeats


def race(
    calls: Mapping[str, Call], threads: int = 1, rounds: int = 7, turn: float = 0.004
) -> dict[str, float]:
    """The median seconds for each call, over rounds in which each gets a turn.

    Every turn starts with an untimed call, which takes back the caches and wakes the threads.
    Calls that last longer than a few turns get fewer rounds.
    """
    first = {}
    for name, call in calls.items():
        call()
        first[name] = _seconds_each(call, 1)
    quickest = min(first.values())
    samples: dict[str, list[float]] = {name: [] for name in calls}
    names = list(calls)
    for round_ in range(rounds if quickest < 8 * turn else rounds // 2):
        start = round_ % len(names)
        for name in names[start:] + names[:start]:
            if threads > 1:
                _wait_for_idle_threads()
            if quickest < 8 * turn:
                calls[name]()
            samples[name].append(_seconds_each(calls[name], max(int(turn / first[name]), 1)))
    return {name: statistics.median(seconds) for name, seconds in samples.items()}
