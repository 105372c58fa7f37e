"""Single float32 products from Python, beside NumPy's, which OpenBLAS computes."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

import kpgemm
from benchmarks import hosts
from benchmarks.timing import race
from kpgemm.shared.runtime import cache_sizes

WEIGHTS = ((64, 64), (256, 256), (512, 1), (333, 1001), (768, 768), (1536, 384), (4096, 4096))
ROWS = (1, 8, 19, 128, 512)
# A smaller weight would need too many copies to fill the cache.
SMALLEST_EVICTED = 1 << 18
# No call does more multiply-adds than this, which bounds the suite's time.
MOST_WORK = 4 << 30


def _in_turn(multiply: Callable, x: np.ndarray, weights: list, out: np.ndarray) -> None:
    for w in weights:
        multiply(x, w, out=out)


@dataclass
class Products:
    """Measured like a `Subject`. An evicted weight has copies that take turns, as layers do."""

    k: int
    n: int
    is_evicted: bool

    def measure(self, threads: int) -> Iterator[dict]:
        k, n, random = self.k, self.n, np.random.default_rng(0)
        copies = math.ceil(2 * cache_sizes()[2] / (4 * k * n)) if self.is_evicted else 1
        plain = list(random.standard_normal((copies, k, n), np.float32))
        ways = {
            "original": (np.matmul, plain),
            "twin": (np.matmul, [w.copy() for w in plain]),
            "f32": (kpgemm.matmul, [kpgemm.pack_rhs(w, panel=16) for w in plain]),
            "f32-kn4": (kpgemm.matmul, [kpgemm.pack_rhs(w, panel=4) for w in plain]),
        }
        for rows in (rows for rows in ROWS if copies * rows * k * n <= MOST_WORK):
            x = random.standard_normal((rows, k), np.float32)
            answers = {mode: np.empty((rows, n), np.float32) for mode in ways}
            calls = {
                mode: partial(_in_turn, multiply, x, weights, answers[mode])
                for mode, (multiply, weights) in ways.items()
            }
            seconds = race(calls, threads)
            yield {
                "title": f"{rows}×{k} by {k}×{n}" + ", evicted" * self.is_evicted,
                "seconds": {mode: each / copies for mode, each in seconds.items()},
                "error": {
                    mode: hosts.error([y], [answers["original"]]) for mode, y in answers.items()
                },
            }


SUBJECTS = {
    f"{k}x{n}" + "-evicted" * is_evicted: partial(Products, k, n, is_evicted)
    for is_evicted in (False, True)
    for k, n in WEIGHTS
    if (k * n >= SMALLEST_EVICTED if is_evicted else 4 * k * n < cache_sizes()[2])
}
