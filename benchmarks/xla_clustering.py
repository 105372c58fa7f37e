"""Under XLA's auto-jit: keep tagged calls out of clusters, as annc-opt does, or cluster them?

annc-opt build-xla && python benchmarks/xla_clustering.py [THREADS]
"""

import itertools
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

os.environ.update(
    ANNC_FLAGS="--layout-matmul",
    TF_XLA_FLAGS="--tf_xla_auto_jit=2 --tf_xla_cpu_global_jit",
    TF_CPP_MIN_LOG_LEVEL="3",
)

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel
from tensorflow.python.eager.context import collect_graphs

import annc_opt
from annc_opt.doctor.trial import try_host

# Widths, and whether each layer is normalized, which gives XLA something to fuse between products.
MODELS = {
    "small": ((64, 128, 64, 32, 1), False),
    "wide": ((256, 1024, 512, 256, 1), False),
    "small, normalized": ((64, 128, 64, 32, 1), True),
    "wide, normalized": ((256, 1024, 512, 256, 1), True),
}
BATCHES = (1, 32, 512)
ROUNDS, TURN_SECONDS = 9, 0.03


def export(widths: tuple[int, ...], normalized: bool, path: Path) -> None:
    model = tf.Module()
    model.layers = [
        (tf.Variable(tf.random.normal((k, n), stddev=k**-0.5)), tf.Variable(tf.random.normal((n,))))
        for k, n in itertools.pairwise(widths)
    ]

    def serve(x: tf.Tensor) -> tf.Tensor:
        for weight, bias in model.layers:
            if normalized:
                mean, variance = tf.nn.moments(x, [1], keepdims=True)
                x = (x - mean) * tf.math.rsqrt(variance + 1e-5)
            x = tf.nn.relu(tf.nn.bias_add(x @ weight, bias))
        return x

    model.serve = tf.function(serve, [tf.TensorSpec((None, widths[0]))], autograph=False)
    tf.saved_model.save(model, str(path))


def copy_for_clustering(source: Path, path: Path) -> None:
    shutil.copytree(source, path, ignore=shutil.ignore_patterns("fingerprint.pb"))
    model = SavedModel.FromString((path / "saved_model.pb").read_bytes())
    for function in model.meta_graphs[0].graph_def.library.function:
        for node in function.node_def:
            node.attr.pop("_XlaCompile", None)
    (path / "saved_model.pb").write_bytes(model.SerializeToString())


def placement(function: Callable[[Any], Any], x: tf.Tensor) -> str:
    """What TensorFlow really did, so that the two ways are known to differ."""
    with collect_graphs(optimized=True) as graphs:
        function(x)
    nodes = [node for graph in graphs for node in graph.node]
    clusters = sum(node.op == "_XlaRun" for node in nodes)
    return f"{clusters} clusters, {sum('_annc_spec' in node.attr for node in nodes)} calls outside"


def turn(function: Callable[[Any], Any], x: tf.Tensor) -> float:
    times = [time.perf_counter()]
    while times[-1] - times[0] < TURN_SECONDS or len(times) < 4:
        function(x)
        times.append(time.perf_counter())
    return float(np.median(np.diff(times)))


def compare(name: str, folder: Path) -> list[np.ndarray]:
    """Prints the times of one model, and gives each batch size's speed-ups."""
    widths, normalized = MODELS[name]
    paths = [folder / name / way for way in ("original", "kept out", "clustered")]
    export(widths, normalized, paths[0])
    annc_opt.optimize(paths[0], paths[1])
    copy_for_clustering(paths[1], paths[2])
    models = [tf.saved_model.load(str(path)) for path in paths]
    functions = [model.serve.concrete_functions[0] for model in models]
    for path, function in zip(paths, functions, strict=True):
        print(f"{name}, {path.name}: {placement(function, tf.ones((1, widths[0])))}")

    speedups = []
    for batch in BATCHES:
        x = tf.random.normal((batch, widths[0]))
        # Auto-jit compiles a shape only once it has come several times.
        for function in functions * 4:
            np.testing.assert_allclose(function(x), functions[0](x), atol=1e-4)
        rounds = [[turn(function, x) for function in functions] for _ in range(ROUNDS)]
        seconds = np.median(rounds, axis=0)
        columns = (f"{path.name} {t * 1e6:7.0f} µs" for path, t in zip(paths, seconds, strict=True))
        print(f"  batch {batch:3}:", ", ".join(columns))
        speedups.append(seconds[0] / seconds[1:])
    return speedups


def main(threads: int) -> None:
    if not try_host("xla").reached:
        sys.exit("XLA does not reach KPGEMM: run `annc-opt build-xla`")
    tf.config.threading.set_intra_op_parallelism_threads(threads)
    tf.config.threading.set_inter_op_parallelism_threads(threads)
    with tempfile.TemporaryDirectory() as folder:
        speedups = [speedup for name in MODELS for speedup in compare(name, Path(folder))]
    for way, column in zip(("kept out", "clustered"), np.transpose(speedups), strict=True):
        mean = np.exp(np.log(column).mean())
        print(f"{way}: {mean:.2f}× the original (geometric mean), {column.min():.2f}× at worst")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 1)
