"""Attention and recurrent layers alone, on random values, and MiniLM on a long text."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import cache
from benchmarks.builders import OnnxBuilder, floats
from benchmarks.peers import Peers
from benchmarks.subject import Subject
from benchmarks.suites import published

PRECISIONS = ("f32", "int8")
HEADS, DEPTH, LENGTHS = 8, 64, (512, 1024, 1500)
UNITS, BATCHES, STEPS = (128, 256, 512), (1, 16), 64


def _normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def _attention(tokens: int) -> Subject:
    """With no projections."""
    shape = (1, HEADS, tokens, DEPTH)

    def save(path: Path) -> None:
        b = OnnxBuilder()
        scores = b.scale(b.matmul("q", b.transpose("k", [0, 1, 3, 2])), DEPTH**-0.5)
        b.save([floats(name, shape) for name in "qkv"], b.matmul(b.softmax(scores), "v"), path)

    requests = {f"Attention, {tokens} tokens": dict(zip("qkv", _normal(3, *shape), strict=True))}
    return Subject(cache.kept(f"attention-{tokens}.onnx", save), requests, precisions=PRECISIONS)


def _recurrent(kind: str, units: int) -> Subject:
    """One LSTM or GRU, as PyTorch exports it."""

    def save(path: Path) -> None:
        b, rows = OnnxBuilder(), units * {"LSTM": 4, "GRU": 3}[kind]
        weights = (b.normal((1, rows, units), units**-0.5) for _ in range(2))
        form = {"linear_before_reset": 1} if kind == "GRU" else {}
        y = b.op(kind, "x", *weights, b.normal((1, 2 * rows), 0.1), hidden_size=units, **form)
        b.save([floats("x", ["steps", "batch", units])], y, path)

    model = cache.kept(f"{kind.lower()}-{units}.onnx", save)
    requests = {
        f"{kind}, {units} units, batch {batch}": {"x": _normal(STEPS, batch, units)}
        for batch in BATCHES
    }
    peers = Peers(model, ["ort-dynamic"]) if kind == "LSTM" else None  # it has no GRU in int8
    return Subject(model, requests, peers, PRECISIONS)


def _long_text() -> Subject:
    return replace(published.text_encoder("minilm", "MiniLM", 512), precisions=PRECISIONS)


SUBJECTS = {
    **{f"attention-{tokens}": partial(_attention, tokens) for tokens in LENGTHS},
    **{f"lstm-{units}": partial(_recurrent, "LSTM", units) for units in UNITS},
    **{f"gru-{units}": partial(_recurrent, "GRU", units) for units in UNITS},
    "long-text": _long_text,
}
