"""The demo's Keras 3 ranker, with string features, in TensorFlow as installed."""

from collections.abc import Iterator
from pathlib import Path

import annc_opt
from benchmarks.models import BATCHES
from benchmarks.tensorflow_models import Served
from benchmarks.timing import race
from examples import keras_ranker


def run(threads: int, folder: Path) -> Iterator[dict]:
    keras_ranker.export(folder / "variables")
    annc_opt.optimize(folder / "variables", folder / "ours")
    served = {name: Served(folder / name, threads) for name in ("variables", "ours")}
    for size in BATCHES:
        calls = {name: model.bind(keras_ranker.candidates(size)) for name, model in served.items()}
        yield {"size": size, "seconds": race(calls, threads, 21, turn=0.02)}
