"""Models in float16, and ops that are not ONNX's own."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx_models.harness import build, normal, run_stock, weights_of

import annc_opt


def half(body, inputs="float16[N,7] x", opset=17, **weights):
    arrays = {
        name: (normal(*value, seed=seed) if isinstance(value, tuple) else value)
        for seed, (name, value) in enumerate(weights.items())
    }
    narrow = {name: np.asarray(value, np.float16) for name, value in arrays.items()}
    model = build(body, inputs, opset=opset, **narrow)
    model.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.FLOAT16
    return onnx.shape_inference.infer_shapes(model)


@pytest.mark.routing
@pytest.mark.parametrize("opset", [9, 17])
def test_float16_layer_keeps_its_types_its_size_and_its_bits(bench, opset):
    body = """p = MatMul(x, w) q = Add(p, b) s = Add(q, r)
        a = Div(s, root) e = Erf(a) c = Add(e, one) d = Mul(s, c) y = Mul(d, half)"""
    numbers = {"root": 2**0.5, "one": 1, "half": 0.5}
    model = half(body, "float16[N,7] x, float16[N,5] r", opset, w=(7, 5), b=(5,), **numbers)
    result = bench.check(model, tolerance=3e-3)
    product, (stored,) = result.product, result.stored
    assert (product.bias, product.residual, product.activation) == (True, True, "gelu")
    assert (stored.format.precision, stored.copy_reason) == ("f16-weights", None)
    restored, original = (
        weights_of(path)["w"] for path in (bench.unpack(result.path), result.source)
    )
    assert restored.tobytes() == original.tobytes()


@pytest.mark.parametrize(
    ("body", "x"),
    [
        ("y = Gemm<transB=1, alpha=0.5, beta=2.0>(x, w, b)", "N,7"),
        ("p = MatMul(x, w) y = Mul(p, b)", "N,7"),
        ("y = MatMul(x, b)", "N,7"),
        ("y = MatMul(w, x)", "7,N"),
    ],
)
def test_other_float16_products(bench, body, x):
    result = bench.check(half(body, f"float16[{x}] x", w=(7, 7), b=(7,)), tolerance=3e-3)
    assert not result.product.folded


STREAMS = {
    "plain": "s = MatMul(x, w) t = Add(s, s)",
    "table": "i = Constant<value_ints=[3]>() r = Gather(w, i) s = MatMul(x, w) t = Add(s, r)",
    "cast": "s = MatMul(x, w) u = Cast<to=1>(s) t = Cast<to=10>(u)",
    "branch": """s = MatMul(x, w) on = Constant<value=bool {1}>() t = If(on) <
        then_branch = a () => (float16[N,7] p) { p = Add(s, s) },
        else_branch = b () => (float16[N,7] q) { c = Constant<value=float16 {1}>() q = Add(s, c) }
    >""",
}


@pytest.mark.parametrize("stream", STREAMS)
def test_inner_values_of_a_float16_model_may_pass_its_range(bench, stream):
    """ONNX Runtime computes in float32, so only the output has to fit."""
    body = f"{STREAMS[stream]} y = MatMul(t, v)"
    model = half(body, w=np.eye(7) * 2**10, v=np.eye(7) * 2.0**-12)
    result, feeds = bench.optimize(model), [{"x": np.full((2, 7), 2**10, np.float16)}]
    [[routed]], calls = bench.routed.run(result.path, feeds)
    [[unrouted]] = run_stock(result.path, feeds)
    expected = {"plain": 512, "branch": 512}.get(stream, 256)
    assert len(calls) == 2
    for y in routed, unrouted:
        assert y.dtype == np.float16
        np.testing.assert_allclose(y, expected, rtol=2e-3)
    onnx.checker.check_model(result.path, full_check=True)


def test_a_float16_model_with_an_op_that_we_do_not_know_is_left_alone(bench):
    result = bench.optimize(half("p = MatMul(x, w) y = local.Custom(p)", w=(7, 5)))
    assert "cannot be moved to float32" in result.reasons[0]


def test_float16_weight_is_kept_however_small_its_values(bench):
    result = bench.optimize(
        half("y = MatMul(x, w)", w=normal(7, 5) * 1e-6), precision="f16-weights"
    )
    assert result.stored[0].format.precision == "f16-weights"


@pytest.mark.parametrize("precision", ["f32", "bf16"])
def test_float16_model_passes_the_check(bench, precision):
    body = "p = MatMul(x, w) h = Relu(p) y = MatMul(h, v)"
    source = bench.save(half(body, w=(7, 40), v=(40, 5)))
    report = annc_opt.optimize(source, dry_run=True, check=True, precision=precision)
    assert (report["summary"]["packed"], report["check"]["kpgemm"]["not_run"]) == (2, [])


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
