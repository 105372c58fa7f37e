"""Ops that are not ONNX's own."""

import onnx
import onnxruntime
import pytest
from onnx_models.harness import build

import annc_opt


@pytest.mark.parametrize(
    ("attributes", "x", "w"),
    [
        ("alpha=0.25", "N,3,7", (7, 5)),
        ("transB=1", "N,3,7", (5, 7)),
        ("transA=1", "7,N", (7, 5)),
        ("transA=1, transB=1", "N,7,3", (2, 1, 5, 7)),
    ],
)
def test_fused_matmul(bench, attributes, x, w):
    bench.check(build(f"y = com.microsoft.FusedMatMul<{attributes}>(x, w)", f"float[{x}] x", w=w))


@pytest.mark.parametrize(
    ("activation", "fused"),
    [("Relu", "relu"), ("Tanh", "tanh"), ("LeakyRelu<alpha=0.3>", None), ("HardSigmoid", None)],
)
def test_gemm_that_the_host_has_fused(bench, activation, fused):
    source = bench.save(build(f"p = Gemm<transB=1>(x, w, b) y = {activation}(p)", w=(5, 7), b=(5,)))
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path := bench.new_path())
    onnxruntime.InferenceSession(source, options)
    assert [node.op_type for node in onnx.load(path).graph.node] == ["FusedGemm"]
    product = bench.check(path).product
    assert (product.bias, product.activation) == (True, fused)


@pytest.mark.parametrize(("op", "name"), [("BiasGelu", "gelu"), ("FastGelu", "gelu-tanh")])
def test_gelu_that_holds_the_bias(bench, op, name):
    result = bench.check(build(f"p = MatMul(x, w) y = com.microsoft.{op}(p, b)", w=(7, 5), b=(5,)))
    assert (result.product.bias, result.product.activation, len(result.ops)) == (True, name, 1)


def test_weights_in_ops_that_we_cannot_see_into_draw_a_warning(bench):
    body = """a = local.Dense(x, w) b = local.Dense(a, v) c = local.Scale(b, s)
        y = com.microsoft.EPContext(c)"""
    source = bench.save(build(body, w=(16, 16), v=(16, 16), s=(300,)))
    report = annc_opt.optimize(source, dry_run=True)
    assert [(row["name"], row["kind"]) for row in report["products"]] == [
        (name, "hidden") for name in "aby"
    ]
    custom, compiled = report["warnings"]
    assert custom.startswith("a (and 1 more): its weights are inside local.Dense")
    assert "before ONNX Runtime optimized or compiled it" in compiled
