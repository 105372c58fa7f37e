"""Rankers as SavedModels in int8, beside their originals."""

from collections.abc import Iterator
from pathlib import Path

import tensorflow as tf

import annc_opt
from benchmarks import models, networks
from benchmarks.integer_models import ERROR_ROWS, error_in_norm
from benchmarks.tensorflow_models import Served
from benchmarks.timing import race

BATCHES = (8, 32, 128, 512)


def run(threads: int, folder: Path) -> Iterator[dict]:
    tf.config.threading.set_intra_op_parallelism_threads(threads)
    for index, name in enumerate(networks.RANKERS):
        original = models.save_tensorflow(name, folder / str(index))
        annc_opt.optimize(original, folder / "packed", precision="int8")
        served = {
            "tensorflow": Served(original, threads),
            "int8": Served(folder / "packed", threads),
        }
        expected, got = (
            each.bind(models.inputs(name, ERROR_ROWS))()[0] for each in served.values()
        )
        for size in BATCHES:
            calls = {host: each.bind(models.inputs(name, size)) for host, each in served.items()}
            yield {
                "model": name,
                "size": size,
                "seconds": race(calls, threads, 9, turn=0.01, caller_works=False),
                "error": {"int8": error_in_norm(got, expected)},
            }
        for each in served.values():
            each.session.close()
