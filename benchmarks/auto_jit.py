"""MLPs under XLA's auto-jit, which fuses the original but not across our calls."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.eager.context import collect_graphs

import annc_opt
from benchmarks.timing import race

# Widths, and whether each layer is normalized, which gives XLA something to fuse between products.
MODELS = {
    "small": ((64, 128, 64, 32, 1), False),
    "wide": ((256, 1024, 512, 256, 1), False),
    "small, normalized": ((64, 128, 64, 32, 1), True),
    "wide, normalized": ((256, 1024, 512, 256, 1), True),
}
BATCHES = (1, 32, 512)
PASSES = ("all", "layout_matmul")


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


def placed_nodes(function: Callable[[Any], Any], x: tf.Tensor) -> list:
    with collect_graphs(optimized=True) as graphs:
        function(x)
    return [node for graph in graphs for node in graph.node]


def compare(name: str, folder: Path) -> Iterator[dict]:
    widths, normalized = MODELS[name]
    paths = {way: folder / name / way for way in ("original", *PASSES)}
    export(widths, normalized, paths["original"])
    for passes in PASSES:
        annc_opt.optimize(paths["original"], paths[passes], passes=[passes])
    models = {way: tf.saved_model.load(str(path)) for way, path in paths.items()}
    functions = {way: model.serve.concrete_functions[0] for way, model in models.items()}
    original, *ours = (placed_nodes(f, tf.ones((1, widths[0]))) for f in functions.values())
    if not any(node.op == "_XlaRun" for node in original):
        raise RuntimeError(f"auto-jit did not cluster {name}")
    if not all(any("_annc_spec" in node.attr for node in nodes) for nodes in ours):
        raise RuntimeError(f"no tagged call of {name} reached the executor")

    for batch in BATCHES:
        x = tf.random.normal((batch, widths[0]))
        # Auto-jit compiles a shape only once it has come several times.
        for function in [*functions.values()] * 4:
            np.testing.assert_allclose(function(x), functions["original"](x), atol=1e-4)
        calls = {way: partial(function, x) for way, function in functions.items()}
        yield {"model": name, "size": batch, "seconds": race(calls, turn=0.03)}


def run(threads: int, folder: Path) -> Iterator[dict]:
    tf.config.threading.set_intra_op_parallelism_threads(threads)
    tf.config.threading.set_inter_op_parallelism_threads(threads)
    for name in MODELS:
        yield from compare(name, folder)
