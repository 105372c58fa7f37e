"""Interleaved timing, so that a noisy machine slows every contestant alike."""

import os
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from operator import truediv
from pathlib import Path
from statistics import geometric_mean, median

Call = Callable[[], object]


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


def _seconds_each(call: Call, repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - start) / repeats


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
    rounds: int = 9,
    turn: float = 0.004,
    caller_works: bool = True,
) -> dict[str, float]:
    """The seconds for each call, from rounds in which each gets one turn.

    Every turn starts with an untimed call, which takes back the caches and wakes the threads.
    Calls that last longer than a few turns get fewer rounds. Where a pool does all the work and the
    caller none, threads are not placed, and get a longer start in which to spread out.
    """
    first = {}
    for name, call in calls.items():
        call()
        first[name] = _seconds_each(call, 1)
        # Pools that share a CPU can stall that call, and its turns would then be short and cold.
        if threads > 1 and caller_works and first[name] < 8 * turn:
            _wait_for_idle_threads()
            _part_threads()
            first[name] = min(_seconds_each(call, 1) for _ in range(3))
    quickest = min(first.values())
    samples: dict[str, list[float]] = {name: [] for name in calls}
    names = list(calls)
    for round_ in range(rounds if quickest < 8 * turn else (rounds + 1) // 2):
        start = round_ % len(names)
        for name in names[start:] + names[:start]:
            if threads > 1:
                _wait_for_idle_threads()
                if caller_works:
                    _part_threads()
                else:
                    _seconds_each(calls[name], int(0.04 / first[name]) + 1)
            if quickest < 8 * turn:
                calls[name]()
            samples[name].append(_seconds_each(calls[name], max(int(turn / first[name]), 1)))
    return _at_best_pace(samples)
