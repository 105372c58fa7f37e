"""What surrounds the arithmetic: one Python call, loading a large model, and its memory."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack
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
# A process that imports only what serving needs, answers once, and waits to be measured.
WORKER = f"""
import sys, numpy, onnxruntime
_, host, model = sys.argv
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
if host == "ours":
    import kpgemm.onnxruntime
    kpgemm.onnxruntime.register(options)
if host == "ort-unpacked":
    options.add_session_config_entry("session.disable_prepacking", "1")
session = onnxruntime.InferenceSession(model, options)
session.run(None, {{"x": numpy.ones((1, {WIDTH}), "float32")}})
print("ready", flush=True)
sys.stdin.read()
"""


def _open(host: str, model: Path):
    if host == "ours":
        return hosts.our_session(model, 1)
    entries = {"disable_prepacking": "1"} if host == "ort-unpacked" else {}
    return hosts.open_session(model, hosts.session_options(1, **entries))


def _proportional_bytes(process: int) -> int:
    """Resident memory, with each shared page divided among those who map it."""
    lines = Path(f"/proc/{process}/smaps_rollup").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith("Pss:"))


def _workers_memory(host: str, model: Path) -> int:
    command = [sys.executable, "-P", "-c", WORKER, host, str(model)]
    with ExitStack() as stack:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        workers = [stack.enter_context(subprocess.Popen(command, **pipes)) for _ in range(WORKERS)]
        if not all(worker.stdout.readline() for worker in workers):
            raise RuntimeError(f"a worker could not serve {model}")
        return sum(_proportional_bytes(worker.pid) for worker in workers)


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
