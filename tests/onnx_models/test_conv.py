"""layout_conv in ONNX Runtime: what it fuses, where its regions end, and what it refuses."""

import numpy as np
import onnx
import pytest
from onnx_models.harness import build, feeds_for, function, integers, normal, weights_of
from onnx_models.random_convnets import Network

from annc_opt.passes.conv import payoff
from kpgemm.shared.format import PRECISIONS

IMAGE = "float[N,8,9,10] x"
FILTER = normal(8, 8, 3, 3) / 8
CONV = "Conv<pads=[1,1,1,1]>"
NUMBERS = {"zero": np.float32(0), "three": np.float32(3), "six": np.float32(6)}
STATISTICS = {"g": (8,), "b": (8,), "m": (8,), "v": np.abs(normal(8)) + 0.5}


@pytest.fixture(autouse=True)
def every_region_pays(monkeypatch):
    """These models are far too small to gain. test_conv_payoff.py tests that rule."""
    monkeypatch.setattr(payoff, "against_region", lambda *_: None)


def network(body, inputs=IMAGE, **options):
    """Only the weights that the body names are stored."""
    words = set(body.replace("(", " ").replace(")", " ").replace(",", " ").split())
    usual = {"w": FILTER, "u": FILTER[::-1], **NUMBERS, **STATISTICS}
    return build(body, inputs, **{k: v for k, v in usual.items() if k in words} | options)


def check(bench, model, calls, **options):
    return bench.check(model, calls, **{"tolerance": 1e-4, "names": ["layout_conv"]} | options)


def stock_ops(result):
    return [op for op in result.ops if not op.startswith(("Call", "Constant"))]


@pytest.mark.routing
def test_a_residual_block_is_two_calls_and_nothing_else(bench):
    model = network(f"""
        p = {CONV}(x, w) q = BatchNormalization(p, g, b, m, v) r = Relu(q)
        s = {CONV}(r, u, b) t = Add(x, s) y = Relu(t)""")
    result = check(bench, model, 2)
    assert stock_ops(result) == []
    fusions = [(p.kind, p.folded, p.bias, p.residual, p.activation) for p in result.products]
    assert fusions == [
        ("convolution", ("batch normalization",), True, False, "relu"),
        ("convolution", (), True, True, "relu"),
    ]
    _, calls = bench.routed.run(result.path, feeds_for(model))
    assert all(call.layout.startswith("conv") for call in calls)


@pytest.mark.parametrize(
    ("ending", "activation"),
    [
        ("y = Clip(p, zero, six)", "relu6"),
        ("y = HardSwish(p)", "hard-swish"),
        ("h = HardSigmoid<alpha=0.16666667>(p) y = Mul(h, p)", "hard-swish"),
        ("a = Add(p, three) c = Clip(a, zero, six) d = Mul(p, c) y = Div(d, six)", "hard-swish"),
        ("a = Add(three, p) c = Clip(a, zero, six) d = Div(c, six) y = Mul(d, p)", "hard-swish"),
        ("y = LeakyRelu<alpha=0.3>(p)", "leaky-relu"),
        ("y = PRelu(p, three)", "leaky-relu"),
        ("s = Sigmoid(p) y = Mul(p, s)", "silu"),
        ("y = Clip(p, zero, three)", "clip"),
        ("y = Clip(p, three, six)", "clip"),
        ("y = Clip(p, six, three)", None),
        ("y = Clip(p, zero)", None),
        ("h = HardSigmoid(p) y = Mul(h, p)", None),
        ("a = Add(p, three) c = Clip(a, zero, six) y = Mul(p, c)", None),
        ("a = Add(p, three) c = Clip(a, zero, six) d = Mul(p, c) y = Div(six, d)", None),
    ],
)
def test_activations(bench, ending, activation):
    model = network(f"p = {CONV}(x, w) {ending}")
    if "Div(six" in ending:  # which is infinite, or nearly, for half of the values
        result = bench.optimize(model, names=["layout_conv"])
    else:
        result = check(bench, model, 1)
    assert result.product.activation == activation
    assert bool(stock_ops(result)) == (activation is None)


@pytest.mark.parametrize(
    ("pad", "sizes", "is_folded"),
    [
        ("Pad(x, s)", (0, 0, 2, 0, 0, 0, 1, 3), True),
        ("Pad(x, s, zero)", (0, 0, 1, 1, 0, 0, 1, 1), True),
        ("Pad(x, s, three)", (0, 0, 1, 1, 0, 0, 1, 1), False),
        ('Pad<mode="reflect">(x, s)', (0, 0, 1, 1, 0, 0, 1, 1), False),
        ("Pad(x, s)", (0, 0, -1, 1, 0, 0, 1, 1), False),
        ("Pad(x, s)", (1, 0, 1, 1, 0, 0, 1, 1), False),
    ],
)
def test_only_zeros_around_the_image_are_folded(bench, pad, sizes, is_folded):
    result = check(bench, network(f"p = {pad} y = {CONV}(p, w)", s=integers(*sizes)), 1)
    assert stock_ops(result) == ([] if is_folded else ["Pad"])


