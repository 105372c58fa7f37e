"""The Keras 3 CNN after `all`, in TensorFlow as installed."""

from collections.abc import Iterator
from pathlib import Path

import tensorflow as tf

import annc_opt
from benchmarks import convnets
from benchmarks.convnets import KERAS_CNN
from benchmarks.tensorflow_models import Served
from benchmarks.timing import race


def run(threads: int, folder: Path) -> Iterator[dict]:
    tf.config.threading.set_intra_op_parallelism_threads(threads)
    model = convnets.save(KERAS_CNN, folder / "original")
    annc_opt.optimize(model, folder / "all", passes=["all"])
    yield {"model": KERAS_CNN, **measure(model, folder / "all", threads)}


def measure(model: Path, optimized: Path, threads: int) -> dict:
    feeds = convnets.example(KERAS_CNN)
    calls = {
        "tensorflow": Served(model, threads).bind(feeds),
        "ours": Served(optimized, threads).bind(feeds),
    }
    expected, got = (call()[0] for call in calls.values())
    seconds = race(calls, threads, 21, turn=0.02, caller_works=False)
    return {"error": convnets.error(got, expected), "seconds": seconds}
