"""`python -m annc_opt.doctor.tiny_model HOST` optimizes a product and serves it as users do."""

from __future__ import annotations

import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from annc_opt import optimize

# Small integers, so that the answer is exact.
X = np.arange(3 * 32, dtype=np.float32).reshape(3, 32) % 5
W = np.arange(32 * 23, dtype=np.float32).reshape(32, 23) % 7


def _in_onnxruntime(folder: Path) -> Any:
    import onnx
    import onnxruntime
    from onnx import helper, numpy_helper

    x, y = (helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, [None, None]) for n in "xy")
    product = helper.make_node("MatMul", ["x", "w"], ["y"])
    graph = helper.make_graph([product], "tiny", [x], [y], [numpy_helper.from_array(W, "w")])
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    onnx.save(model, folder / "plain.onnx")
    optimize(folder / "plain.onnx", folder / "packed.onnx")
    session = onnxruntime.InferenceSession(
        str(folder / "packed.onnx"), providers=["CPUExecutionProvider"]
    )
    return session.run(None, {"x": X})[0]


def _in_tensorflow(folder: Path, jit_compile: bool) -> Any:
    import tensorflow as tf

    tf.config.set_visible_devices([], "GPU")
    model = tf.Module()
    model.w = tf.Variable(W)
    model.serve = tf.function(
        lambda x: x @ model.w, [tf.TensorSpec(X.shape)], autograph=False, jit_compile=jit_compile
    )
    tf.saved_model.save(model, str(folder / "plain"), model.serve)
    optimize(folder / "plain", folder / "packed")
    packed = tf.saved_model.load(str(folder / "packed"))
    return packed.serve(X)


def main(host: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        if host == "onnxruntime":
            y = _in_onnxruntime(Path(folder))
        else:
            y = _in_tensorflow(Path(folder), jit_compile=host == "xla")
    if not np.array_equal(y, X @ W):
        sys.exit("the tiny model gave a wrong answer")


if __name__ == "__main__":
    main(sys.argv[1])
