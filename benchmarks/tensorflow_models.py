"""Whole models in TensorFlow, after `all`. A process has one oneDNN setting and thread count."""

import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf.config_pb2 import CallableOptions
from tensorflow.python.util import _pywrap_util_port

import annc_opt
from benchmarks import models, networks
from benchmarks.timing import race

FORMS = {"variables": {}, "frozen": {"frozen": True}, "xla": {"xla": True}}


class Served:
    """A SavedModel run as TF Serving runs it: a session, with next to no Python in the call."""

    def __init__(self, path: Path, threads: int) -> None:
        config = tf.compat.v1.ConfigProto(
            intra_op_parallelism_threads=threads, inter_op_parallelism_threads=-1
        )
        self.session = tf.compat.v1.Session(graph=tf.Graph(), config=config)
        with self.session.graph.as_default():
            loaded = tf.compat.v1.saved_model.load(self.session, ["serve"], str(path))
        self.signature = loaded.signature_def["serving_default"]

    def bind(self, feeds: dict[str, np.ndarray]) -> partial:
        options = CallableOptions(
            feed=[self.signature.inputs[key].name for key in feeds],
            fetch=[output.name for output in self.signature.outputs.values()],
        )
        return partial(self.session._make_callable_from_options(options), *feeds.values())


def run(threads: int, folder: Path) -> Iterator[dict]:
    tf.config.threading.set_intra_op_parallelism_threads(threads)
    for name in networks.NETWORKS:
        served = {}
        # BERT-base would take minutes to save, optimize and compile in every form.
        forms = FORMS if name in networks.RANKERS | networks.MLPS else {"variables": {}}
        for form, how in forms.items():
            original = models.save_tensorflow(name, folder / "original", **how)
            annc_opt.optimize(original, folder / "packed", passes=["all"])
            served[form] = Served(original, threads)
            served[f"ours-{form}"] = Served(folder / "packed", threads)
            if form == "variables":
                served["twin"] = Served(original, threads)
            shutil.rmtree(original)
            shutil.rmtree(folder / "packed")
        for size in models.sizes(name):
            feeds = models.inputs(name, size)
            calls = {form: model.bind(feeds) for form, model in served.items()}
            (expected,) = calls["variables"]()
            for call in calls.values():
                np.testing.assert_allclose(call()[0], expected, atol=1e-5 * abs(expected).max())
            yield {
                "model": name,
                "size": size,
                "onednn": _pywrap_util_port.IsMklEnabled(),
                "seconds": race(calls, threads, 11, turn=0.01, caller_works=False),
            }
        for model in served.values():
            model.session.close()
