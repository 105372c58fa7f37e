"""An unchanged serving program. Usage: serve.py FOLDER MODEL..., where FOLDER holds x.npy."""

import sys
from pathlib import Path

import numpy as np


def answer(model, x):
    if model.suffix == ".onnx":
        import onnxruntime

        return onnxruntime.InferenceSession(str(model)).run(None, {"x": x})[0]
    import tensorflow as tf

    if model.is_dir():
        loaded = tf.saved_model.load(str(model))
        return loaded.signatures["serving_default"](x=tf.constant(x))["y"].numpy()
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        tf.import_graph_def(tf.compat.v1.GraphDef.FromString(model.read_bytes()), name="")
        return session.run("y:0", {"x:0": x})


def routed_answers(models, x, folder):
    """Each model, with its answer and its KPGEMM calls in a process that has the flag."""
    from support import ROUTED, parse_trace, python

    np.save(folder / "x.npy", x)
    process = python(__file__, folder, *models, env=ROUTED)
    assert process.returncode == 0, process.stderr
    return [
        (model, np.load(folder / f"{model.name}.npy"), parse_trace(trace))
        for model, trace in zip(models, process.stderr.split("served\n")[:-1], strict=True)
    ]


if __name__ == "__main__":
    folder, *models = map(Path, sys.argv[1:])
    for model in models:
        np.save(folder / f"{model.name}.npy", answer(model, np.load(folder / "x.npy")))
        print("served", file=sys.stderr, flush=True)
