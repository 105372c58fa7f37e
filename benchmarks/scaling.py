"""How annc-opt's time and memory grow with a model's nodes and bytes.

    python benchmarks/scaling.py [--formats onnx savedmodel graphdef] [--json FILE]

Models are built in the temporary folder, one at a time; the largest needs 6 GB there.
"""

from __future__ import annotations

import argparse
import hashlib
import json
import multiprocessing
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from rich.console import Console
from rich.table import Table


class Case(NamedTuple):
    """A chain of square dense layers."""

    name: str
    width: int
    layers: int = 0
    nodes: int = 0  # instead of layers, since formats differ in their nodes for a layer


CASES = (
    Case("baseline", 8, layers=1),
    Case("one 4096×4096 weight", 4096, layers=1),
    Case("2,000 nodes", 8, nodes=2_000),
    Case("20,000 nodes", 8, nodes=20_000),
    Case("0.3 GB", 4096, layers=5),
    Case("3 GB", 4096, layers=45),
)


def _weight(width: int, layer: int) -> NDArray[np.float32]:
    return np.random.default_rng(layer).random((width, width), np.float32)


def build_onnx(folder: Path, case: Case) -> None:
    import onnx
    from onnx import TensorProto, helper, numpy_helper

    layers, nodes, tensors = case.layers or case.nodes // 3, [], []
    with (folder / "weights").open("wb") as data:
        for i in range(layers):
            values = _weight(case.width, i)
            tensor = TensorProto(name=f"w{i}", dims=values.shape, data_type=TensorProto.FLOAT)
            tensor.data_location = TensorProto.EXTERNAL
            place = {"location": "weights", "offset": data.tell(), "length": values.nbytes}
            for key, value in place.items():
                tensor.external_data.add(key=key, value=str(value))
            values.tofile(data)
            tensors += [tensor, numpy_helper.from_array(values[0], f"b{i}")]
            nodes += [
                helper.make_node("MatMul", [f"x{i}", f"w{i}"], [f"product{i}"]),
                helper.make_node("Add", [f"product{i}", f"b{i}"], [f"sum{i}"]),
                helper.make_node("Relu", [f"sum{i}"], [f"x{i + 1}"]),
            ]
    x, y = (
        helper.make_tensor_value_info(f"x{i}", TensorProto.FLOAT, ["batch", case.width])
        for i in (0, layers)
    )
    graph = helper.make_graph(nodes, "chain", [x], [y], tensors)
    opsets = [helper.make_opsetid("", 17)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), folder / "model.onnx")


def build_savedmodel(folder: Path, case: Case) -> None:
    import tensorflow as tf

    # A layer is two reads, MatMul, BiasAdd and Relu; its save and restore ops come on top.
    weights = (_weight(case.width, i) for i in range(case.layers or case.nodes // 5))
    root = tf.Module()
    root.layers = [(tf.Variable(values), tf.Variable(values[0])) for values in weights]

    def serve(x: tf.Tensor) -> tf.Tensor:
        for kernel, bias in root.layers:
            x = tf.nn.relu(tf.nn.bias_add(x @ kernel, bias))
        return x

    signature = [tf.TensorSpec([None, case.width])]
    root.serve = tf.function(serve, input_signature=signature, autograph=False)
    tf.saved_model.save(root, str(folder))


def build_graphdef(folder: Path, case: Case) -> None:
    import tensorflow as tf

    # A layer is two constants, MatMul, BiasAdd and Relu.
    with tf.Graph().as_default() as graph:
        x = tf.compat.v1.placeholder(tf.float32, [None, case.width])
        for layer in range(case.layers or case.nodes // 5):
            values = _weight(case.width, layer)
            x = tf.nn.relu(tf.nn.bias_add(x @ values, values[0]))
    (folder / "model.pb").write_bytes(graph.as_graph_def().SerializeToString())


BUILDERS: dict[str, Callable[[Path, Case], None]] = {
    "onnx": build_onnx,
    "savedmodel": build_savedmodel,
    "graphdef": build_graphdef,
}
IMPOSSIBLE = {("graphdef", "3 GB")}
ROUNDS = 9


def measure(kind: str, case: Case) -> dict[str, str | float]:
    with tempfile.TemporaryDirectory() as scratch:
        model, output = Path(scratch, "model"), Path(scratch, "output")
        model.mkdir()
        # A child inherits its parent's peak memory, so the parent must stay small.
        context = multiprocessing.get_context("spawn")
        builder = context.Process(target=BUILDERS[kind], args=(model, case))
        builder.start()
        builder.join()

        command = [sys.executable, "-m", "annc_opt", "-I", str(model), "-O", str(output)]
        start = time.perf_counter()
        process = subprocess.Popen([*command, "layout_matmul", "--json"], stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        if status:
            sys.exit(f"annc-opt failed on {kind}, {case.name}")
        report = json.loads((output / "annc-report.json").read_bytes())
    return {
        "format": kind,
        "case": case.name,
        "packed": report["summary"]["packed"],
        "cpu_seconds": usage.ru_utime + usage.ru_stime,
        "wall_seconds": seconds,
        "peak_megabytes": round(usage.ru_maxrss * 1024 / 1e6),
    }


def weight_cost(kind: str) -> tuple[float, float]:
    """The seconds that one 4096×4096 weight adds, and those that its SHA-256 alone takes.

    That is less than a process's start varies, so both models take turns in this one.
    """
    import annc_opt

    def seconds(action: Callable[..., object], *arguments: object) -> float:
        start = time.perf_counter()
        action(*arguments)
        return time.perf_counter() - start

    added, hashing, values = [], [], _weight(CASES[1].width, 0)
    with tempfile.TemporaryDirectory() as scratch:
        models = [Path(scratch, name) for name in ("small", "large")]
        for model, case in zip(models, CASES, strict=False):
            model.mkdir()
            BUILDERS[kind](model, case)
        for _ in range(ROUNDS):
            small, large = (seconds(annc_opt.optimize, m, f"{m}-output") for m in models)
            added.append(large - small)
            hashing.append(seconds(hashlib.sha256, values))
            for model in models:
                shutil.rmtree(f"{model}-output")
    return statistics.median(added), statistics.median(hashing)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--formats", nargs="+", choices=BUILDERS, default=list(BUILDERS))
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    options = parser.parse_args()
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

    trials = [(kind, case) for kind in options.formats for case in CASES]
    results = [measure(kind, case) for kind, case in trials if (kind, case.name) not in IMPOSSIBLE]
    table = Table("Format", "Case", "Packed", "CPU s", "Wall s", "Peak MB")
    for result in results:
        table.add_row(*(f"{v:.2f}" if isinstance(v, float) else str(v) for v in result.values()))
    Console().print(table)
    for kind in options.formats:
        added, hashing = weight_cost(kind)
        print(f"{kind}: a 4096×4096 weight adds {added:.2f} s; its SHA-256 takes {hashing:.2f} s")
    if options.json:
        options.json.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
