"""Whole convolutional networks after `all`, in ONNX Runtime beside OpenVINO."""

from collections.abc import Iterator
from pathlib import Path

from benchmarks import convnets, hosts, models
from benchmarks.timing import race


def run(threads: int, folder: Path) -> Iterator[dict]:
    for name in convnets.TORCH_MODELS:
        model = models.exported(name)
        yield {"model": name, **measure(name, model, hosts.optimized(model, ["all"]), threads)}


def measure(name: str, model: Path, optimized: Path, threads: int) -> dict:
    feeds = convnets.example(name)
    sessions = {
        "ort": hosts.open_session(model, hosts.session_options(threads)),
        "ours": hosts.our_session(optimized, threads),
    }
    expected, got = (session.run(None, feeds)[0] for session in sessions.values())
    calls = {host: hosts.bound_call(session, feeds) for host, session in sessions.items()}
    calls["openvino"] = hosts.openvino_call(model, feeds, threads)
    return {"error": convnets.error(got, expected), "seconds": race(calls, threads, 11, turn=0.02)}
