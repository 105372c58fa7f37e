"""layout_conv on ONNX's ConvTranspose."""

import numpy as np
import pytest
from onnx_models.harness import build, feeds_for, normal, weights_of

from annc_opt.passes.conv import payoff
from kpgemm.shared.format import PRECISIONS

STATISTICS = {"g": (6,), "b": (6,), "m": (6,), "v": np.abs(normal(6)) + 0.5}
DOUBLING = "ConvTranspose<strides=[2,2], pads=[1,1,1,1], output_padding=[1,1]>"


@pytest.fixture(autouse=True)
def every_region_pays(monkeypatch):
    """These models are far too small to gain. test_conv_payoff.py tests that rule."""
    monkeypatch.setattr(payoff, "against_region", lambda *_: None)


def check(bench, model, calls, **options):
    return bench.check(model, calls, **{"tolerance": 1e-4, "names": ["layout_conv"]} | options)


@pytest.mark.routing
def test_a_decoder_is_one_region_and_takes_what_follows_each_layer(bench):
    body = f"""
        down = Conv<strides=[2,2], pads=[1,1,1,1]>(x, w)
        p = {DOUBLING}(down, u, b) q = BatchNormalization(p, g, b, m, v) r = Add(q, x) s = Relu(r)
        mixed = Conv(s, mix) joined = Concat<axis=1>(s, mixed)
        t = ConvTranspose<strides=[2,2]>(joined, last) y = Sigmoid(t)"""
    weights = {"w": (9, 6, 3, 3), "u": (9, 6, 3, 3), "mix": (5, 6, 1, 1), "last": (11, 2, 2, 2)}
    weights = {name: normal(*shape) / 8 for name, shape in weights.items()}
    model = build(body, "float[N,6,8,10] x", **weights, **STATISTICS)
    result = check(bench, model, 4)
    assert set(result.ops) <= {"Call", "Transpose"}
    fusions = [(p.folded, p.bias, p.residual, p.activation) for p in result.products[1::2]]
    assert fusions == [
        (("batch normalization",), True, True, "relu"),
        ((), False, False, "sigmoid"),
    ]
    _, calls = bench.routed.run(result.path, feeds_for(model, [1]))
    assert [call.layout for call in calls[1::2]] == ["conv-transposed"] * 2


@pytest.mark.parametrize(
    "attributes", ["strides=[1,2]", "strides=[3,2], pads=[0,1,0,2], output_padding=[0,1]"]
)
def test_a_converters_spelling_of_a_channels_last_signal(bench, attributes):
    body = f"""
        row = Unsqueeze(x, one) first = Transpose<perm=[0,3,1,2]>(row)
        p = ConvTranspose<{attributes}>(first, w) last = Transpose<perm=[0,2,3,1]>(p)
        line = Squeeze(last, one) scaled = Mul(line, g)
        shifted = Add(scaled, b) y = Relu(shifted)"""
    weights = {"w": (4, 6, 1, 3), "g": (6,), "b": (6,), "one": np.array([1])}
    result = check(bench, build(body, "float[N,6,4] x", **weights), 1)
    assert (result.ops, result.product.op.window.rank) == (["Call"], 1)


@pytest.mark.parametrize("groups", [1, 2, 6])
@pytest.mark.parametrize("opset", [7, 17])
def test_unpack_restores_the_op_and_its_filter(bench, groups, opset):
    body = f"y = ConvTranspose<strides=[2,3], group={groups}>(x, w)"
    model = build(body, "float[N,6,4,5] x", opset=opset, w=(6, 3, 3, 2))
    result = check(bench, model, 1)
    before, after = weights_of(result.source), weights_of(bench.unpack(result.path))
    assert [each.tobytes() for each in after.values()] == [before["w"].tobytes()]


