"""The lossy modes: speed over our own f32, and error."""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import kpgemm
from benchmarks import hosts, models
from benchmarks.products import Hosted, in_turn
from benchmarks.timing import race
from kpgemm import _runtime
from kpgemm._format import PRECISIONS, Format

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


def _products(threads: int, folder: Path) -> Iterator[dict]:
    random = np.random.default_rng(0)
    has_bf16 = "BF16" in hosts.openvino_core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    for m, k, n, streamed in CASES:
        # Enough that even the half-size copies are twice the cache.
        copies = math.ceil(_runtime.cache_sizes()[2] / (k * n)) if streamed else 1
        x, w = (
            random.standard_normal((m, k), np.float32),
            random.standard_normal((k, n), np.float32),
        )
        out, exact = np.empty((m, n), np.float32), x.astype(np.float64) @ w
        packed = {p: [kpgemm.pack_rhs(w, precision=p) for _ in range(copies)] for p in PRECISIONS}
        calls = {p: in_turn(kpgemm.matmul, x, ws, False, out) for p, ws in packed.items()}
        if has_bf16 and not streamed:
            graph = Hosted([w], False, folder / "product.onnx", threads).model
            calls["openvino-bf16"] = hosts.openvino_call(graph, {"x0": x}, threads, "bf16")
        ways = {p: _runtime.blocking(Format("kn16", k, n, p), m) for p in PRECISIONS}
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
            "kernel": {p: way.kernel for p, way in ways.items()},
        }


def _embeddings(session, tokenizer: Tokenizer) -> np.ndarray:
    """Mean-pooled and normalized, as sentence-transformers does."""
    rows = []
    for encoding in tokenizer.compile().encode_batch(list(SENTENCES)):
        ids = np.array([encoding.ids[: sum(encoding.attention_mask)]], np.int64)
        feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}
        pooled = session.run(None, feeds)[0][0].mean(axis=0, dtype=np.float64)
        rows.append(pooled / np.linalg.norm(pooled))
    return np.array(rows)


def _minilm(threads: int, folder: Path) -> Iterator[dict]:
    model = models.save_onnx(models.MINILM, folder / "minilm.onnx")
    tokenizer = Tokenizer.from_file(hf_hub_download(models.MINILM_REPOSITORY, "tokenizer.json"))
    sessions = {
        p: hosts.our_session(hosts.optimized(model, precision=p), threads) for p in PRECISIONS
    }
    sessions["ort"] = hosts.open_session(model, hosts.session_options(threads))
    expected = _embeddings(sessions["ort"], tokenizer)
    cosine = {
        p: float((_embeddings(sessions[p], tokenizer) * expected).sum(axis=1).min())
        for p in PRECISIONS
    }
    for size in models.TOKENS:
        feeds = models.inputs(models.MINILM, size)
        calls = {name: hosts.bound_call(session, feeds) for name, session in sessions.items()}
        seconds = race(calls, threads, 21, turn=0.02)
        yield {"model": models.MINILM, "size": size, "seconds": seconds, "cosine": cosine}


def run(threads: int, folder: Path) -> Iterator[dict]:
    yield from _products(threads, folder)
    yield from _minilm(threads, folder)
