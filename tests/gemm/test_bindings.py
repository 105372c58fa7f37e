"""Several outputs, integer inputs and lent scratch, through Python and ONNX Runtime.

tests/tf_runtime/test_xla.py does the same for TensorFlow and XLA.
"""

import importlib.util
import sysconfig

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper
from support import sample_op

# With 300 picks, the scratch is too large for the stack.
COUNTS = [0, 3, 300]


@pytest.fixture(scope="module")
def native(tmp_path_factory):
    folder = tmp_path_factory.mktemp("python")
    others = folder / "others.c"
    others.write_text("#include <Python.h>\nPyMethodDef kp_format_methods[1], kp_probe_methods[1];")
    sources = "bindings/python/module.c", "bindings/python/pool.c", others
    library = sample_op.build(folder / "_native.so", *sources, "-I" + sysconfig.get_path("include"))
    return importlib.util.module_from_spec(
        importlib.util.spec_from_file_location("sample._native", library)
    )


@pytest.fixture(scope="module")
def onnx_library(tmp_path_factory):
    sources = sample_op.SOURCES.glob("bindings/onnxruntime/*.c")
    return sample_op.build(
        tmp_path_factory.mktemp("onnx") / "sample.so", *sources, "-Wl,-z,nodelete"
    )


def open_session(library, outputs=sample_op.OUTPUTS):
    names = [f"y{i}" for i in range(outputs)]
    node = helper.make_node(
        "Call0", ["x", "picks", "shifts"], names, domain="kpgemm", spec=sample_op.SPEC
    )
    inputs = [
        helper.make_tensor_value_info("x", TensorProto.FLOAT, [7, sample_op.OUTPUTS]),
        helper.make_tensor_value_info("picks", TensorProto.INT32, ["n"]),
        helper.make_tensor_value_info("shifts", TensorProto.INT64, [sample_op.OUTPUTS]),
    ]
    results = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in names]
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("kpgemm", 1)]
    model = helper.make_model(
        helper.make_graph([node], "g", inputs, results), opset_imports=opsets, ir_version=8
    )
    options = onnxruntime.SessionOptions()
    options.register_custom_ops_library(str(library))
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def run_session(session, inputs):
    return session.run(None, dict(zip(["x", "picks", "shifts"], inputs, strict=True)))


@pytest.mark.parametrize("count", COUNTS)
def test_python_gives_a_tuple(native, count):
    inputs = sample_op.inputs(count)
    op = native.parse_op(None, None, sample_op.SPEC)
    sample_op.assert_right(native.run(op, None, 1, *inputs), *inputs)


def test_python_refuses_integers_of_another_width(native):
    x, picks, shifts = sample_op.inputs(3)
    with pytest.raises(ValueError, match="input 1 has the wrong type"):
        native.run(
            native.parse_op(None, None, sample_op.SPEC), None, 1, x, picks.astype(np.int64), shifts
        )


@pytest.mark.routing
def test_onnxruntime_fills_every_output(onnx_library):
    session = open_session(onnx_library)
    assert session.get_outputs()[0].shape == ["n", 1]
    for inputs in map(sample_op.inputs, COUNTS):
        sample_op.assert_right(run_session(session, inputs), *inputs)


@pytest.mark.routing
@pytest.mark.parametrize("outputs", [sample_op.OUTPUTS - 1, sample_op.OUTPUTS + 1])
def test_onnxruntime_refuses_another_count_of_outputs(onnx_library, outputs):
    with pytest.raises(Exception, match=f"has {outputs} outputs"):
        run_session(open_session(onnx_library, outputs), sample_op.inputs(3))
