"""Where the host's answer is not the one that a reading of the schema would expect."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx_models.harness import (
    HOST_RELEASE,
    NEWEST_OPSET,
    assert_close,
    build,
    integers,
    normal,
    run_stock,
)
from onnx_models.random_attention import LOWEST

import annc_opt
from annc_opt.formats.onnx import load
from annc_opt.passes.conv import payoff

ALL = ("all",)


@pytest.fixture(autouse=True)
def every_region_pays(monkeypatch):
    monkeypatch.setattr(payoff, "against_region", lambda *_: None)


def answer(bench, model, feed, kernel):
    """The first output after `all`. It is the host's, with the flag on and off."""
    result = bench.optimize(model, names=ALL)
    expected = run_stock(result.source, [feed])
    routed, calls = bench.routed.run(result.path, [feed])
    assert any(call.layout.startswith(kernel) for call in calls)
    assert_close(routed, expected, 1e-4)
    assert_close(run_stock(result.path, [feed]), expected, 1e-4)
    return routed[0][0]


def after_conv(body, opset=17):
    """The convolution changes nothing, but starts a region."""
    weight = np.ones((1, 1, 1), np.float32)
    return build(f"c = Conv(x, w) {body}", "float[N,1,L] x", opset=opset, w=weight)


@pytest.mark.skipif(HOST_RELEASE < (1, 21), reason="older hosts give an empty tensor")
@pytest.mark.parametrize(
    ("pool", "opset", "expected"),
    [
        ("MaxPool<kernel_shape=[8], strides=[8]>", 17, 4),
        ("AveragePool<kernel_shape=[8], strides=[8]>", 17, 10 / 4),
        ("AveragePool<kernel_shape=[8], strides=[8], count_include_pad=1>", 18, 10 / 8),
        ("AveragePool<kernel_shape=[8], strides=[8], count_include_pad=1>", 19, 10 / 4),
    ],
)
def test_pool_of_an_image_smaller_than_its_window(bench, pool, opset, expected):
    feed = {"x": np.float32([[[1, 2, 3, 4]]])}
    assert answer(bench, after_conv(f"y = {pool}(c)", opset), feed, "pool") == [[[expected]]]


@pytest.mark.parametrize(("channels", "size"), [(1, (3,)), (3, (1, 1)), (32, (3, 3))])
def test_padding_around_an_empty_image_gives_the_bias(bench, channels, size):
    sides, pads = ",".join("HW"[: len(size)]), [6] * 2 * len(size)
    weights = {"w": (32, channels, *size), "b": normal(32)}
    model = build(f"y = Conv<pads={pads}>(x, w, b)", f"float[N,{channels},{sides}] x", **weights)
    y = answer(bench, model, {"x": normal(1, channels, *[9, 0][-len(size) :])}, "conv")
    assert y.size
    assert (np.moveaxis(y, 1, -1) == weights["b"]).all()


@pytest.mark.parametrize(
    ("body", "weights"),
    [
        ("y = MaxPool<kernel_shape=[2], strides=[2], pads=[1,1], ceil_mode=1>(x)", {}),
        ('y = MaxPool<kernel_shape=[3], dilations=[2], auto_pad="SAME_UPPER">(x)', {}),
        (
            'y = ConvTranspose<strides=[2], auto_pad="SAME_UPPER", output_padding=[1]>(x, w)',
            {"w": (2, 2, 3)},
        ),
        ('y = Resize(x, "", scales)', {"scales": np.float32([1, 1, 2.3])}),
        (
            "y = Slice(x, last, end, last, last)",
            {"last": integers(-1), "end": integers(2**63 - 1)},
        ),
    ],
)
@pytest.mark.parametrize("length", [10, 11])
def test_no_size_is_inferred_that_the_host_does_not_give(bench, body, weights, length):
    path = bench.save(
        build(f"{body} z = Concat<axis=2>(y, x)", f"float[1,2,{length}] x", "z", **weights)
    )
    [[z]] = run_stock(path, [{"x": normal(1, 2, length)}], optimize=False)
    with load(path).viewed() as view:
        inferred = list(view.nodes)[-1].result.shape
    assert inferred in ((1, 2, None), z.shape) or (inferred is None and "Slice" in body)


def test_a_declared_size_of_minus_one_is_free(bench):
    model = build("y = Concat<axis=0>(x, w)", "float[1,7] x", w=(5, 7))
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = -1
    with load(bench.save(model)).viewed() as view:
        assert [node.result.shape for node in view.nodes] == [(None, 7)]


