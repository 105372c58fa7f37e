"""What lies between convolutions stays channels-last, and gives the host's answers."""

import itertools

import numpy as np
import onnx
import pytest
from onnx_models.harness import HOST_RELEASE, NEWEST_OPSET, build, integers, normal
from onnx_models.test_conv import CONV, check, network, stock_ops

from annc_opt.formats.onnx.ops.form import read_tags
from annc_opt.passes.conv import payoff

ANY_IMAGE = "float[N,8,H,W] x"
SIGNAL = "float[N,8,T] x"
LINES = {"w": normal(8, 8, 3) / 5, "u": normal(8, 8, 3, seed=1) / 5}
LINE = "Conv<pads=[1,1]>"


@pytest.fixture(autouse=True)
def every_region_pays(monkeypatch):
    monkeypatch.setattr(payoff, "against_region", lambda *_: None)


def between(steps, inputs=ANY_IMAGE, **options):
    """The steps lead from p to q."""
    if inputs.startswith(SIGNAL):
        return network(f"p = {LINE}(x, w) {steps} y = {LINE}(q, u)", inputs, **LINES | options)
    return network(f"p = {CONV}(x, w) {steps} y = {CONV}(q, u)", inputs, **options)


def tagged(result):
    return [
        read_tags(node) for node in onnx.load(result.path).graph.node if node.domain == "kpgemm"
    ]


def kinds(result):
    return [op.kind for op in tagged(result)]


def formulas(result):
    found = (op for op in tagged(result) if op.kind == "formula")
    return [" ".join(step.function for step in op.steps) for op in found]


def assert_one_region(result):
    """Only the first convolution reads channels-first, and only the last writes so."""
    layers = [op for op in tagged(result) if op.kind == "conv"]
    assert not any(op.reads_channels_first for op in layers[1:])
    assert not any(op.writes_channels_first for op in layers[:-1])


def images(*shapes):
    return [{"x": normal(*shape)} for shape in shapes]


MODES = ["linear", "floor", "ceil"]
MODES += ["round_prefer_floor", "round_prefer_ceil"] * (HOST_RELEASE >= (1, 32))
MAPPINGS = ["asymmetric", "half_pixel", "pytorch_half_pixel", "align_corners"]
MAPPINGS += ["tf_half_pixel_for_nn"]  # until opset 13


def resize(mode, mapping):
    way = 'mode="linear"' if mode == "linear" else f'nearest_mode="{mode}"'
    return f'Resize<{way}, coordinate_transformation_mode="{mapping}">'


@pytest.mark.routing
@pytest.mark.parametrize("rank", [1, 2])
@pytest.mark.parametrize(("mode", "mapping"), list(itertools.product(MODES, MAPPINGS)))
def test_a_resize_to_computed_sizes(bench, mode, mapping, rank):
    steps = f"""
        whole = Shape(p) kept = Slice(whole, none, two) sizes = Concat<axis=0>(kept, sides)
        q = {resize(mode, mapping)}(p, empty, empty, sizes)"""
    inputs = f"{SIGNAL if rank == 1 else ANY_IMAGE}, int64[{rank}] sides"
    constants = {"none": integers(0), "two": integers(2), "empty": np.float32([])}
    model = between(steps, inputs, opset=12, **constants)
    sizes = np.random.default_rng(rank).integers(1, 30, (60, 2, rank)).tolist()
    sizes += [[[7, 300][-rank:], [7, 701][-rank:]], [[5] * rank] * 2]
    feeds = [{"x": normal(2, 8, *old), "sides": integers(*new)} for old, new in sizes]
    result = check(bench, model, 3, feeds=feeds)
    assert kinds(result) == ["conv", "resample", "conv"]
    assert "Transpose" not in result.ops


@pytest.mark.parametrize(
    ("node", "opset"),
    [
        *((f"{resize(*way)}(p, , scales)", 13) for way in itertools.product(MODES, MAPPINGS[:4])),
        (f"{resize('linear', 'half_pixel')}(p, , scales)", NEWEST_OPSET),
        *((f'Resize<mode="{mode}">(p, scales)', 10) for mode in ("nearest", "linear")),
        *((f'Upsample<mode="{mode}">(p, scales)', 9) for mode in ("nearest", "linear")),
    ],
)
def test_a_resize_by_any_scales(bench, node, opset):
    steps = f"scales = Concat<axis=0>(ones, given) q = {node}"
    model = between(steps, f"{ANY_IMAGE}, float[2] given", opset=opset, ones=np.float32([1, 1]))
    choices = [1, 1.02, 1.5, 2, 2.3, 10 / 3, *([] if opset == 9 else [0.5, 0.7, 1 / 3])]
    random = np.random.default_rng(opset)
    feeds = [
        {"x": normal(1, 8, *random.choice([3, 4, 10, 13], 2)), "given": np.float32(scales)}
        for scales in itertools.product(choices, repeat=2)
    ]
    assert kinds(check(bench, model, 3, feeds=feeds)) == ["conv", "resample", "conv"]


