"""Everything that must hold for any optimized TensorFlow model."""

import itertools
import os
import pickle
import subprocess
import sys
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tensorflow as tf
from support import ROUTED, parse_trace, pipeline, tree
from tensorflow.python.saved_model import loader_impl
from tf_models import serving

from annc_opt import passes
from annc_opt.findings import Product, Skip, Tagged
from annc_opt.formats.tensorflow import load


class Worker:
    """One TensorFlow process, by default with the flag on."""

    def __init__(self, log, variables=ROUTED):
        with log.open("wb") as stderr:
            self._process = subprocess.Popen(
                [sys.executable, "-P", serving.__file__],
                env={**os.environ, **variables},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=stderr,
            )
        self._log = log.open(errors="replace")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.communicate()
        self._log.close()

    def run(self, path, loader):
        """The outputs, and the KPGEMM calls made."""
        pickle.dump((str(path), loader), self._process.stdin)
        self._process.stdin.flush()
        reply = pickle.load(self._process.stdout)
        trace = self._log.read()
        assert isinstance(reply, dict), reply
        return reply, parse_trace(trace)


@dataclass
class Result:
    path: Path
    findings: list
    stored: list
    plain: Path | None = None  # the result of unpacking

    @property
    def products(self):
        return [each for each in self.findings if isinstance(each, Product)]

    @property
    def reasons(self):
        return [each.reason for each in self.findings if isinstance(each, Skip)]

    @property
    def copies(self):
        return [each.copy_reason for each in self.stored if each.copy_reason]

    @property
    def fused(self):
        """For each product, words like "bias+relu"."""
        parts = (
            (p.bias and "bias", p.residual and "residual", p.activation) for p in self.products
        )
        return ["+".join(filter(None, each)) for each in parts]


def optimize(source, target, **options):
    return Result(target, *pipeline.optimize(source, target, **options))


def unpack(source, target):
    model = load(source)
    model.unpack()
    model.save(target, lambda *_: None)
    assert not any(isinstance(each, Tagged) for each in passes.match(load(target)).findings)
    return target


def content(path):
    return tree(path) if path.is_dir() else {"": path.read_bytes()}


def size(path):
    return sum(map(len, content(path).values()))


def graphs(path):
    if path.is_dir():
        return [meta.graph_def for meta in loader_impl.parse_saved_model(str(path)).meta_graphs]
    return [serving.read_graph(path)]


def nodes(path):
    """Of the main graphs and of every function."""
    for graph in graphs(path):
        yield from graph.node
        for function in graph.library.function:
            yield from function.node_def


def variables(path):
    if not (path / "variables/variables.index").exists():
        return {}
    reader = tf.train.load_checkpoint(str(path / "variables/variables"))
    types = reader.get_variable_to_dtype_map()
    return {key: reader.get_tensor(key) for key, dtype in types.items() if dtype.is_floating}


def weights(path):
    """Each stored floating-point tensor, bit for bit, and how often it is stored."""
    consts = [node.attr["value"].tensor for node in nodes(path) if node.op == "Const"]
    arrays = [tf.make_ndarray(each) for each in consts if tf.as_dtype(each.dtype).is_floating]
    arrays += variables(path).values()
    return Counter((a.dtype.name, a.shape, a.tobytes()) for a in arrays if np.ndim(a))


def assert_same(got, expected, tolerance=1e-5):
    assert got.keys() == expected.keys()
    assert expected
    for key, value in expected.items():
        assert got[key].shape == value.shape, key
        atol = tolerance * max(np.abs(value).max(initial=0), 1e-30)
        np.testing.assert_allclose(got[key], value, rtol=0, atol=atol, err_msg=str(key))


class Checker:
    def __init__(self, worker, folder):
        self._worker = worker
        self._folder = folder
        self._numbers = itertools.count()

    def path(self, like=None):
        """One that does not exist yet."""
        return self._folder / f"{next(self._numbers)}{like.suffix if like else ''}"

    def __call__(self, source, *, calls, restores=True, tolerance=1e-5, loaders=None, **options):
        """`calls` counts KPGEMM's products in one run of every signature.

        Unless `restores` is false, unpacking must give back exactly the stored tensors.
        """
        before = content(source)
        result = optimize(source, self.path(source), **options)
        assert content(source) == before
        loaders = loaders or (("objects", "session") if source.is_dir() else ("frozen",))
        expected = serving.run(source, loaders[0])
        for loader in loaders:
            self.answers(result.path, loader, expected, calls, tolerance)

        again = optimize(source, self.path(source), **options)
        assert content(again.path) == content(result.path)
        twice = optimize(result.path, self.path(source), **options)
        assert content(twice.path) == content(result.path)
        if not result.products:
            assert content(result.path) == before
            return result

        result.plain = unpack(result.path, self.path(source))
        assert not any("_grappler_do_not_remove" in node.attr for node in nodes(result.plain))
        assert_same(serving.run(result.plain, loaders[-1]), expected, tolerance)
        if restores:
            assert weights(result.plain) == weights(source)
        return result

    def answers(self, path, loader, expected, calls, tolerance=1e-5):
        """Flag off, then on. `calls` may be None where it depends on the input."""
        assert_same(serving.run(path, loader), expected, tolerance)
        routed, trace = self._worker.run(path, loader)
        assert_same(routed, expected, tolerance)
        assert len(trace) == calls * len(serving.BATCHES) if calls is not None else trace
        return trace