def test_a_region_converts_only_at_its_edges(bench):
    body = f"""
        p = {CONV}(x, w) small = MaxPool<kernel_shape=[3,2], strides=[3,2]>(p)
        pooled = GlobalAveragePool(small) gate = Sigmoid(pooled) gated = Mul(small, gate)
        large = Resize<mode="linear">(gated, , scales) n = BatchNormalization(large, g, b, m, v)
        first, second = Split<axis=1>(n) joined = Concat<axis=1>(second, first)
        y = {CONV}(joined, u) size = Shape(p) z = Reshape(x, size)"""
    result = check(bench, network(body, outputs="y z", scales=np.float32([1, 1, 3, 2])), 6)
    assert "Transpose" not in result.ops


@pytest.mark.parametrize(
    ("ending", "outputs", "left"),
    [
        (f"y = {CONV}(j, wide)", "y", []),
        ("y = Conv(j, narrow, b) z = Conv<strides=[2,2]>(j, wide)", "y z", []),
        (f"y = {CONV}(j, wide)", "y j", ["Concat", "Transpose"]),
        ("y = Conv<group=3>(j, thin)", "y", ["Concat"]),
    ],
)
def test_a_join_that_only_convolutions_read_is_never_made(bench, ending, outputs, left):
    body = f"p = {CONV}(x, w) q = {CONV}(p, u) j = Concat<axis=1>(q, p, q) {ending}"
    filters = {"wide": (8, 24, 3, 3), "narrow": (8, 24, 1, 1), "thin": (3, 8, 1, 1)}
    model = network(body, outputs=outputs, **{k: v for k, v in filters.items() if k in ending})
    assert stock_ops(check(bench, model, 2 + ending.count("Conv"))) == left


def test_shapes_are_known_past_a_resize(bench):
    body = f"""
        p = Conv<strides=[1,2], pads=[1,1,1,1]>(x, w) large = Resize(p, , scales)
        q = {CONV}(x, u) y = Add(q, large)"""
    result = check(bench, network(body, scales=np.float32([1, 1, 1, 2])), 3)
    assert [product.residual for product in result.products] == [False, True]


def test_an_inner_image_that_is_also_an_output_is_transposed(bench):
    result = check(bench, network(f"p = {CONV}(x, w) y = {CONV}(p, u)", outputs="p y"), 2)
    assert stock_ops(result) == ["Transpose"]


def test_a_channels_last_model_loses_its_transposes(bench):
    body = f"""t = Transpose<perm=[0,3,1,2]>(x) p = {CONV}(t, w) y = Transpose<perm=[0,2,3,1]>(p)"""
    assert stock_ops(check(bench, network(body, "float[N,5,6,8] x"), 1)) == []


def test_a_transpose_between_two_regions_keeps_no_stock_convolution(bench):
    body = f"""p = {CONV}(x, w) t = Transpose<perm=[0,1,3,2]>(p) s = Add(p, t) y = {CONV}(s, u)"""
    result = check(bench, network(body, "float[N,8,6,6] x"), 2)
    assert "Conv" not in result.ops
    assert not any(stored.copy_reason for stored in result.stored)


@pytest.mark.parametrize("shape", ["N,8,1,1", "8,9,10", "1,N,8,9,10"])
def test_a_sum_that_broadcasts_is_not_a_residual(bench, shape):
    model = network(f"p = {CONV}(x, w) y = Add(p, r)", f"{IMAGE}, float[{shape}] r")
    assert not check(bench, model, 1).product.residual


def test_one_model_serves_every_image_size(bench):
    body = f"p = {CONV}(x, w) q = {CONV}(p, u) s = Add(q, r) y = {CONV}(s, w)"
    model = network(body, "float[N,8,H,W] x, float[A,8,B,C] r")
    sizes = [((1, 8, 1, 1),) * 2, ((2, 8, 30, 7),) * 2, ((2, 8, 5, 7), (1, 8, 1, 7))]
    check(bench, model, 3, feeds=[{"x": normal(*x), "r": normal(*r)} for x, r in sizes])


def test_convolutions_in_functions_and_branches(bench):
    block = function("Block (a, f) => (o)", f"t = {CONV}(a, f) o = Relu(t)")
    body = f"""
        p = local.Block(x, w)
        y = If(c) <then_branch = yes () => (float[N,8,9,10] s) {{ s = {CONV}(p, u) }},
                   else_branch = no () => (float[N,8,9,10] e) {{ e = local.Block(p, u) }}>"""
    model = network(body, f"{IMAGE}, bool c", functions=block)
    assert len(check(bench, model, 2).products) == 3


def test_unpacking_restores_each_filter_exactly(bench):
    filters = {"w": normal(19, 4, 3, 2), "u": normal(38, 1, 1, 5), "b": normal(19)}
    body = "p = Conv(x, w, b) y = Conv<group=19>(p, u)"
    result = check(bench, build(body, "float[N,4,6,9] x", **filters), 2)
    restored = weights_of(bench.unpack(result.path))
    assert restored.keys() == filters.keys()
    for name, values in filters.items():
        np.testing.assert_array_equal(restored[name], values, strict=True)