@pytest.mark.parametrize(
    ("steps", "constants"),
    [
        ("q = Resize(p, , , given)", {}),  # which may change the batch
        ("q = Resize(p, , s)", {"s": np.float32([2, 1, 1.5, 1.5])}),
        ('q = Resize<mode="cubic">(p, , s)', {"s": np.float32([1, 1, 1.5, 1.5])}),
        ('q = Resize<mode="linear", antialias=1>(p, , s)', {"s": np.float32([1, 1, 0.5, 0.5])}),
        ("q = Resize<axes=[3,2]>(p, , s)", {"s": np.float32([1.5, 1])}),
    ],
)
def test_other_resizes_stay_with_the_host(bench, steps, constants):
    model = between(steps, f"{ANY_IMAGE}, int64[4] given", opset=18, **constants)
    check(bench, model, 2, feeds=[{"x": normal(2, 8, 6, 7), "given": integers(3, 8, 9, 9)}])


@pytest.mark.parametrize(("filters", "calls"), [(1, 1), (8, 2)])
def test_a_last_resize_of_few_channels_stays_with_the_host(bench, filters, calls):
    body = 'p = Conv(x, w) y = Resize<mode="linear">(p, , scales)'
    check(bench, network(body, w=(filters, 8, 1, 1), scales=np.float32([1, 1, 2.5, 2.5])), calls)


def test_a_join_of_resized_parts_is_never_made_though_its_shape_is_read(bench):
    steps = f"""
        small = Conv<strides=[2,2]>(p, w) size = Shape(p)
        large = Resize<mode="linear">(small, , , size) j = Concat<axis=1>(p, large)
        q = {CONV}(j, wide) whole = Shape(j) z = ConstantOfShape(whole)"""
    model = between(steps, outputs="y z", wide=(8, 16, 3, 3))
    result = check(bench, model, 5, feeds=images((2, 8, 9, 12), (1, 8, 4, 3)))
    assert [op.parts for op in tagged(result) if op.kind == "conv"][2] == (8, 8)


GROUP_NORM = """
    a = Reshape(p, grouped) n = InstanceNormalization<epsilon=0.01>(a, g4, b4)
    s = Shape(p) r = Reshape(n, s)"""
GROUPED = {"grouped": integers(0, 4, -1), "g4": (4,), "b4": (4,)}
SPELLED_NORM = """
    mean = ReduceMean<axes=[2]>(p) d = Sub(p, mean) square = Mul(d, d)
    variance = ReduceMean<axes=[-1]>(square) e = Add(variance, three) root = Sqrt(e)
    r = Div(d, root)"""


@pytest.mark.routing
@pytest.mark.parametrize(
    ("steps", "inputs", "options", "formula"),
    [
        ("r = InstanceNormalization(p, g, b)", ANY_IMAGE, {"opset": 7}, "sub mul add"),
        ("r = InstanceNormalization(p, g, b)", SIGNAL, {"b": np.zeros(8, "f")}, "sub mul"),
        ("r = GroupNormalization<num_groups=2>(p, g, b)", ANY_IMAGE, {"opset": 21}, "sub mul add"),
        (GROUP_NORM, ANY_IMAGE, GROUPED, "sub mul add"),
        (GROUP_NORM, SIGNAL, GROUPED | {"opset": 11}, "sub mul add"),
        (SPELLED_NORM, SIGNAL, {}, "sub div"),
    ],
)
def test_a_norm_and_its_activation_are_two_calls(bench, steps, inputs, options, formula):
    if options.get("opset", 0) > NEWEST_OPSET:
        pytest.skip("this host lacks the op")
    model = between(f"{steps} t = Sigmoid(r) q = Mul(r, t)", inputs, **options)
    shapes = [(3, 8, 41), (1, 8, 9000)] if inputs == SIGNAL else [(3, 8, 5, 7), (1, 8, 90, 101)]
    result = check(bench, model, 4, feeds=images(*shapes))
    assert (kinds(result)[1], formulas(result)) == ("moments", [f"{formula} silu"])
    assert_one_region(result)


