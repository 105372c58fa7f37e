"""Attention, recurrent layers, long encoders and a decoder in `int8`, beside the peers' int8."""

from collections.abc import Iterator
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import onnxruntime as ort

from benchmarks import cache, hosts, models, samples, sequence_models, transformer_models
from benchmarks.calibrated import Calibrated
from benchmarks.contestants import Contestant, in_openvino, in_ort
from benchmarks.hosts import Feeds
from benchmarks.integer_models import error_in_norm
from benchmarks.timing import race

PRECISIONS = ("f32", "int8")
HEADS, DEPTH, LENGTHS = 8, 64, (512, 1024, 1500)
UNITS, BATCHES, STEPS = (128, 256, 512), (1, 16), 64
ENCODER_TOKENS, PROMPT = 512, 1024

# The kind of case, its name, and who runs it.
Entry = tuple[str, str, dict[str, Contestant]]


def _normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def _our_files(model: Path) -> dict[str, Path]:
    return {precision: hosts.optimized(model, ["all"], precision) for precision in PRECISIONS}


def _in_ort(stock: dict[str, Path], feeds: Feeds, threads: int) -> dict[str, Contestant]:
    """Each stock file, and our modes of the one that is called "original"."""
    return {
        mode: in_ort(file, feeds, threads, is_ours=mode in PRECISIONS)
        for mode, file in (stock | _our_files(stock["original"])).items()
    }


def _attention(threads: int, folder: Path) -> Iterator[Entry]:
    for tokens in LENGTHS:
        shape = (1, HEADS, tokens, DEPTH)
        model = sequence_models.save_attention(shape, folder / "attention.onnx")
        feeds = dict(zip("qkv", _normal(3, *shape), strict=True))
        yield "attention", f"{tokens} tokens", _in_ort({"original": model}, feeds, threads)


def _recurrent(threads: int, folder: Path) -> Iterator[Entry]:
    for kind, units, batch in product(("LSTM", "GRU"), UNITS, BATCHES):
        stock = {"original": sequence_models.save_recurrent(kind, units, folder / "layer.onnx")}
        if kind == "LSTM":  # ONNX Runtime has no GRU in int8
            stock["ort-int8"] = hosts.quantized(stock["original"])
        contestants = _in_ort(stock, {"x": _normal(STEPS, batch, units)}, threads)
        yield kind, f"{units} units, batch {batch}", contestants


def _encoder(model: Path, requests: list[Feeds], threads: int) -> dict[str, Contestant]:
    feeds, *others = requests
    peers = Calibrated(model, others, is_transformer=True)
    contestants = _in_ort({"original": model, "ort-int8": peers.ort_dynamic()}, feeds, threads)
    default = "bf16" if hosts.openvino_has_bf16() else "f32"
    contestants["openvino-int8"] = in_openvino(peers.openvino(), feeds, threads, default)
    if default == "bf16":
        contestants["openvino-bf16"] = in_openvino(model, feeds, threads, default)
    return contestants


def _encoders(threads: int, folder: Path) -> Iterator[Entry]:
    whisper = models.exported("whisper-base-encoder")
    yield "whisper", "30 seconds", _encoder(whisper, samples.whisper_requests(), threads)
    minilm = models.save_onnx(models.MINILM, folder / "minilm.onnx")
    requests = [
        models.encoder_feeds(ids)
        for ids in transformer_models.text(models.MINILM_REPOSITORY, 4, ENCODER_TOKENS)[:, None]
    ]
    yield "minilm", f"{ENCODER_TOKENS} tokens", _encoder(minilm, requests, threads)


def _prompt_then_token(session: ort.InferenceSession, ids: np.ndarray) -> list[Contestant]:
    """Both steps update one cache in place, as onnxruntime-genai has them do."""
    pasts, (logits, *presents) = session.get_inputs()[2:], session.get_outputs()
    buffers = [
        ort.OrtValue.ortvalue_from_numpy(np.zeros((1, heads, ids.size, depth), np.float32))
        for _, heads, _, depth in (each.shape for each in pasts)
    ]
    steps = []
    for start, end in ((0, ids.size - 1), (ids.size - 1, ids.size)):
        binding = session.io_binding()
        binding.bind_cpu_input("input_ids", ids[:, start:end])
        binding.bind_cpu_input("attention_mask", np.ones((1, end), np.int64))
        answer = np.empty((1, end - start, logits.shape[-1]), np.float32)
        binding.bind_ortvalue_output(logits.name, ort.OrtValue.ortvalue_from_numpy(answer))
        for past, present, buffer in zip(pasts, presents, buffers, strict=True):
            binding.bind_ortvalue_input(past.name, buffer)
            binding.bind_ortvalue_output(present.name, buffer)
        call = partial(_run_bound, session, binding, (buffers, answer))
        call()
        steps.append(Contestant(call, answer.copy()))
    return steps


def _run_bound(session: ort.InferenceSession, binding: ort.IOBinding, kept_alive: object) -> None:
    """A binding does not own the arrays that it points to."""
    session.run_with_iobinding(binding)


def _decoder(threads: int, folder: Path) -> Iterator[Entry]:
    model = cache.kept("smollm2-grouped.onnx", sequence_models.save_grouped_decoder)
    sessions = {
        mode: hosts.open_session(file, hosts.session_options(threads))
        for mode, file in {"original": model, "ort-int8": hosts.quantized(model)}.items()
    }
    sessions |= {mode: hosts.our_session(file, threads) for mode, file in _our_files(model).items()}
    ids = transformer_models.text(sequence_models.DECODER_REPOSITORY, 1, PROMPT + 1)
    steps = {mode: _prompt_then_token(session, ids) for mode, session in sessions.items()}
    yield "prompt", f"{PROMPT} tokens", {mode: each[0] for mode, each in steps.items()}
    yield "token", f"after {PROMPT} tokens", {mode: each[1] for mode, each in steps.items()}


def run(threads: int, folder: Path) -> Iterator[dict]:
    for entries in (_attention, _recurrent, _encoders, _decoder):
        for kind, size, contestants in entries(threads, folder):
            calls = {mode: each.call for mode, each in contestants.items()}
            expected = contestants["original"].answer
            yield {
                "kind": kind,
                "size": size,
                "seconds": race(calls, threads, 9, turn=0.01),
                "error": {
                    mode: error_in_norm(each.answer, expected) for mode, each in contestants.items()
                },
            }
