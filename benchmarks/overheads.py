"""What surrounds the arithmetic: one Python call, loading a large model, and its memory."""

import multiprocessing
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper

import kpgemm
from benchmarks import hosts
from benchmarks.builders import OnnxBuilder
from benchmarks.models import save_graph
from benchmarks.timing import race

WIDTH, LAYERS, WORKERS = 2048, 24, 4  # 403 MB


def _open(host: str, model: Path):
    if host == "ours":
        return hosts.our_session(model, 1)
    entries = {"disable_prepacking": "1"} if host == "ort-unpacked" else {}
    return hosts.open_session(model, hosts.session_options(1, **entries))


def _serve(host: str, model: Path, barrier) -> None:
    session = _open(host, model)
    session.run(None, {"x": np.ones((1, WIDTH), np.float32)})
    barrier.wait()
    barrier.wait()


def _proportional_bytes(process: int) -> int:
    """Resident memory, with each shared page divided among those who map it."""
    lines = Path(f"/proc/{process}/smaps_rollup").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith("Pss:"))


def _workers_memory(host: str, model: Path) -> int:
    context = multiprocessing.get_context("spawn")
    barrier = context.Barrier(WORKERS + 1, timeout=120)
    workers = [context.Process(target=_serve, args=(host, model, barrier)) for _ in range(WORKERS)]
    for worker in workers:
        worker.start()
    barrier.wait()
    total = sum(_proportional_bytes(worker.pid) for worker in workers)
    barrier.wait()
    for worker in workers:
        worker.join()
    return total


def _large_model(path: Path) -> Path:
    """With external data, which is how stock ONNX Runtime loads fastest."""
    builder, y = OnnxBuilder(use_gemm=False), "x"
    for _ in range(LAYERS):
        y = builder.dense(y, WIDTH, WIDTH, "relu")
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, ["m", WIDTH])
    model = onnx.load(save_graph(builder, [x], [y], path))
    onnx.save(model, path, save_as_external_data=True, location=f"{path.name}.data")
    return path


def run(threads: int, folder: Path) -> Iterator[dict]:
    x, w = np.ones((1, 8), np.float32), np.ones((8, 8), np.float32)
    calls = {
        "ours": partial(kpgemm.matmul, x, kpgemm.pack_rhs(w)),
        "numpy": partial(np.matmul, x, w),
    }
    yield {"what": "call", "seconds": race(calls, rounds=21)}

    model = _large_model(folder / "large.onnx")
    files = {
        "ort": model,
        "ort-unpacked": model,
        "ort-saved": hosts.save_prepacked(model, threads),
        "ours": hosts.optimized(model),
    }
    yield {
        "what": "load",
        "seconds": race({host: partial(_open, host, file) for host, file in files.items()}),
        "bytes": {host: _workers_memory(host, file) for host, file in files.items()},
    }
