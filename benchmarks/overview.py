"""Speed against error for four kinds of model, in each of our modes and in the peers' own."""

from collections.abc import Iterator
from pathlib import Path

from benchmarks import conv_subjects, exports, hosts, models, transformer_models
from benchmarks.hosts import Feeds
from benchmarks.integer_models import error_in_norm
from benchmarks.timing import race
from kpgemm.shared.format import PRECISIONS

RANKER, ROWS = "Wide & Deep", 64
TOKENS, PROMPT = 128, 32

# A model, a request, and the model in ONNX Runtime's int8.
Subject = tuple[Path, Feeds, Path]


def _ranker(folder: Path) -> Subject:
    model = models.save_onnx(RANKER, folder / "ranker.onnx")
    return model, models.inputs(RANKER, ROWS), hosts.quantized(model)


def _encoder(folder: Path) -> Subject:
    model = models.save_onnx(models.MINILM, folder / "minilm.onnx")
    ids = transformer_models.text(models.MINILM_REPOSITORY, 1, TOKENS)
    feeds = models.encoder_feeds(ids)
    return model, feeds, hosts.quantized(model)


def _decoder(folder: Path) -> Subject:
    """One more token, on the cache that the original made from a real prompt."""
    model = models.exported(transformer_models.DECODER)
    ids = transformer_models.text(exports.PUBLISHED[transformer_models.DECODER][0], 1, PROMPT + 1)
    session = hosts.open_session(model, hosts.session_options(1))
    _, *cache = transformer_models.step(session, ids[:, :-1], transformer_models.no_cache(session))
    return model, transformer_models.step_feeds(session, ids[:, -1:], cache), hosts.quantized(model)


def _cnn(folder: Path) -> Subject:
    """ONNX Runtime's own advice for convolutions is static quantization, on other photos."""
    subject = conv_subjects.load("resnet18")
    return subject.model, subject.request, subject.peers.ort_static()


SUBJECTS = {
    f"{RANKER}, {ROWS} rows": _ranker,
    f"MiniLM, {TOKENS} tokens": _encoder,
    "SmolLM2-135M, one token": _decoder,
    "ResNet-18, one image": _cnn,
}


def measure(model: Path, feeds: Feeds, quantized: Path, threads: int) -> dict:
    stock = {"ort": model, "ort-twin": model, "ort-int8": quantized}
    sessions = {
        host: hosts.open_session(file, hosts.session_options(threads))
        for host, file in stock.items()
    }
    for precision in PRECISIONS:
        file = hosts.optimized(model, passes=["all"], precision=precision)
        sessions[precision] = hosts.our_session(file, threads)
    answers = {host: session.run(None, feeds)[0] for host, session in sessions.items()}
    calls = {host: hosts.bound_call(session, feeds) for host, session in sessions.items()}
    for precision in ("f32", *["bf16"] * hosts.openvino_has_bf16()):
        host = f"openvino-{precision}"
        calls[host] = hosts.openvino_call(model, feeds, threads, precision)
        answers[host] = next(iter(calls[host]().values())).copy()
    return {
        "seconds": race(calls, threads, 15, turn=0.01),
        "error": {host: error_in_norm(got, answers["ort"]) for host, got in answers.items()},
    }


def run(threads: int, folder: Path) -> Iterator[dict]:
    for name, subject in SUBJECTS.items():
        yield {"model": name, **measure(*subject(folder), threads)}