def weights_of_keys(bench, op, inputs, opset=17, **feed):
    """Attention whose scores are all 0 and whose values are one-hot, so it gives its weights."""
    keys = np.eye(3, dtype=np.float32)[None]
    names = ", ".join(name if name in feed else '""' for name in inputs.split())
    kinds = {"f": "float", "b": "bool", "i": "int32"}
    declared = [f"{kinds[x.dtype.kind]}[{','.join('?' * x.ndim)}] {n}" for n, x in feed.items()]
    operands, constants = "q, v, v", {}
    if "com.microsoft.Attention" in op:
        operands = "v, w, b"
        constants = {"w": np.eye(3, 9, 6, np.float32), "b": np.zeros(9, np.float32)}
    signature = ", ".join(["float[B,L,3] v", *declared])
    body = f"q = Sub(v, v) y = {op}({operands}, {names})"
    model = build(body, signature, opset=opset, ir=10, **constants)
    return answer(bench, model, {"v": keys, **feed}, "attention")[0]


THIRDS, FIRST, NONE = [1 / 3] * 3, [1, 0, 0], [0, 0, 0]


@pytest.mark.skipif(NEWEST_OPSET < 25 or HOST_RELEASE < (1, 32), reason="needs its formula")
@pytest.mark.parametrize(
    ("opset", "mask", "expected"),
    [
        (24, [[LOWEST] * 3, [-np.inf] * 3, [LOWEST, -np.inf, -np.inf]], [NONE, NONE, NONE]),
        (25, [[LOWEST] * 3, [-np.inf] * 3, [LOWEST, -np.inf, -np.inf]], [THIRDS, NONE, FIRST]),
        (25, [[0.0], [0.0], [-np.inf]], [FIRST, FIRST, NONE]),  # keys past the mask are hidden
        (25, [True, True], [[0.5, 0.5, 0]] * 3),
    ],
)
def test_masks_of_the_standard_op(bench, opset, mask, expected):
    mask = np.array(mask)
    mask = mask if mask.dtype == bool else np.float32(mask)
    op = "Attention<q_num_heads=1, kv_num_heads=1>"
    np.testing.assert_allclose(weights_of_keys(bench, op, "mask", opset, mask=mask), expected)


@pytest.mark.parametrize(
    ("padding", "expected"),
    [
        ([2], [0.5, 0.5, 0]),  # the end
        ([2, 1], [0, 1, 0]),  # and the start
        ([2, 1, 3, 0, 3], [0.5, 0.5, 0]),  # and offsets, which the CPU ignores
        ([[0]], THIRDS),  # a single column is ignored
    ],
)
def test_paddings_of_the_op_with_a_weight(bench, padding, expected):
    op = "com.microsoft.Attention<num_heads=1, mask_filter_value=-1e30>"
    weights = weights_of_keys(bench, op, "padding", padding=np.int32(padding))
    np.testing.assert_allclose(weights, [expected] * 3)


@pytest.mark.skipif(HOST_RELEASE < (1, 29), reason="older hosts add the two in another order")
def test_a_row_that_both_the_mask_and_the_bias_hide(bench):
    """In float32, the bias loses its -1 unless it is added first."""
    op = "com.microsoft.MultiHeadAttention<num_heads=1, mask_filter_value=-1.0>"
    model = build(
        f'y = {op}(q, k, v, "", padding, bias)',
        "float[1,1,2] q, float[1,2,2] k, float[1,2,2] v, int32[1,2] padding, float[1,1,1,2] bias",
    )
    model.graph.node[0].attribute.append(onnx.helper.make_attribute("scale", 1.0))
    feed = {"q": [[[1, 0]]], "k": [[[1e9, 0], [0, 0]]], "v": [np.eye(2)], "bias": [[[[-1e9, 0]]]]}
    feed = {name: np.float32(x) for name, x in feed.items()} | {"padding": np.int32([[0, 1]])}
    y = answer(bench, model, feed, "attention")
    np.testing.assert_allclose(y.ravel(), np.array([1, np.e]) / (1 + np.e), rtol=1e-6)


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("y = com.microsoft.MultiHeadAttention<num_heads=1, unidirectional=2>(x, x, x)", "sets"),
        ("y = com.microsoft.MultiHeadAttention<num_heads=1, sinks=0>(x, x, x)", "sets sinks"),
        ("y = com.microsoft.FusedMatMul<transC=1>(x, w)", "sets transC"),
        ('y = com.microsoft.MultiHeadAttention<num_heads=1>(x, x, x, "", "", "", p, p)', "cache"),
        ("y = Attention<q_num_heads=1, kv_num_heads=1, softcap=-1.0>(x, x, x)", "soft cap"),
    ],
)
def test_a_form_that_we_have_not_checked_is_left_alone(bench, body, reason):
    model = build(body, "float[B,L,4] x, float[B,1,P,4] p", opset=23, w=(4, 4))
    result = bench.optimize(model, names=ALL)
    assert reason in result.reasons[0]
    assert result.path.read_bytes() == result.source.read_bytes()