def test_a_norm_over_time_is_not_reported_as_left_alone(bench):
    model = between(f"{SPELLED_NORM} q = Relu(r)", SIGNAL)
    assert bench.optimize(model, names=["fuse_transformer"]).reasons
    assert not bench.optimize(model, names=["all"]).reasons


@pytest.mark.parametrize(
    ("steps", "options"),
    [
        (GROUP_NORM, {"grouped": integers(1, 4, -1)}),  # over the whole batch
        (GROUP_NORM, {"grouped": integers(0, 16, -1), "g4": (16,), "b4": (16,)}),
        (GROUP_NORM.replace("Shape(p)", "Identity(other)"), {"other": integers(0, 8, 6, 4)}),
    ],
)
def test_other_reshapes_around_a_norm_are_no_group_norm(bench, steps, options):
    model = between(f"{steps} q = Relu(r)", "float[N,8,4,6] x", **GROUPED | options)
    assert "moments" not in kinds(check(bench, model, 2))


@pytest.mark.parametrize(
    ("steps", "outputs", "expected"),
    [
        (
            "a = Add(p, x) c = Add(a, p) d = Div(c, three) q = LeakyRelu(d)",
            "y",
            ["add add div leaky-relu"],
        ),
        (
            "a = Mul(p, k) s = Sin(a) c = Pow(s, two) d = Mul(k, c) q = Add(p, d)",
            "y",
            ["mul sin mul mul add"],
        ),
        ("a = Tanh(p) s = Sigmoid(x) c = Mul(a, p) q = Sub(c, s)", "y", ["tanh mul sub"]),
        ("a = Tanh(p) c = Mul(a, p) q = Sub(c, a)", "y a", ["mul sub"]),
        (
            "n = BatchNormalization(p, g, b, m, v) r = Clip(n, zero, six) q = Add(r, p)",
            "y",
            ["mul add relu6 add"],
        ),
        ("a = Sub(x, p) q = Clip(a, two, three)", "y", ["sub clip"]),
        ("a = PRelu(p, k) q = HardSwish(a)", "y", ["prelu hard-swish"]),
        ("r = Relu(p) q = Max(r, p)", "y", []),
        # The gate is computed once for each image, and not for each pixel.
        ("a = GlobalMaxPool(p) s = Sigmoid(a) c = Mul(p, s) q = Relu(c)", "y", ["mul relu"]),
    ],
)
def test_elementwise_steps_become_one_formula(bench, steps, outputs, expected):
    model = between(steps, outputs=outputs, k=(8, 1, 1), two=np.float32(2))
    result = check(bench, model, None, feeds=images((2, 8, 9, 12), (1, 8, 1, 1)))
    assert formulas(result) == expected


def test_a_long_formula_is_cut_in_pieces(bench):
    names = ["p", *(f"h{at}" for at in range(39)), "q"]
    steps = " ".join(f"{b} = Sub({a}, k{b})" for a, b in itertools.pairwise(names))
    model = between(steps, **{f"k{name}": (1, 1, 10) for name in names[1:]})
    result = check(bench, model, 5, feeds=images((2, 8, 3, 10)))
    assert sum(len(formula.split()) for formula in formulas(result)) == 40


def test_masks_and_zeros_join_a_region(bench):
    steps = """
        s = Shape(p) zeros = ConstantOfShape(s) a = Add(zeros, p) c = Mul(a, mask)
        q = Add(c, style)"""
    model = between(steps, f"{SIGNAL}, float[N,1,T] mask, float[8,1] style")
    feed = {"x": normal(2, 8, 30), "mask": normal(2, 1, 30), "style": normal(8, 1)}
    result = check(bench, model, 3, feeds=[feed])
    assert formulas(result) == ["add mul add"]
    assert result.ops.count("Transpose") == 2  # of the mask and the style


def test_a_region_goes_on_after_a_norm_between_transposes(bench):
    steps = """
        a = Transpose<perm=[0,2,1]>(p) n = LayerNormalization(a, g) c = Transpose<perm=[0,2,1]>(n)
        d = Div(c, root) e = Erf(d) f = Add(e, one) h = Mul(c, f) q = Mul(h, half)"""
    numbers = {"root": np.float32(2**0.5), "one": np.float32(1), "half": np.float32(0.5)}
    result = check(bench, between(steps, SIGNAL, **numbers), 3)
    assert (formulas(result), stock_ops(result)) == (["gelu"], ["LayerNormalization"])
    assert_one_region(result)


