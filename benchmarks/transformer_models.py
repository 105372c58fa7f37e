"""Published transformers after every pass, beside ONNX Runtime and OpenVINO."""

import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from onnx import TensorProto, helper
from tokenizers import Tokenizer

from benchmarks import exports, hosts, models, networks
from benchmarks.builders import OnnxBuilder
from benchmarks.precisions import SENTENCES
from benchmarks.timing import race

PRECISIONS = ("f32", "int8")
# (batch, tokens)
ENCODERS = {
    models.MINILM: ((1, 16), (1, 128), (1, 512), (16, 64)),
    "bert-base": ((1, 16), (1, 128), (4, 32)),
}
DECODER, PROMPTS, NEW_TOKENS = "smollm2", (32, 512), 4
LENGTHS, WIDTH, HEADS = (512, 5120), 384, 12
# Prints by how many bytes one call raises the peak memory of a process that has already run.
MEMORY_WORKER = f"""
import pathlib, re, sys, numpy, onnxruntime, kpgemm.onnxruntime
def peak():
    return int(re.search(r"VmHWM:(.*)kB", pathlib.Path("/proc/self/status").read_text())[1]) << 10
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
kpgemm.onnxruntime.register(options)
session = onnxruntime.InferenceSession(sys.argv[1], options)
x = numpy.ones((1, int(sys.argv[2]), {WIDTH}), "float32")
session.run(None, {{"x": x[:, :16]}})
pathlib.Path("/proc/self/clear_refs").write_text("5")
before = peak()
session.run(None, {{"x": x}})
print(peak() - before)
"""


def _fused(model: Path, precision: str = "f32") -> Path:
    return hosts.optimized(model, ["all"], precision)


def write_files(name: str, folder: Path) -> dict[str, Path]:
    """The model for each contestant that runs in ONNX Runtime."""
    if name == models.MINILM:
        model = models.save_onnx(name, folder / "minilm.onnx")
    else:
        model = models.exported(name)
    ours = {precision: _fused(model, precision) for precision in PRECISIONS}
    return {"ort": model, "ort-int8": hosts.quantized(model), **ours}


def _sessions(files: dict[str, Path], threads: int) -> dict:
    return {
        host: hosts.our_session(file, threads)
        if host in PRECISIONS
        else hosts.open_session(file, hosts.session_options(threads))
        for host, file in files.items()
    }


def text(repository: str, batch: int, tokens: int) -> np.ndarray:
    """Real sentences, repeated to fill the batch."""
    tokenizer = Tokenizer.from_file(hf_hub_download(repository, "tokenizer.json")).compile()
    encodings = tokenizer.encode_batch(list(SENTENCES))
    ids = np.concatenate([each.ids[: sum(each.attention_mask)] for each in encodings])
    return np.resize(ids.astype(np.int64), (batch, tokens))


def _cosine_distance(got: np.ndarray, expected: np.ndarray) -> float:
    """The largest in the batch, between mean-pooled embeddings."""
    a, b = (each.mean(axis=1, dtype=np.float64) for each in (got, expected))
    return float(1 - ((a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)).min())


def time_encoder(name: str, files: dict[str, Path], threads: int) -> Iterator[dict]:
    sessions = _sessions(files, threads)
    for batch, tokens in ENCODERS[name]:
        ids = text(models.MINILM_REPOSITORY, batch, tokens)  # BERT has the same vocabulary
        known = models.encoder_feeds(ids)
        feeds = {each.name: known[each.name] for each in sessions["ort"].get_inputs()}
        answers = {host: session.run(None, feeds)[0] for host, session in sessions.items()}
        expected = answers["ort"]
        np.testing.assert_allclose(answers["f32"], expected, atol=1e-4 * abs(expected).max())
        calls = {host: hosts.bound_call(session, feeds) for host, session in sessions.items()}
        calls["openvino"] = hosts.openvino_call(files["ort"], feeds, threads)
        if hosts.openvino_has_bf16():
            calls["openvino-bf16"] = hosts.openvino_call(files["ort"], feeds, threads, "bf16")
            (answers["openvino-bf16"],) = calls["openvino-bf16"]().values()
        yield {
            "model": name,
            "batch": batch,
            "tokens": tokens,
            "seconds": race(calls, threads, 7),
            "error": {host: _cosine_distance(got, expected) for host, got in answers.items()},
        }


def no_cache(session) -> list[np.ndarray]:
    shapes = (each.shape for each in session.get_inputs()[3:])
    return [np.zeros((1, heads, 0, size), np.float32) for _, heads, _, size in shapes]


def step_feeds(session, ids: np.ndarray, cache: list[np.ndarray]) -> hosts.Feeds:
    known, total = cache[0].shape[2], cache[0].shape[2] + ids.shape[1]
    inputs = [ids, np.ones((1, total), np.int64), np.arange(known, total)[None], *cache]
    return {each.name: value for each, value in zip(session.get_inputs(), inputs, strict=True)}


def step(session, ids: np.ndarray, cache: list[np.ndarray]) -> list[np.ndarray]:
    """The logits for some more tokens, then the longer cache."""
    return session.run(None, step_feeds(session, ids, cache))


def _generate(session, logits: np.ndarray, *cache: np.ndarray) -> None:
    for _ in range(NEW_TOKENS):
        logits, *cache = step(session, logits[:, -1:].argmax(-1), cache)


def _divergence(got: np.ndarray, expected: np.ndarray) -> float:
    """The mean Kullback–Leibler divergence of the next token's distribution."""
    a, b = (
        logits - np.log(np.exp(logits, dtype=np.float64).sum(-1, keepdims=True))
        for logits in (got, expected)
    )
    return float((np.exp(b) * (b - a)).sum(-1).mean())


def time_decoder(files: dict[str, Path], threads: int) -> Iterator[dict]:
    sessions = _sessions(files, threads)
    empty = no_cache(sessions["ort"])
    for tokens in PROMPTS:
        ids = text(exports.PUBLISHED[DECODER][0], 1, tokens)
        prompted = {host: step(session, ids, empty) for host, session in sessions.items()}
        calls = {host: partial(_generate, sessions[host], *prompted[host]) for host in sessions}
        unrepeated = {host: outputs[0][:, :128] for host, outputs in prompted.items()}
        yield {
            "model": DECODER,
            "prompt": tokens,
            "seconds": {host: each / NEW_TOKENS for host, each in race(calls, threads, 7).items()},
            "error": {
                host: _divergence(got, unrepeated["ort"]) for host, got in unrepeated.items()
            },
        }


def measure_memory(folder: Path) -> Iterator[dict]:
    builder = OnnxBuilder(use_gemm=False)
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, [1, "tokens", WIDTH])
    y = networks.self_attention(builder, "x", WIDTH, HEADS)
    model = models.save_graph(builder, [x], [y], folder / "attention.onnx")
    files = {"ort": model, "f32": _fused(model)}
    for tokens in LENGTHS:
        command = [sys.executable, "-P", "-c", MEMORY_WORKER]
        used = {
            host: int(subprocess.check_output([*command, file, str(tokens)]))
            for host, file in files.items()
        }
        yield {"length": tokens, "bytes": used}


def run(threads: int, folder: Path) -> Iterator[dict]:
    for name in ENCODERS:
        yield from time_encoder(name, write_files(name, folder), threads)
    yield from time_decoder(write_files(DECODER, folder), threads)
    if threads == 1:
        yield from measure_memory(folder)
