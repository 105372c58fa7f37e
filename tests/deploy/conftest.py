from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper


@pytest.fixture(scope="module")
def mlp(tmp_path_factory):
    """A two-layer ONNX model with 8 MB of weights, inputs `x`, and their exact answers `y`."""
    folder, random = tmp_path_factory.mktemp("mlp"), np.random.default_rng(0)
    x, w1, w2 = (
        random.integers(-2, 3, shape).astype(np.float32)
        for shape in ((600, 512), (512, 4096), (4096, 3))
    )
    nodes = [
        helper.make_node("MatMul", ["x", "w1"], ["hidden"]),
        helper.make_node("Relu", ["hidden"], ["active"]),
        helper.make_node("MatMul", ["active", "w2"], ["y"]),
    ]
    graph = helper.make_graph(
        nodes,
        "mlp",
        [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["batch", 512])],
        [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, ["batch", 3])],
        [numpy_helper.from_array(w1, "w1"), numpy_helper.from_array(w2, "w2")],
    )
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    onnx.save(model, folder / "mlp.onnx")
    return SimpleNamespace(path=folder / "mlp.onnx", x=x, y=np.maximum(x @ w1, 0) @ w2)
