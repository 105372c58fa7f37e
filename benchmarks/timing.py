"""Interleaved timing, so that a noisy machine slows every contestant alike."""

import math
import os
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from operator import truediv
from pathlib import Path
from statistics import geometric_mean, median

Call = Callable[[], object]

QUICK_VARIABLE = "BENCHMARK_QUICK"  # if it is set, a race has one round
TURN_SECONDS = 0.01
# If every call lasts this long, none needs an untimed call before it to take back the caches.
_LONG_SECONDS = 0.04
# A race takes the first of these round counts that fits in its seconds.
_ROUNDS = {11: 5, 9: 5, 7: 5, 5: 40, 3: math.inf}
# How long a pool that does all the work gets to spread over the CPUs.
_SPREAD_SECONDS = 0.04


def _running_threads() -> int:
    """By their states: the process's clock counts another thread's time only at each tick."""
    count = 0
    for task in Path("/proc/self/task").iterdir():
        with suppress(FileNotFoundError, ProcessLookupError):
            count += (task / "stat").read_text().rpartition(")")[2].split()[0] == "R"
    return count


def _wait_for_idle_threads() -> None:
    """A pool that still spins after its turn would take a core from the next contestant."""
    for _ in range(200):
        if _running_threads() == 1:
            return
        time.sleep(0.002)


def _part_threads() -> None:
    """Give this thread the first CPU and every pool the others. Left alone, the scheduler wakes a
    pool on the caller's CPU, and a short turn then measures how soon it moves them apart."""
    cpus = os.sched_getaffinity(0)
    for task in Path("/proc/self/task").iterdir():
        if int(task.name) != threading.get_native_id():
            with suppress(ProcessLookupError):
                os.sched_setaffinity(int(task.name), cpus - {min(cpus)})
    os.sched_setaffinity(0, {min(cpus)})
    os.sched_setaffinity(0, cpus)


def _at_best_pace(samples: Mapping[str, list[float]]) -> dict[str, float]:
    """Each call's median share of a round, at the pace of the fastest round.

    A busy neighbour can halve the machine's speed for seconds. Comparing each call's fastest turn
    would reward whichever happened to catch a quiet moment.
    """
    paces = [geometric_mean(turns) for turns in zip(*samples.values(), strict=True)]
    return {
        name: min(paces) * median(map(truediv, seconds, paces)) for name, seconds in samples.items()
    }


def race(
    calls: Mapping[str, Call],
    threads: int = 1,
    *,
    rounds: int | None = None,
    caller_works: bool = True,
    clock: Callable[[], float] = time.perf_counter,
) -> dict[str, float]:
    """The seconds for each call, from rounds in which each gets one turn.

    Each must have been called before. Where a pool does all the work and the caller none, as in
    TensorFlow, pass `caller_works=False`.
    """

    def turn(call: Call, repeats: int, *, warm_up: bool) -> float:
        if threads > 1:
            _wait_for_idle_threads()
            if caller_works:
                _part_threads()
        if warm_up:
            until = clock() + _SPREAD_SECONDS * (threads > 1 and not caller_works)
            call()
            while clock() < until:
                call()
        start = clock()
        for _ in range(repeats):
            call()
        return (clock() - start) / repeats

    first = {name: turn(call, 1, warm_up=False) for name, call in calls.items()}
    is_long = min(first.values()) > _LONG_SECONDS
    # For long calls, that was a round like any other. Short ones were cold, and are sized again.
    samples = {name: [first[name]] * is_long for name in calls}
    if not is_long:
        first = {name: turn(call, 2, warm_up=True) for name, call in calls.items()}
    repeats = {name: max(int(TURN_SECONDS / first[name]), 1) for name in calls}
    if rounds is None:
        affordable = next(n for n, limit in _ROUNDS.items() if n * sum(first.values()) < limit)
        rounds = 1 if os.environ.get(QUICK_VARIABLE) else affordable
    names = list(calls)
    for round_ in range(is_long, rounds):
        start = round_ % len(names)
        for name in names[start:] + names[:start]:
            samples[name].append(turn(calls[name], repeats[name], warm_up=not is_long))
    return _at_best_pace(samples)