def test_pixels_become_tokens_and_back_without_a_transpose(bench):
    steps = """
        s = Shape(p) flat = Reshape(p, line) a = Transpose<perm=[0,2,1]>(flat)
        e = Sigmoid(a) f = Mul(a, e) n = Softmax(f) c = Transpose<perm=[0,2,1]>(n)
        q = Reshape(c, s)"""
    model = between(steps, line=integers(0, 0, -1))
    result = check(bench, model, 3, feeds=images((2, 8, 3, 5)))
    assert formulas(result) == ["silu"]
    assert "Transpose" not in result.ops
    assert_one_region(result)


def test_a_reshape_keeps_an_empty_batch(bench):
    model = between("s = Shape(p) q = Reshape(p, s)", SIGNAL)
    check(bench, model, 2, feeds=images((0, 8, 7), (2, 8, 7)))


ROWS = {"w": normal(8, 8, 1, 3) / 5, "u": normal(8, 8, 1, 3, seed=1) / 5}
ROWS |= {"first": integers(1), "second": integers(2), "causal": integers(0, 2, 0, 0, 0, 0)}
FIRST, LAST = "Transpose<perm=[0,3,1,2]>", "Transpose<perm=[0,2,3,1]>"
TURN = "Transpose<perm=[0,2,1]>"


@pytest.mark.parametrize(
    ("layer", "weights"),
    [
        (f"a = {TURN}(p) c = Conv(a, w) d = {TURN}(c) e = Add(d, b)", LINES),
        (f"r = Unsqueeze(p, first) a = {FIRST}(r) c = Conv(a, w) d = {LAST}(c) "
         "s = Squeeze(d, first) e = Add(s, b)", {}),
        (f"r = Unsqueeze(p, first) a = {FIRST}(r) c = Conv(a, w) s = Squeeze(c, second) "
         f"d = Add(s, k) e = {TURN}(d)", {"k": (1, 8, 1)}),
    ],
    ids=["PyTorch", "TensorFlow", "tf2onnx"],
)  # fmt: skip
@pytest.mark.parametrize("length", ["T", "8"])
def test_a_1d_layer_whose_channels_come_last_is_one_call(bench, layer, weights, length):
    body = f"p = Pad(x, causal) {layer} f = Add(x, e) y = Relu(f)"
    model = network(body, f"float[N,{length},8] x", **ROWS | weights)
    result = check(bench, model, 1, feeds=images((2, 8, 8), (1, 8 if length == "8" else 21, 8)))
    assert set(stock_ops(result)) <= {"Reshape"}  # of the bias
    assert (result.product.bias, result.product.residual) == (True, True)


@pytest.mark.parametrize("precision", ["f32", "int16"])
@pytest.mark.parametrize("conv", ["Conv<strides=[3,2]>", "ConvTranspose<strides=[3,2]>"])
def test_strided_and_transposed_layers_lose_their_transposes_too(bench, conv, precision):
    body = f"""
        r = Unsqueeze(x, first) a = {FIRST}(r) c = {conv}(a, w) d = {LAST}(c)
        s = Squeeze(d, first) e = Mul(s, g) y = Relu(e)"""
    model = network(body, "float[N,T,64] x", w=(64, 64, 1, 3), g=(64,), first=integers(1))
    result = check(bench, model, 1, feeds=images((2, 21, 64)), precision=precision, tolerance=1e-3)
    assert stock_ops(result) == []


def test_a_1d_network_may_pool_in_two_dimensions(bench):
    body = f"""
        a = Unsqueeze(x, first) c = {FIRST}(a) d = Conv(c, w) e = Squeeze(d, second) f = {TURN}(e)
        h = Unsqueeze(f, first) i = {FIRST}(h) j = MaxPool<kernel_shape=[1,2], strides=[1,2]>(i)
        k = Conv(j, u) l = Squeeze(k, second) n = Unsqueeze(l, second) y = {LAST}(n)"""
    result = check(bench, network(body, "float[N,T,8] x", **ROWS), 3, feeds=images((2, 21, 8)))
    assert "Transpose" not in result.ops


def test_a_transpose_between_two_signals_keeps_no_stock_convolution(bench):
    body = f"p = Conv(x, w) t = {TURN}(p) y = Conv(t, w)"
    result = check(bench, build(body, "float[N,8,10] x", w=LINES["w"]), 2)
    assert stock_ops(result) == ["Transpose"]