def test_a_filter_under_two_normalizations_is_stored_once(bench):
    body = f"""
        p = {CONV}(x, w) q = BatchNormalization(p, g, b, m, v)
        r = {CONV}(q, w) y = BatchNormalization(r, b, g, m, v)"""
    (stored,) = check(bench, network(body), 3).stored
    assert (len(stored.products), stored.copy_reason) == (2, None)


@pytest.mark.parametrize("precision", PRECISIONS[1:])
def test_every_layer_but_a_depthwise_one_takes_a_lossy_precision(bench, precision):
    body = f"p = Conv<group=70>(x, w) q = {CONV}(p, d) y = Conv<strides=[2,1]>(q, u, b)"
    weights = {"w": (70, 1, 3, 3), "d": (96, 70, 3, 3), "u": (33, 96, 1, 1), "b": (33,)}
    model = network(body, "float[N,70,8,10] x", **weights)
    result = check(bench, model, 3, precision=precision, tolerance=0.1)
    stored = {each.weight: each.format.precision for each in result.stored}
    assert stored == {"w": "f32", "d": precision.removesuffix("-fast"), "u": precision}


def test_an_excluded_convolution_splits_its_region(bench):
    model = network(f"p = {CONV}(x, w) q = {CONV}(p, u) y = {CONV}(q, w)")
    result = check(bench, model, 2, exclude=["u"])
    assert (stock_ops(result), result.reasons) == (["Conv"], ["excluded by --exclude u"])


@pytest.mark.parametrize(
    ("body", "options", "reason"),
    [
        ("y = Conv(x, f)", {"inputs": f"{IMAGE}, float[8,8,3,3] f"}, "its filter is not constant"),
        ("y = Conv(x, w)", {"inputs": "float[N,2,3,3,3] x", "w": (4, 2, 2, 2, 2)}, "only 1-D and"),
        ("y = Conv(x, w)", {"inputs": "double[N,8,5,5] x", "w": np.float64(FILTER)}, "float64"),
        ('y = Conv<auto_pad="SAME_UPPER", dilations=[2,2]>(x, w)', {}, "hosts differ"),
        ("y = Conv<kernel_shape=[2,2]>(x, w)", {}, "kernel_shape"),
        ("y = Conv<strides=[0,1]>(x, w)", {}, "out of range"),
        ("y = Conv<strides=[1]>(x, w)", {}, "out of range"),
        ("y = Conv<pads=[1,1,1,-1]>(x, w)", {}, "out of range"),
        ("y = Conv<group=3>(x, w)", {}, "out of range"),
        ("y = Conv(x, w, b)", {"b": (7,)}, "does not fit"),
        ("y = Conv(x, w)", {"opset": 6}, "opset is 6"),
    ],
)
def test_refusals(bench, body, options, reason):
    result = bench.optimize(network(body, **options), names=["layout_conv"])
    (given,) = result.reasons
    assert reason in given
    assert result.path.read_bytes() == result.source.read_bytes()


def test_the_passes_work_one_after_the_other(bench):
    body = f"p = {CONV}(x, w) q = GlobalMaxPool(p) f = Flatten(q) y = MatMul(f, k)"
    model = network(body, k=(8, 5))
    together = check(bench, model, 3, names=["all"])
    for first, second in (("layout_conv", "layout_matmul"), ("layout_matmul", "layout_conv")):
        halfway = bench.optimize(model, names=[first])
        result = check(bench, halfway.path, 3, names=[second])
        assert result.ops == together.ops


@pytest.mark.parametrize("seed", range(24))
def test_random_networks(bench, seed):
    network = Network(seed)
    model, feeds = network.model(), network.feeds()
    result = check(bench, model, None, feeds=feeds)
    _, calls = bench.routed.run(result.path, feeds[:1], threads=2)
    convolutions = sum(node.op_type == "Conv" for node in model.graph.node)
    assert sum(call.layout.startswith("conv") for call in calls) == convolutions


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [False, True], ids=["script", "dynamo"])
def test_pytorch(bench, dynamo):
    torch = pytest.importorskip("torch")
    pytest.importorskip("onnxscript")
    nn = torch.nn

    class Stage(nn.Module):
        def __init__(self):
            super().__init__()
            self.first = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Hardswish())
            self.middle = nn.Sequential(nn.ZeroPad2d((2, 0, 1, 1)), nn.Conv2d(4, 4, 3), nn.ReLU6())
            self.last = nn.Sequential(nn.Upsample(scale_factor=2), nn.Conv2d(8, 5, 1))

        def forward(self, x):
            a, b = self.first(x).chunk(2, 1)
            return self.last(torch.cat([a, self.middle(b)], 1)).mean((2, 3))

    torch.manual_seed(0)
    path, example = bench.new_path(), (torch.randn(2, 3, 9, 9),)
    torch.onnx.export(Stage().eval(), example, path, input_names=["x"], dynamo=dynamo)
    result = check(bench, path, 5, feeds=feeds_for(onnx.load(path)))
    assert [product.activation for product in result.products] == ["hard-swish", "relu6", None]
    assert not {"Transpose", "Pad"} & set(result.ops)
