"""Small models, and the command line run in this process."""

import json
from dataclasses import dataclass

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from annc_opt.cli import main

node = helper.make_node
# Each precision takes a trial of its own, and most tests need only one.
INSPECT = "inspect", "--precision", "f32"


def weight(*shape, seed=0):
    values = np.random.default_rng([seed, *shape]).standard_normal(shape) / np.sqrt(shape[0])
    return values.astype(np.float32)


def value(name, shape, dtype=TensorProto.FLOAT):
    return helper.make_tensor_value_info(name, dtype, shape)


def save_graph(path, nodes, inputs, outputs, constants, external=False):
    tensors = [numpy_helper.from_array(np.asarray(v), name) for name, v in constants.items()]
    graph = helper.make_graph(nodes, "test", inputs, outputs, tensors)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path, save_as_external_data=external, location="w.data", size_threshold=0)
    return path


def chain(path, weights, names=None, batch="batch", external=False):
    """y = x @ w0 @ w1 ..., by products named dense0, dense1 ..."""
    names = names or [f"dense{i}" for i in range(len(weights))]
    values = ["x", *(f"h{i}" for i in range(len(weights) - 1)), "y"]
    nodes = [node("MatMul", [values[i], f"w{i}"], [values[i + 1]], n) for i, n in enumerate(names)]
    inputs = [value("x", [batch, weights[0].shape[0]])]
    constants = {f"w{i}": w for i, w in enumerate(weights)}
    return save_graph(path, nodes, inputs, [value("y", None)], constants, external)


def mlp(path, seed=0, **options):
    return chain(path, [weight(13, 37, seed=seed), weight(37, 5, seed=seed)], **options)


X = weight(3, 13)


def answer(model):
    """Of an `mlp`, given as a path or as bytes."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model, options).run(None, {"x": X})[0]


def same_answer(first, second):
    return np.allclose(answer(first), answer(second), atol=1e-5)


@dataclass
class Outcome:
    code: int
    stdout: str
    stderr: str

    @property
    def json(self):
        return json.loads(self.stdout)

    @property
    def error(self):
        """The one line that a failure prints."""
        assert self.code == 1
        (line,) = (line for line in self.stderr.splitlines() if not line.startswith("Warning: "))
        return line


def run_cli(capture, *args):
    capture.readouterr()
    try:
        main([str(arg) for arg in args])
    except SystemExit as stop:
        return Outcome(stop.code, *capture.readouterr())
    raise AssertionError("the command did not exit")
