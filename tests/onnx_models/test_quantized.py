"""Models that ONNX Runtime's tools have quantized, which `--precision int8` takes."""

import re

import numpy as np
import onnx
import pytest
from onnx_models import narrowing
from onnx_models.harness import assert_close, build, integers, normal, run_stock, unguarded
from onnxruntime.quantization import QuantType

import annc_opt
from annc_opt.formats.onnx import load

PASSES = ["fuse_transformer", "fuse_recurrent", "layout_conv", "layout_matmul"]


def weight(*shape, axis=0, seed=0):
    """Each output feature has a size of its own, so that a scale on the wrong axis shows."""
    sizes = np.linspace(0.3, 1.5, shape[axis], dtype=np.float32)
    spread = np.moveaxis(np.moveaxis(normal(*shape, seed=seed), axis, -1) * sizes, -1, axis)
    return spread * np.float32((shape[axis] / spread.size) ** 0.5)


def convnet():
    body = """a = Conv<pads=[1,1,1,1]>(x, w1, b) c = Relu(a)
        d = MaxPool<kernel_shape=[2,2], strides=[2,2]>(c)
        e = Pad(d, pads) f = Conv(e, w2, b) g = Add(f, d) h = Clip(g, zero, two)
        i = Conv<group=2>(h, w3) j = Sigmoid(i) k = Mul(i, j) l = LeakyRelu<alpha=0.3>(i)
        m = Concat<axis=1>(k, l) n = AveragePool<kernel_shape=[2,2]>(m)
        o = Resize<mode="linear">(n, , twice) p = GlobalAveragePool(o) q = Flatten(p)
        y = Gemm<transB=1>(q, w4, b4)"""
    weights = {"w1": weight(32, 32, 3, 3), "w2": weight(32, 32, 3, 3, seed=1), "b": (32,)}
    weights |= {"w3": weight(32, 16, 1, 1), "w4": weight(64, 64), "b4": normal(64) / 4}
    numbers = {"zero": np.float32(0), "two": np.float32(2), "twice": np.float32([1, 1, 2, 2])}
    pads = integers(0, 0, 1, 1, 0, 0, 1, 1)
    model = build(body, "float[1,32,8,8] x", pads=pads, **weights, **numbers)
    return model, [{"x": normal(1, 32, 8, 8, seed=seed)} for seed in range(2)]


def encoder():
    body = """rows = Gather(table, ids) e = Tanh(rows)
        a = MatMul(e, wq) q = Add(a, b) k = MatMul(e, wk)
        q4 = Reshape(q, heads) k4 = Reshape(k, heads)
        qt = Transpose<perm=[0,2,1,3]>(q4) kt = Transpose<perm=[0,2,3,1]>(k4)
        s = MatMul(qt, kt) t = Mul(s, eighth) p = Softmax(t) c = MatMul(p, qt)
        ct = Transpose<perm=[0,2,1,3]>(c) h = Reshape(ct, flat) r = Add(h, e)
        n = LayerNormalization(r, b) y = MatMul(n, wo)"""
    weights = {name: weight(64, 64, axis=1, seed=at) for at, name in enumerate(("wq", "wk", "wo"))}
    shapes = {"heads": integers(0, 0, 2, 32), "flat": integers(0, 0, 64)}
    model = build(
        body,
        "int64[N,L] ids",
        table=(500, 64),
        b=(64,),
        eighth=np.float32(1 / 8),
        **weights,
        **shapes,
    )
    return model, [{"ids": np.arange(start, 500, 40)[None]} for start in range(2)]


def lookup():
    """The product reads the table's integers, with their constant scale."""
    weights = {"table": (50, 64), "w": weight(64, 64, axis=1)}
    model = build("e = Gather(table, ids) y = MatMul(e, w)", "int64[N] ids", **weights)
    return model, [{"ids": integers(3, 49, 0)}]


def recognizer():
    body = """h = LSTM<hidden_size=32, direction="bidirectional">(x, w, r, b) y = MatMul(h, v)"""
    weights = {"w": weight(2, 128, 64, axis=1), "r": weight(2, 128, 32, axis=1), "b": (2, 256)}
    model = build(body, "float[L,1,64] x", v=weight(32, 64, axis=1), **weights)
    return model, [{"x": normal(6, 1, 64)}]


