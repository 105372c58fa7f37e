"""Models in float16, which compute in float32 and keep their size."""

import numpy as np
import onnx
import pytest
from onnx_models import narrowing
from onnx_models.harness import build, function, normal, run_stock, weights_of
from onnx_models.test_quantized import PASSES, bert, convnet, encoder, recognizer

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
    assert "float16, not float32" in result.reasons[0]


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
    ("network", "options"),
    [
        (convnet, {}),
        (encoder, {"keep_io_types": True}),
        (encoder, {"op_block_list": ["Softmax", "LayerNormalization"]}),
        (recognizer, {}),
        (bert, {}),
    ],
)
def test_float16_gets_what_float32_gets_and_does_not_grow(bench, network, options):
    model, feeds = network()
    names = PASSES[network is convnet :]
    wide = bench.optimize(model, names=names)
    source = narrowing.float16(wide.source, bench.new_path(), **options)
    narrow = onnx.load(source)
    if narrow.graph.input[0].type.tensor_type.elem_type == onnx.TensorProto.FLOAT16:
        feeds = [{name: x.astype(np.float16) for name, x in feed.items()} for feed in feeds]
    result = bench.check(source, None, feeds, tolerance=5e-3, names=names)
    assert [type(each) for each in result.findings] == [type(each) for each in wide.findings]
    assert {each.format.precision for each in result.stored} == {"f16-weights"}
    before, after = (weights_of(path).values() for path in (source, result.path))
    assert sum(each.nbytes for each in after) < 1.01 * sum(each.nbytes for each in before)
    graph = onnx.load(result.path).graph
    assert (graph.input, graph.output) == (narrow.graph.input, narrow.graph.output)


@pytest.mark.parametrize(("precision", "folded"), [("f32", False), ("int8", True)])
def test_a_scale_is_folded_only_where_that_loses_nothing_more(bench, precision, folded):
    body = "p = Conv(x, w) y = BatchNormalization(p, g, g, g, v)"
    model = half(body, "float16[1,64,6,6] x", w=(64, 64, 1, 1), g=(64,), v=np.full(64, 3))
    options = {"names": ["layout_conv"], "precision": precision}
    result = bench.check(model, None, tolerance=0.03 if folded else 2e-3, **options)
    assert bool(result.product.folded) == folded


def test_attention_with_a_cache_a_mask_and_a_function(bench):
    body = """q = MatMul(x, w) keys = Concat<axis=2>(past, q) kt = Transpose<perm=[0,1,3,2]>(keys)
        s = MatMul(q, kt) bias = local.hiding(seen) t = Add(s, bias) u = Cast<to=1>(t)
        p = Softmax(u) h = Cast<to=10>(p) y = MatMul(h, keys)"""
    hiding = function(
        "hiding (m) => (b)",
        "low = Constant<value_float=-65504.0>() c = Cast<to=10>(low) n = Not(m)"
        " f = Cast<to=10>(n) b = Mul(f, c)",
    )
    inputs = "float16[1,2,L,16] x, float16[1,2,P,16] past, bool[1,1,1,T] seen"
    model = build(body, inputs, "y keys", functions=hiding, w=np.float16(normal(16, 16) / 8))
    for output in model.graph.output:
        output.type.tensor_type.elem_type = onnx.TensorProto.FLOAT16
    tensors = {"x": np.float16(normal(1, 2, 3, 16)), "past": np.float16(normal(1, 2, 4, 16))}
    feeds = [tensors | {"seen": np.arange(7).reshape(1, 1, 1, 7) > 1}]
    bench.check(model, 2, feeds, tolerance=3e-3, names=PASSES)


def test_a_float32_model_keeps_a_rounding_that_it_asks_for(bench):
    bench.check(build("h = Cast<to=10>(x) f = Cast<to=1>(h) y = MatMul(f, w)", w=(7, 5)))


def test_a_left_operand_is_packed_only_in_a_wider_mode(bench):
    model = half("y = MatMul(w, x)", "float16[7,N] x", w=(7, 7))
    assert "double its size" in bench.optimize(model).reasons[0]
    bench.check(model, tolerance=3e-3, precision="f32-fast")


def test_a_weight_may_hold_infinity(bench):
    w = normal(7, 5)
    w[2, 3] = np.inf
    bench.check(half("y = MatMul(x, w)", w=w), tolerance=3e-3)
