"""The lossy modes on single products: speed over our own f32, and error."""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import kpgemm
from benchmarks import hosts
from benchmarks.products import Hosted, in_turn
from benchmarks.timing import race
from kpgemm.shared import runtime
from kpgemm.shared.format import PRECISIONS, Format

# (m, k, n, whether the weights are more than the cache holds)
CASES = (
    *((m, k, n, True) for m in (1, 2, 4) for k, n in ((768, 768), (4096, 4096))),
    *((m, k, n, False) for m in (32, 64, 128, 512) for k, n in ((768, 768), (1536, 1001))),
    *((m, 256, 256, False) for m in (1, 8, 128)),
)
SENTENCES = (
    "The train to the coast leaves at a quarter past nine.",
    "How do I reset my password?",
    "Quarterly revenue rose by four percent, although margins narrowed in Europe and Asia.",
    "Simmer the lentils with a bay leaf until they are soft, then add lemon juice and salt.",
    "The patient reported a mild headache that eased after two days of rest.",
    "waterproof hiking boots size 42",
    "A cache miss costs hundreds of cycles, so the order in which a program reads its data often "
    "matters more than the number of instructions that it runs, and good libraries are built "
    "around that fact.",
    "Nobody expected the visiting side to score twice in the last five minutes!",
)


def run(threads: int, folder: Path) -> Iterator[dict]:
    random = np.random.default_rng(0)
    for m, k, n, streamed in CASES:
        # Enough that even the half-size copies are twice the cache.
        copies = math.ceil(runtime.cache_sizes()[2] / (k * n)) if streamed else 1
        x, w = (
            random.standard_normal((m, k), np.float32),
            random.standard_normal((k, n), np.float32),
        )
        out, exact = np.empty((m, n), np.float32), x.astype(np.float64) @ w
        packed = {p: [kpgemm.pack_rhs(w, precision=p) for _ in range(copies)] for p in PRECISIONS}
        calls = {p: in_turn(kpgemm.matmul, x, ws, False, out) for p, ws in packed.items()}
        if hosts.openvino_has_bf16() and not streamed:
            graph = Hosted([w], False, folder / "product.onnx", threads).model
            calls["openvino-bf16"] = hosts.openvino_call(graph, {"x0": x}, threads, "bf16")
        ways = {p: runtime.blocking(Format("kn16", k, n, p), m) for p in PRECISIONS}
        yield {
            "m": m,
            "k": k,
            "n": n,
            "streamed": streamed,
            "seconds": {name: s / copies for name, s in race(calls, threads, 11).items()},
            "error": {
                p: float(np.linalg.norm(x @ ws[0] - exact) / np.linalg.norm(exact))
                for p, ws in packed.items()
            },
            "ran": {p: way.precision for p, way in ways.items()},
        }