def bert():
    """In the ops that ONNX Runtime's transformer optimizer writes."""
    body = """e, m = com.microsoft.EmbedLayerNormalization(ids, , words, places, , g, b)
        a = com.microsoft.Attention<num_heads=2>(e, w, b3) y = MatMul(a, v)"""
    weights = {"w": weight(64, 192, axis=1), "v": weight(64, 64, axis=1), "b3": (192,)}
    tables = {"words": (50, 64), "places": (16, 64), "g": (64,), "b": (64,)}
    model = build(body, "int32[N,L] ids", **weights, **tables)
    return model, [{"ids": np.arange(9, dtype=np.int32)[None] * 5}]


STATIC = {
    "QDQ": {},
    "QDQ, signed, per channel": {"signed": True, "per_channel": True},
    "QDQ, symmetric": {"signed": True, "extra": {"ActivationSymmetric": True}},
    "QDQ, float weights": {"per_channel": True, "extra": {"AddQDQPairToWeight": True}},
    "QOperator": {"form": "QOperator", "weight_type": QuantType.QUInt8},
    "QOperator, signed, per channel": {"form": "QOperator", "signed": True, "per_channel": True},
}
DYNAMIC = {
    "dynamic": {"weight_type": QuantType.QUInt8},
    "dynamic, per channel": {"per_channel": True},
    "dynamic, fused": {"per_channel": True},
}
CASES = [
    (lookup, "dynamic, per channel", 1),
    *((convnet, form, 4) for form in (*STATIC, "dynamic")),
    # Its attention merges two of its three products.
    *((encoder, form, 2) for form in ("QDQ", "QOperator, signed, per channel", *DYNAMIC)),
    *((network, form, n) for network, n in ((recognizer, 3), (bert, 2)) for form in [*DYNAMIC][:2]),
]


def quantized(bench, network, form):
    model, feeds = network()
    source, path = bench.save(model), bench.new_path()
    if form in STATIC:
        return narrowing.static(source, path, feeds, **STATIC[form]), feeds
    narrowing.dynamic(source, path, **DYNAMIC[form])
    return narrowing.fused(path, bench.new_path()) if "fused" in form else path, feeds


def widened(bench, source):
    model = load(source)
    assert model.widen(dequantizes=True, is_final=True) == "int8"
    model.save(path := bench.new_path(), lambda done, total: None)
    return path


def op_types(path):
    return [node.op_type for node in unguarded(path).graph.node]


@pytest.mark.parametrize(("network", "form", "packed"), CASES)
def test_every_form_is_taken(bench, network, form, packed):
    source, feeds = quantized(bench, network, form)
    wide = widened(bench, source)
    assert_close(run_stock(wide, feeds), run_stock(source, feeds, optimize=False), 0.06)
    # With every pass, so small a network's convolutions would be left to the host.
    options = {"names": PASSES[network is convnet :], "precision": "int8"}
    result = bench.check(source, None, feeds, tolerance=0.05, oracle=wide, **options)
    assert len(result.products) == packed
    assert not [op for op in op_types(result.path) if re.search("uantize|^Q|Integer", op)]


def pair(low, high, dtype=np.uint8):
    """The scale `s` and the zero point `z` that cover this range."""
    limits = np.iinfo(dtype)
    step = (high - low) / (limits.max - limits.min)
    return {"s": np.float32(step), "z": dtype(limits.min - round(low / step))}


@pytest.mark.parametrize(
    ("low", "high", "dtype"), [(0, 2, np.uint8), (0, 3, np.int8), (-1, 2, np.int8)]
)
def test_the_clip_stays_and_joins_the_convolution(bench, low, high, dtype):
    body = """a = Conv(x, w) q = QuantizeLinear(a, s, z) p = MaxPool<kernel_shape=[1,2]>(q)
        b = DequantizeLinear(p, s, z) r = QuantizeLinear(b, s, z) y = DequantizeLinear(r, s, z)"""
    model = build(body, "float[1,64,6,6] x", w=weight(64, 64, 1, 1), **pair(low, high, dtype))
    feeds = [{"x": normal(1, 64, 6, 6) * 2}]
    result = bench.check(model, None, feeds, 0.05, names=PASSES[2:], precision="int8")
    assert (result.product.activation, "Clip" in result.ops) == ("clip", False)
    [[y]], _ = bench.routed.run(result.path, feeds)
    assert (y.min(), y.max()) == pytest.approx((low, high))


