"""Tagged attentions, norms, gates and rotations in ONNX Runtime, with the flag on and off."""

import onnx
import pytest
from onnx import helper
from onnx_models.harness import run_stock
from support.transformer_ops import CASES, assert_same

from annc_opt.formats.onnx.ops import form
from annc_opt.formats.onnx.ops.builder import Builder
from annc_opt.names import Names

pytestmark = pytest.mark.routing


def least_opset(op):
    kinds = {step.kind for step in getattr(op, "steps", ())}
    return 11 if kinds & {"causal", "causal-end"} else 9 if kinds - {"bias"} else 7


def save(cases, opset, path):
    """One model with a call for each case, so that alike bodies are shared. Gives its feed."""
    builder, feed, outputs = Builder(opset, Names().fresh), {}, []
    for index, case in enumerate(cases):
        inputs = dict(zip((f"{name}_{index}" for name in case.op.inputs), case.inputs, strict=True))
        y = form.add_call(builder, case.op, f"call{index}", *inputs)
        outputs.append(
            helper.make_tensor_value_info(y, onnx.TensorProto.FLOAT, case.expected.shape)
        )
        feed |= inputs
    declared = [
        helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(x.dtype), [None] * x.ndim
        )
        for name, x in feed.items()
    ]
    graph = helper.make_graph(builder.nodes, "calls", declared, outputs)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=8)
    form.define_functions(model)
    onnx.checker.check_model(model, full_check=True)
    onnx.save(model, path)
    return feed


@pytest.mark.parametrize("opset", [7, 9, 11, 13, 17, 18, 21])
def test_kernel_and_stock_body_give_the_answer(routed, tmp_path, opset):
    cases = [case for case in CASES.values() if least_opset(case.op) <= opset]
    path = tmp_path / "model.onnx"
    feed = save(cases, opset, path)
    (ours,), calls = routed.run(path, [feed])
    kinds = sorted(call.layout.partition("-")[0] for call in calls)
    assert kinds == sorted(case.op.kind for case in cases)
    for outputs in (ours, *run_stock(path, [feed]), *run_stock(path, [feed], optimize=False)):
        for got, case in zip(outputs, cases, strict=True):
            assert_same(got, case.expected)
