"""Runs models as their users do. As a script, it is the worker that has ANNC_FLAGS set."""

import os
import pickle
import sys
import traceback
from pathlib import Path

import numpy as np
import tensorflow as tf
from google.protobuf import text_format
from tensorflow.python.saved_model import loader_impl

v1 = tf.compat.v1

# Odd and even, so that a boolean input takes both values.
BATCHES = (1, 6)


def read_graph(path):
    if path.suffix == ".pbtxt":
        return text_format.Parse(path.read_text(encoding="utf-8-sig"), v1.GraphDef())
    return v1.GraphDef.FromString(path.read_bytes())


def make_input(name, dtype, shape, batch):
    dtype = tf.as_dtype(dtype)
    shape = [batch if size is None else size for size in tf.TensorShape(shape).as_list()]
    rng = np.random.default_rng([batch, *name.encode()])
    if dtype == tf.string:
        return rng.choice(["red", "green", "blue", "unseen"], shape).astype(object)
    if dtype == tf.bool:
        return np.full(shape, batch % 2 == 1)
    if dtype.is_integer:
        return np.full(shape, batch % 3, dtype.as_numpy_dtype)
    return rng.standard_normal(shape).astype(dtype.as_numpy_dtype)


def run(path, loader):
    """Every output of every signature at each batch size, by a name that says which."""
    return dict(LOADERS[loader](Path(path)))


def _frozen(path):
    """The inputs are the placeholders, and the outputs are the nodes named out…"""
    graph = read_graph(path)
    outputs = [f"{n.name}:0" for n in graph.node if n.name.startswith("out") and "/" not in n.name]
    with v1.Session(graph=tf.Graph()) as session:
        tf.import_graph_def(graph, name="")
        for batch in BATCHES:
            feeds = {
                f"{n.name}:0": make_input(
                    n.name, n.attr["dtype"].type, n.attr["shape"].shape, batch
                )
                for n in graph.node
                if n.op == "Placeholder" and not n.name.startswith("unused_")
            }
            for name, value in session.run({name: name for name in outputs}, feeds).items():
                yield (name, batch), value


def _signatures(path):
    for meta in loader_impl.parse_saved_model(str(path)).meta_graphs:
        signatures = {k: v for k, v in meta.signature_def.items() if not k.startswith("__")}
        yield list(meta.meta_info_def.tags), signatures


def _feeds(signature, batch):
    inputs = signature.inputs.items()
    return {key: make_input(key, info.dtype, info.tensor_shape, batch) for key, info in inputs}


def _session(path):
    for tags, signatures in _signatures(path):
        with v1.Session(graph=tf.Graph()) as session:
            v1.saved_model.load(session, tags, str(path))
            for name, signature in sorted(signatures.items()):
                fetches = {key: info.name for key, info in signature.outputs.items()}
                for batch in BATCHES:
                    feeds = {
                        signature.inputs[k].name: x for k, x in _feeds(signature, batch).items()
                    }
                    for key, value in session.run(fetches, feeds).items():
                        yield (*tags, name, key, batch), value


def _objects(path):
    for tags, signatures in _signatures(path):
        model = tf.saved_model.load(str(path), tags=tags)
        for name, signature in sorted(signatures.items()):
            for batch in BATCHES:
                feeds = {key: tf.constant(x) for key, x in _feeds(signature, batch).items()}
                for key, value in model.signatures[name](**feeds).items():
                    yield (*tags, name, key, batch), value.numpy()


def open_graph(path, optimizes=True):
    """A function from a request to the outputs of a GraphDef, and the session to close."""
    config = v1.ConfigProto()
    config.graph_options.rewrite_options.disable_meta_optimizer = not optimizes
    graph, session = read_graph(path), v1.Session(graph=tf.Graph(), config=config)
    outputs = [f"{n.name}:0" for n in graph.node if n.name.startswith("out") and "/" not in n.name]
    with session.graph.as_default():
        tf.import_graph_def(graph, name="")
    return lambda feed: session.run(outputs, {f"{k}:0": x for k, x in feed.items()}), session


def _requests(path):
    """Runs a GraphDef on the list of requests that lies beside it."""
    answer, session = open_graph(path)
    with session:
        yield from enumerate(map(answer, pickle.loads(path.with_suffix(".pickle").read_bytes())))


LOADERS = {"frozen": _frozen, "requests": _requests, "session": _session, "objects": _objects}


def _serve():
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    while sys.stdin.buffer.peek(1):
        request = pickle.load(sys.stdin.buffer)
        try:
            reply = run(*request)
        except Exception:
            reply = traceback.format_exc()
        pickle.dump(reply, replies)
        replies.flush()


if __name__ == "__main__":
    _serve()