PRODUCTS_ONLY = ["MatMul", "Gemm"]


def block():
    """A transformer's layer, on whose tensors calibration sees much less than later requests."""
    body = """a = MatMul(x, wq) q = Add(a, b) c = MatMul(x, wk) k = Add(c, b)
        q4 = Reshape(q, heads) k4 = Reshape(k, heads)
        qt = Transpose<perm=[0,2,1,3]>(q4) kt = Transpose<perm=[0,2,3,1]>(k4)
        s = MatMul(qt, kt) t = Mul(s, eighth) p = Softmax(t) o = MatMul(p, qt)
        ot = Transpose<perm=[0,2,1,3]>(o) h = Reshape(ot, flat) r = Add(h, x)
        n = LayerNormalization(r, b) u = MatMul(n, wo) v = Add(u, b) g = Relu(v)
        z = MatMul(g, wd) y = Add(z, b)"""
    names = ("wq", "wk", "wo", "wd")
    weights = {name: weight(64, 64, axis=1, seed=at) for at, name in enumerate(names)}
    shapes = {"heads": integers(0, 0, 2, 32), "flat": integers(0, 0, 64)}
    model = build(body, "float[N,L,64] x", b=(64,), eighth=np.float32(1 / 8), **weights, **shapes)
    return model, [{"x": normal(1, 24, 64, seed=seed)} for seed in range(2)]


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
def test_ranges_that_calibration_alone_set_keep_nothing_from_being_fused(bench, form):
    model, feeds = block()
    original, options = bench.save(model), {"op_types_to_quantize": PRODUCTS_ONLY}
    source = narrowing.static(original, bench.new_path(), feeds, form, per_channel=True, **options)
    options = {"names": PASSES, "precision": "int8", "oracle": original}
    result = bench.check(source, None, feeds, tolerance=0.05, **options)
    assert all(product.bias for product in result.products)
    assert [product.activation for product in result.products] == [None, "relu", None]
    # The input and the attention's result keep theirs.
    assert result.ops.count("Clip") == 2
    assert not {"Softmax", "Transpose"} & set(result.ops)


def test_the_ranges_of_another_tool_all_stay(bench):
    """Such a model may have been trained with them."""
    model, feeds = block()
    options = {"op_types_to_quantize": PRODUCTS_ONLY, "per_channel": True}
    trained = onnx.load(narrowing.static(bench.save(model), bench.new_path(), feeds, **options))
    trained.producer_name = "pytorch"
    source, larger = bench.save(trained), [{"x": feeds[0]["x"] * 3}]
    expected = run_stock(source, larger, optimize=False)
    assert_close(run_stock(widened(bench, source), larger), expected, 0.1)


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
@pytest.mark.parametrize("ops", [None, [*PRODUCTS_ONLY, "Relu", "Clip"]])
@pytest.mark.parametrize(
    "layer",
    [
        "a = MatMul(x, w) c = Relu(a) h = Add(c, b)",
        "a = MatMul(x, w) c = Add(a, b) h = Relu(c)",
        "a = MatMul(x, w) h = Clip(a, low, high)",
        "a = MatMul(x, w) c = Add(a, b) h = Clip(c, low, high)",
        "a = MatMul(x, w) c = Clip(a, low, high) h = Add(c, x)",
        "a = Gemm(x, w, b) c = Clip(a, low, high) h = Add(c, b)",
    ],
)
def test_an_activation_that_the_quantizer_may_remove_is_never_lost(bench, layer, ops, form):
    numbers = {"low": np.float32(-0.5), "high": np.float32(0.7), "b": normal(64) / 4}
    weights = {"w": weight(64, 64, axis=1), "v": weight(64, 64, axis=1, seed=1)}
    original = bench.save(build(f"{layer} y = MatMul(h, v)", "float[N,64] x", **weights, **numbers))
    feeds, options = [{"x": normal(16, 64)}], {"op_types_to_quantize": ops, "per_channel": True}
    source = narrowing.static(original, bench.new_path(), feeds, form, **options)
    assert_close(run_stock(widened(bench, source), feeds), run_stock(original, feeds), 0.05)


