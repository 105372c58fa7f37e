"""The integer modes on whole models in ONNX Runtime, beside its own `quantize_dynamic`."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks import hosts, models, networks
from benchmarks.timing import race

PRECISIONS = ("f32", "int16", "int8")
ERROR_ROWS = 512  # of a ranker: the error of its one output says little


def error_in_norm(got: np.ndarray, expected: np.ndarray) -> float:
    return float(np.linalg.norm(got - expected) / np.linalg.norm(expected))


def run(threads: int, folder: Path) -> Iterator[dict]:
    for name in [*networks.RANKERS, *networks.MLPS, models.MINILM]:
        model = models.save_onnx(name, folder / "model.onnx")
        files = {"ort": model, "ort-int8": hosts.quantized(model)}
        sessions = {
            host: hosts.open_session(file, hosts.session_options(threads))
            for host, file in files.items()
        }
        for precision in PRECISIONS:
            packed = hosts.optimized(model, precision=precision)
            sessions[precision] = hosts.our_session(packed, threads)
        for size in models.sizes(name):
            feeds = models.inputs(name, size if name == models.MINILM else ERROR_ROWS)
            answers = {host: session.run(None, feeds)[0] for host, session in sessions.items()}
            feeds = models.inputs(name, size)
            calls = {host: hosts.bound_call(session, feeds) for host, session in sessions.items()}
            yield {
                "model": name,
                "size": size,
                "seconds": race(calls, threads, 11),
                "error": {host: error_in_norm(y, answers["ort"]) for host, y in answers.items()},
            }
