"""How annc-opt's time and memory grow with a model's nodes and bytes.

Models are built in the temporary folder, one at a time; the largest needs 6 GB there.
"""

import multiprocessing
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Case(NamedTuple):
    """A chain of square dense layers."""

    name: str
    width: int
    layers: int = 0
    nodes: int = 0  # instead of layers, since formats differ in their nodes for a layer


CASES = (
    Case("One tiny layer", 8, layers=1),
    Case("2,000 nodes", 8, nodes=2_000),
    Case("20,000 nodes", 8, nodes=20_000),
    Case("0.3 GB", 4096, layers=5),
    Case("3 GB", 4096, layers=45),
)


def _weight(width: int, layer: int) -> NDArray[np.float32]:
    return np.random.default_rng(layer).random((width, width), np.float32)


def build_onnx(folder: Path, case: Case) -> None:
    import onnx
    from onnx import TensorProto, helper, numpy_helper

    layers, nodes, tensors = case.layers or case.nodes // 3, [], []
    with (folder / "weights").open("wb") as data:
        for i in range(layers):
            values = _weight(case.width, i)
            tensor = TensorProto(name=f"w{i}", dims=values.shape, data_type=TensorProto.FLOAT)
            tensor.data_location = TensorProto.EXTERNAL
            place = {"location": "weights", "offset": data.tell(), "length": values.nbytes}
            for key, value in place.items():
                tensor.external_data.add(key=key, value=str(value))
            values.tofile(data)
            tensors += [tensor, numpy_helper.from_array(values[0], f"b{i}")]
            nodes += [
                helper.make_node("MatMul", [f"x{i}", f"w{i}"], [f"product{i}"]),
                helper.make_node("Add", [f"product{i}", f"b{i}"], [f"sum{i}"]),
                helper.make_node("Relu", [f"sum{i}"], [f"x{i + 1}"]),
            ]
    x, y = (
        helper.make_tensor_value_info(f"x{i}", TensorProto.FLOAT, ["batch", case.width])
        for i in (0, layers)
    )
    graph = helper.make_graph(nodes, "chain", [x], [y], tensors)
    opsets = [helper.make_opsetid("", 17)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), folder / "model.onnx")


def build_savedmodel(folder: Path, case: Case) -> None:
    import tensorflow as tf

    # A layer is two reads, MatMul, BiasAdd and Relu; its save and restore ops come on top.
    weights = (_weight(case.width, i) for i in range(case.layers or case.nodes // 5))
    root = tf.Module()
    root.layers = [(tf.Variable(values), tf.Variable(values[0])) for values in weights]

    def serve(x: tf.Tensor) -> tf.Tensor:
        for kernel, bias in root.layers:
            x = tf.nn.relu(tf.nn.bias_add(x @ kernel, bias))
        return x

    signature = [tf.TensorSpec([None, case.width])]
    root.serve = tf.function(serve, input_signature=signature, autograph=False)
    tf.saved_model.save(root, str(folder))


def build_graphdef(folder: Path, case: Case) -> None:
    import tensorflow as tf

    # A layer is two constants, MatMul, BiasAdd and Relu.
    with tf.Graph().as_default() as graph:
        x = tf.compat.v1.placeholder(tf.float32, [None, case.width])
        for layer in range(case.layers or case.nodes // 5):
            values = _weight(case.width, layer)
            x = tf.nn.relu(tf.nn.bias_add(x @ values, values[0]))
    (folder / "model.pb").write_bytes(graph.as_graph_def().SerializeToString())


BUILDERS: dict[str, Callable[[Path, Case], None]] = {
    "ONNX": build_onnx,
    "SavedModel": build_savedmodel,
    "GraphDef": build_graphdef,
}
IMPOSSIBLE = {("GraphDef", "3 GB")}


def measure(kind: str, case: Case, folder: Path) -> dict:
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        model, output = Path(scratch, "model"), Path(scratch, "output")
        model.mkdir()
        # A child inherits its parent's peak memory, so the parent must stay small.
        context = multiprocessing.get_context("spawn")
        builder = context.Process(target=BUILDERS[kind], args=(model, case))
        builder.start()
        builder.join()

        command = [sys.executable, "-m", "annc_opt", "-I", str(model), "-O", str(output)]
        process = subprocess.Popen([*command, "layout_matmul", "--json"], stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"annc-opt failed on {kind}, {case.name}")
    return {
        "format": kind,
        "model": case.name,
        "cpu_seconds": usage.ru_utime + usage.ru_stime,
        "peak_bytes": usage.ru_maxrss << 10,
    }


def run(threads: int, folder: Path) -> Iterator[dict]:
    for kind in BUILDERS:
        for case in CASES:
            if (kind, case.name) not in IMPOSSIBLE:
                yield measure(kind, case, folder)