def test_a_mask_value_that_rounds_to_infinity_stays_finite(bench):
    body = """m = DequantizeLinear(lowest, big, middle) h = Mul(hidden, m) a = MatMul(x, w)
        t = Add(a, h) q = QuantizeLinear(t, s, z) y = DequantizeLinear(q, s, z)"""
    mask = {"lowest": np.uint8(0), "big": np.float32(2.68e36), "middle": np.uint8(127)}
    inputs = "float[N,7] x, float[5] hidden"
    model = build(body, inputs, w=weight(7, 5, axis=1), **mask, **pair(-8, 8))
    feed = {"x": normal(3, 7), "hidden": np.float32([0, 0, 0, 0, 1])}
    [[y]] = run_stock(widened(bench, bench.save(model)), [feed])
    expected = np.where(feed["hidden"], -128 * 16 / 255, feed["x"] @ weight(7, 5, axis=1))
    np.testing.assert_allclose(y, expected, rtol=1e-5)


def test_integers_stay_for_whatever_needs_them(bench):
    """Here an op that we have no rule for, an output, and a reader with another scale."""
    body = """a = MatMul(x, w) q = QuantizeLinear(a, s, z) m = Max(q, z)
        b = DequantizeLinear(m, s, z) c = DequantizeLinear(q, other) y = Add(b, c)"""
    numbers = {"other": np.float32(0.01), **pair(-4, 4)}
    model = build(body, outputs="y q", w=weight(7, 5, axis=1), **numbers)
    model.graph.output[1].type.tensor_type.elem_type = onnx.TensorProto.UINT8
    assert "QuantizeLinear" in bench.check(model, precision="int8").ops


def test_the_bias_that_early_releases_round_on_each_run(bench):
    body = """q, s, z = DynamicQuantizeLinear(x) t = Mul(s, ws) d = Div(b, t) f = Floor(d)
        i = Cast<to=6>(f) r = Reshape(i, shape) c = ConvInteger(q, w, z, wz) a = Add(c, r)
        g = Cast<to=1>(a) u = Mul(s, ws) y = Mul(g, u)"""
    stored = {"w": (normal(8, 4, 3, 3) * 20 + 100).astype(np.uint8), "wz": np.uint8(100)}
    numbers = {"ws": np.float32(0.01), "b": (8,), "shape": integers(1, -1, 1, 1)}
    model = build(body, "float[N,4,5,5] x", **stored, **numbers)
    assert bench.check(model, tolerance=0.02, names=PASSES[2:], precision="int8").product.bias


def test_branches_that_share_a_quantized_weight(bench):
    branch = """() => (float[N,5] {0}) {{ c{0} = MatMulInteger(q, w, z) f{0} = Cast<to=1>(c{0})
        t{0} = Mul(ws, s) m{0} = Mul(t{0}, f{0}) {0} = {1}(m{0}) }}"""
    body = f"""q, s, z = DynamicQuantizeLinear(x)
        y = If(on) <then_branch = a {branch.format("u", "Relu")},
                    else_branch = b {branch.format("v", "Neg")}>"""
    stored = {"w": (normal(7, 5) * 20).astype(np.int8), "ws": np.linspace(1, 2, 5, dtype="f")}
    result = bench.check(
        build(body, "float[N,7] x, bool on", **stored), tolerance=0.02, precision="int8"
    )
    assert (len(result.products), len(result.stored)) == (2, 1)


def test_tables_and_weights_that_are_left_stay_small(bench):
    source, _ = quantized(bench, encoder, "QDQ")
    result = bench.optimize(source, precision="int8", exclude=["wk*"])
    stored = {each.name: each for each in unguarded(result.path).graph.initializer}
    assert stored["wk_quantized"].data_type == onnx.TensorProto.INT8
    (lookup,) = (node for node in unguarded(result.path).graph.node if node.op_type == "Gather")
    assert stored[lookup.input[0]].data_type == onnx.TensorProto.UINT8


def test_a_model_stays_quantized_if_the_passes_would_leave_most_of_it(bench):
    source, _ = quantized(bench, convnet, "QOperator")
    report = annc_opt.optimize(source, path := bench.new_path(), precision="int8", data_file="data")
    assert "use `all`" in report["products"][0]["reason"]
    assert op_types(path) == op_types(source)


def test_other_modes_say_what_int8_would_do(bench):
    source, _ = quantized(bench, recognizer, "dynamic")
    report = annc_opt.optimize(source, path := bench.new_path(), passes="all", precision="bf16")
    assert path.read_bytes() == source.read_bytes()
    (advice,) = report["warnings"]
    assert "`all --precision int8` would dequantize its weights and pack 3 of them" in advice