def random_layer(rng, name):
    """Its node, the type of its input, and the shapes of its weights."""

    def pick(choices, count=None):
        return rng.choice(choices, count).tolist()

    rank, groups = pick([1, 2]), pick([1, 1, 2, 5])
    depth, width = pick([1, 1, 3, 17], 2)
    size, strides = pick([1, 2, 3, 4, 5], rank), pick([1, 2, 2, 3, 4], rank)
    dilations, sides = pick([1, 1, 2], rank), pick(range(6, 10), rank)
    added = [pick(range(stride)) for stride in strides]
    uncut = (np.array(sides) - 1) * strides + (np.array(size) - 1) * dilations + 1
    automatic = {"auto_pad": f'"{pick(["SAME_UPPER", "SAME_LOWER", "VALID"])}"'}
    near = uncut + [pick(range(-3, stride)) for stride in strides]
    wanted = {"output_shape": np.maximum(near, sides).tolist()}
    choices = [
        {"pads": pick([0, 1, 2], 2 * rank), "output_padding": added},
        {"pads": pick([0, 1, 2], 2 * rank)},
        automatic,
        wanted | {"output_padding": added},
        wanted | automatic,
    ]
    given = {"strides": strides, "dilations": dilations, "group": groups} | choices[pick(range(5))]
    attributes = ", ".join(f"{key}={value}" for key, value in given.items())
    weights = {f"w{name}": (groups * depth, width, *size)}
    weights |= {f"b{name}": (groups * width,)} if pick([0, 1]) else {}
    node = f"y{name} = ConvTranspose<{attributes}>(x{name}, {', '.join(weights)})"
    return node, f"float[N,{groups * depth},{','.join(map(str, sides))}] x{name}", weights


@pytest.mark.parametrize("seed", range(4))
def test_random_layers(bench, seed):
    rng, count = np.random.default_rng(seed), 25
    nodes, inputs, weights = zip(*(random_layer(rng, at) for at in range(count)), strict=True)
    outputs = " ".join(f"y{at}" for at in range(count))
    stored = {name: shape for each in weights for name, shape in each.items()}
    check(bench, build(" ".join(nodes), ", ".join(inputs), outputs, **stored), count)


def test_a_signal_of_any_length_keeps_its_nans_to_itself(bench):
    body = "y = ConvTranspose<strides=[2], pads=[1,1], output_padding=[1]>(x, w)"
    feeds = [{"x": normal(1, 4, length)} for length in (1, 2, 33)]
    feeds[-1]["x"][0, 0, [5, 20]] = np.nan, np.inf
    check(bench, build(body, "float[1,4,T] x", w=(4, 5, 3)), 1, feeds=feeds)


@pytest.mark.parametrize("precision", PRECISIONS[1:])
def test_every_precision(bench, precision):
    model = build(f"y = {DOUBLING}(x, w)", "float[N,64,9,10] x", w=(64, 32, 3, 3))
    result = check(bench, model, 1, precision=precision, tolerance=3e-2)
    assert [each.format.precision for each in result.stored] == [precision]


@pytest.mark.parametrize("precision", ["int8", "int16"])
@pytest.mark.parametrize(("groups", "is_integer"), [(1, True), (2, True), (256, False)])
def test_integer_kernels_run_unless_the_layer_is_depthwise(bench, precision, groups, is_integer):
    body = f"y = ConvTranspose<strides=[4], pads=[2,2], group={groups}>(x, w)"
    model = build(body, "float[N,256,50] x", w=(256, 256 // groups, 8))
    result = check(bench, model, 1, precision=precision, tolerance=3e-2)
    _, (call,) = bench.routed.run(result.path, feeds_for(model, [1]))
    assert (call.layout, f"+{precision}" in call.isa) == ("conv-transposed", is_integer)


@pytest.mark.parametrize(
    ("attributes", "reason"),
    [
        ("strides=[2], output_shape=[9]", "we cannot tell how its output's size"),
        ('strides=[2], auto_pad="SAME_UPPER", output_padding=[1]', "ONNX and its runtime differ"),
        ("strides=[2], output_padding=[2]", "out of range"),
        ("strides=[2], output_padding=[-1]", "out of range"),
        ("strides=[2], output_padding=[1,1]", "out of range"),
        ("strides=[0]", "out of range"),
        ("strides=[2,2]", "out of range"),
        ("pads=[-1,0]", "out of range"),
        ("pads=[1]", "out of range"),
        ("group=3", "out of range"),
        ("group=0", "not those of a convolution"),
        ("kernel_shape=[2]", "its kernel_shape"),
    ],
)
def test_refusals(bench, attributes, reason):
    model = build(f"y = ConvTranspose<{attributes}>(x, w)", "float[1,4,T] x", w=(4, 5, 3))
    (given,) = bench.optimize(model, names=["layout_conv"]).reasons
    assert reason in given