def test_an_older_host_keeps_the_masked_attention_that_it_runs_differently(bench, monkeypatch):
    monkeypatch.setattr(onnxruntime, "__version__", "1.27.0")
    body = "y = Attention<q_num_heads=1, kv_num_heads=1, is_causal=1>(x, x, x)"
    [reason] = bench.optimize(build(body, "float[B,L,4] x", opset=23), names=ALL).reasons
    assert "before 1.28" in reason


SPELLED = """kt = Transpose<perm=[0,2,1]>(k) s = MatMul(q, kt) {masking}
    p = Softmax<axis=-1>(t) y = MatMul(p, k)"""


@pytest.mark.parametrize(
    ("masking", "mask"),
    [("t = Add(s, m)", normal(1, 4, 6)), ("t = Where(m, s, low)", normal(1, 4, 6) > 0)],
)
def test_one_query_gives_a_row_for_each_row_of_its_mask(bench, masking, mask):
    kind = "bool" if mask.dtype == bool else "float"
    inputs = f"float[B,L,8] q, float[B,S,8] k, {kind}[B,R,S] m"
    model = build(SPELLED.format(masking=masking), inputs, low=np.float32(-1e9))
    feed = {"q": normal(1, 1, 8), "k": normal(1, 6, 8), "m": mask}
    assert answer(bench, model, feed, "attention").shape == (1, 4, 8)


def cross_attention(*axes):
    model = build(
        """q = MatMul(x, a) k = MatMul(z, b) v = MatMul(z, c)
        y = com.microsoft.MultiHeadAttention<num_heads=2>(q, k, v)""",
        "float[?,?,8] x, float[?,?,8] z",
        **dict.fromkeys("abc", (8, 8)),
    )
    for declared in model.graph.input:
        for axis, name in zip(declared.type.tensor_type.shape.dim, axes, strict=False):
            axis.dim_param = name
    return model


@pytest.mark.parametrize("axes", [("?", "?"), ("batch", "sequence")])
@pytest.mark.parametrize("lengths", [(5, 7), (7, 5)])
def test_axes_that_share_a_name_may_differ(bench, axes, lengths):
    model = cross_attention(*axes)
    feed = {name: normal(2, length, 8) for name, length in zip("xz", lengths, strict=True)}
    assert answer(bench, model, feed, "attention").shape == (2, lengths[0], 8)
    assert onnx.load(bench.optimize(model, names=ALL).path).graph.input == model.graph.input


@pytest.mark.parametrize("join", ["Add", "Concat<axis=1>"])
def test_axes_that_the_graph_joins_keep_their_name(bench, join):
    body = f"a = MatMul(x, w) y = {join}(a, z)"
    result = bench.optimize(build(body, "float[N,7] x, float[N,5] z", w=(7, 5)))
    assert result.products
    assert "Reshape" not in result.ops


ROUNDED = {
    "pair": "r = QuantizeLinear(h, step) g = DequantizeLinear(r, step)",
    "dynamic": "r, s, o = DynamicQuantizeLinear(h) g = DequantizeLinear(r, s, o)",
    "weight": "u = DequantizeLinear(bytes, step) g = MatMul(h, u)",
}


@pytest.mark.parametrize("form", ROUNDED)
@pytest.mark.parametrize("precision", ["f32", "bf16"])
def test_a_quantized_model_is_copied_as_it_is(bench, form, precision):
    body = f"n = LayerNormalization(x, b) h = MatMul(n, w) {ROUNDED[form]} y = MatMul(g, w)"
    weights = {"w": (7, 7), "b": (7,), "step": np.float32(0.1), "bytes": np.eye(7, dtype=np.int8)}
    source, path = bench.save(build(body, **weights)), bench.new_path()
    report = annc_opt.optimize(source, path, passes="all", precision=precision)
    assert path.read_bytes() == source.read_bytes()
    assert all("quantized" in row["reason"] for row in report["products"] + report["fusions"])


def test_quantized_inputs_and_tables_do_not_make_a_model_quantized(bench):
    body = "r = Gather(bytes, ids) x = DequantizeLinear(r, step) y = MatMul(x, w)"
    weights = {"w": (7, 5), "step": np.float32(0.1), "bytes": np.eye(7, dtype=np.int8)}
    bench.check(build(body, "int64[N] ids", **weights), feeds=[{"ids": integers(1, 4)}])
