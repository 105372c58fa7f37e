"""Whole models after `all`, in ONNX Runtime and OpenVINO."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks import hosts, models, networks
from benchmarks.timing import race


def run(threads: int, folder: Path) -> Iterator[dict]:
    for name in [*networks.RANKERS, *networks.MLPS, models.MINILM]:
        model = models.save_onnx(name, folder / "model.onnx")
        sessions = hosts.stock_sessions(model, threads)
        if sessions:
            sessions["ort-twin"] = hosts.open_session(model, hosts.session_options(threads))
        sessions["ours"] = hosts.our_session(hosts.optimized(model, ["all"]), threads)
        for size in models.sizes(name):
            feeds = models.inputs(name, size)
            answers = [session.run(None, feeds)[0] for session in sessions.values()]
            np.testing.assert_allclose(answers[-1], answers[0], atol=1e-5 * abs(answers[0]).max())
            calls = {host: hosts.bound_call(session, feeds) for host, session in sessions.items()}
            calls["openvino"] = hosts.openvino_call(model, feeds, threads)
            yield {"model": name, "size": size, "seconds": race(calls, threads, 11, turn=0.01)}
