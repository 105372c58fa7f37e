"""Single products against OpenBLAS, ONNX Runtime and OpenVINO."""

import itertools
import math
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
from onnx import TensorProto, helper

import kpgemm
from benchmarks import hosts
from benchmarks.builders import OnnxBuilder
from benchmarks.machine import Roofline
from benchmarks.models import save_graph
from benchmarks.timing import Call, race
from kpgemm.shared.runtime import cache_sizes

WEIGHTS = ((64, 64), (256, 256), (512, 1), (333, 1001), (768, 768), (1536, 384), (4096, 4096))
ROWS = (1, 8, 19, 32, 128, 512)
# A left constant is rare in models, so it gets a part of the grid.
LEFT_WEIGHTS, LEFT_ROWS = ((64, 64), (333, 1001), (768, 768)), (1, 8, 19, 128)
MOST_COPIES = 128
# One call does at most about this many multiply-adds, which bounds the benchmark's time.
MOST_WORK = 2 << 30


def _copies(k: int, n: int, evicted: bool) -> int:
    """Evicted weights are copies used in turn, as a model's layers are. Tiny warm ones get a few
    copies too, within a quarter of L2, so that a host's cost for one call is spread thin."""
    _, l2, l3 = cache_sizes()
    wanted = math.ceil(2 * l3 / (4 * k * n)) if evicted else l2 // 4 // (4 * k * n)
    return min(max(wanted, 1), MOST_COPIES)


def _graph(weights: list[np.ndarray], left: bool, path: Path) -> Path:
    """Every product has an input of its own, or a host could merge them into one."""
    builder, graph_inputs, outputs = OnnxBuilder(use_gemm=False), [], []
    for index, w in enumerate(weights):
        shape = [w.shape[1], "m"] if left else ["m", w.shape[0]]
        graph_inputs.append(helper.make_tensor_value_info(f"x{index}", TensorProto.FLOAT, shape))
        operands = (w, f"x{index}") if left else (f"x{index}", w)
        outputs.append(builder.op("MatMul", *operands))
    return save_graph(builder, graph_inputs, outputs, path)


class Hosted:
    """The products as one ONNX graph, in every host."""

    def __init__(self, weights: list[np.ndarray], left: bool, path: Path, threads: int) -> None:
        self.model, self.count, self.threads = _graph(weights, left, path), len(weights), threads
        self.sessions = hosts.stock_sessions(self.model, threads)
        self.sessions["ours-ort"] = hosts.our_session(hosts.optimized(self.model), threads)

    def calls(self, x: np.ndarray) -> dict[str, Call]:
        feeds = {f"x{index}": x for index in range(self.count)}
        calls = {name: hosts.bound_call(session, feeds) for name, session in self.sessions.items()}
        return {**calls, "openvino": hosts.openvino_call(self.model, feeds, self.threads)}


def in_turn(multiply: Call, x: np.ndarray, weights: list, left: bool, out: np.ndarray) -> Call:
    operands = [(w, x) if left else (x, w) for w in weights]

    def call() -> None:
        for a, b in operands:
            multiply(a, b, out=out)

    return call


def _cases(left: bool, k: int, n: int, evicted: bool, threads: int, folder: Path) -> Iterator[dict]:
    random = np.random.default_rng(k + n)
    count = _copies(k, n, evicted)
    weights = [random.standard_normal((n, k) if left else (k, n), np.float32) for _ in range(count)]
    packers = {"ours": kpgemm.pack_lhs if left else kpgemm.pack_rhs}
    if not left:
        packers["ours-kn16"] = partial(kpgemm.pack_rhs, panel=16)
    packed = {name: list(map(pack, weights)) for name, pack in packers.items()}
    hosted = Hosted(weights, left, folder / "products.onnx", threads)
    for m in LEFT_ROWS if left else ROWS:
        if evicted and count > 1 and count * m * k * n > 2 * MOST_WORK:
            continue
        x = random.standard_normal((k, m) if left else (m, k), np.float32)
        out = np.empty((n, m) if left else (m, n), np.float32)
        calls = {name: in_turn(kpgemm.matmul, x, ws, left, out) for name, ws in packed.items()}
        calls["openblas"] = in_turn(np.matmul, x, weights, left, out)
        yield {"m": m, "copies": count, "seconds": race(calls | hosted.calls(x), threads)}


def run(threads: int, folder: Path) -> Iterator[dict]:
    one = np.ones((1, 1), np.float32)
    empty_calls = Hosted([one], False, folder / "empty.onnx", threads).calls(one)
    cases, empty_races = [], []
    for left, evicted in itertools.product((False, True), repeat=2):
        for k, n in LEFT_WEIGHTS if left else WEIGHTS:
            if not evicted and 4 * k * n > cache_sizes()[2]:
                continue  # it cannot be warm
            empty_races.append(race(empty_calls, threads))
            for case in _cases(left, k, n, evicted, threads, folder):
                cases.append({"k": k, "n": n, "left": left, "evicted": evicted, **case})

    # What a host takes for a call with next to no work is not the product's, and is taken off.
    overhead = {name: min(seconds[name] for seconds in empty_races) for name in empty_calls}
    roofline = Roofline()
    for case in cases:
        m, k, n, copies = case["m"], case["k"], case["n"], case["copies"]
        case["seconds"] = {
            name: (seconds - overhead.get(name, 0)) / copies
            for name, seconds in case["seconds"].items()
        }
        yield case | roofline.limits(m, k, n, footprint=4 * k * n * copies)
