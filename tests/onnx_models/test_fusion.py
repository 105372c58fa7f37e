"""What joins a product, and what only looks as if it could."""

import numpy as np
import onnx
import pytest
from onnx_models.harness import build, normal, weights_of

NUMBERS = {
    name: np.float32(value)
    for name, value in {
        "half": 0.5,
        "one": 1,
        "two": 2,
        "three": 3,
        "root": 2**0.5,
        "inverse": 0.5**0.5,
        "cubic": 0.044715,
        "slope": 0.7978845608,
        "near": 1.41,
        "huge": 1e8,
    }.items()
}
SPELLINGS = {
    "relu": ["y = Relu(p)"],
    "sigmoid": ["y = Sigmoid(p)"],
    "tanh": ["y = Tanh(p)"],
    "silu": ["a = Sigmoid(p) y = Mul(p, a)", "a = Sigmoid(p) y = Mul(a, p)"],
    "gelu": [
        "a = Div(p, root) b = Erf(a) c = Add(b, one) d = Mul(p, c) y = Mul(d, half)",
        "a = Div(p, root) b = Erf(a) c = Add(b, one) d = Mul(half, c) y = Mul(p, d)",
        "d = Mul(half, p) a = Mul(p, inverse) b = Erf(a) c = Add(one, b) y = Mul(d, c)",
        """r = Sqrt(two) n = Neg(p) a = Div(n, r) b = Erf(a) c = Sub(one, b) d = Mul(p, c)
           y = Div(d, two)""",
        "y = com.microsoft.Gelu(p)",
    ],
    "gelu-tanh": [
        """a = Pow(p, three) b = Mul(a, cubic) c = Add(p, b) d = Mul(c, slope) e = Tanh(d)
           f = Add(e, one) g = Mul(p, half) y = Mul(g, f)""",
        """a = Mul(p, cubic) b = Mul(a, p) c = Add(b, one) s = Mul(p, slope) d = Mul(s, c)
           e = Tanh(d) f = Add(e, one) g = Mul(p, f) y = Mul(half, g)""",
        "y = com.microsoft.FastGelu(p)",
    ],
}


def after_product(body, **options):
    return build(f"p = MatMul(x, w) {body}", **{"w": (7, 5), **NUMBERS, **options})


@pytest.mark.parametrize("opset", [11, 20])
@pytest.mark.parametrize(
    ("name", "body"), [(name, body) for name, bodies in SPELLINGS.items() for body in bodies]
)
def test_activation_is_fused(bench, name, body, opset):
    result = bench.check(after_product(body, opset=opset))
    assert result.product.activation == name
    assert len(result.ops) == 1


@pytest.mark.parametrize(
    ("body", "outputs"),
    [
        ("y = Relu(p)", "y p"),
        ("y = Relu(p) z = Neg(p)", "y z"),
        ("a = Sigmoid(p) y = Mul(p, a)", "y a"),
        ("a = Sigmoid(p) y = Add(p, a)", "y"),
        ("a = Sigmoid(p) y = Div(p, a)", "y"),
        ("a = Mul(p, near) b = Sigmoid(a) y = Mul(p, b)", "y"),
        ("y = com.microsoft.QuickGelu(p)", "y"),
        ("y = LeakyRelu(p)", "y"),
        (SPELLINGS["gelu"][0].replace("root", "near"), "y"),
        (SPELLINGS["gelu"][0].replace("half", "two"), "y"),
        (SPELLINGS["gelu"][0], "y b"),
        (SPELLINGS["gelu"][0].replace("half", "wide_half"), "y"),
        (SPELLINGS["gelu-tanh"][0].replace("three", "two"), "y"),
        ("a = Add(p, huge) b = Sub(a, huge) c = Sigmoid(b) y = Mul(p, c)", "y"),
    ],
)
def test_lookalike_is_not_fused(bench, body, outputs):
    model = after_product(body, outputs=outputs, wide_half=np.full((1, 1, 1), 0.5, np.float32))
    assert bench.check(model).product.activation is None


def test_gelu_needs_erf_in_the_opset(bench):
    assert not bench.check(after_product("y = com.microsoft.Gelu(p)", opset=8)).product.activation


@pytest.mark.parametrize(
    ("x", "b", "is_bias"),
    [
        ("N,7", (5,), True),
        ("N,7", (1, 5), True),
        ("N,3,7", (1, 1, 5), True),
        ("N,7", (1, 1, 5), False),
        ("7", (1, 5), False),
        ("5,7", (5, 1), False),
        ("5,7", (5, 5), False),
    ],
)
def test_only_a_true_bias_is_one(bench, x, b, is_bias):
    product = bench.check(after_product("y = Add(b, p)", inputs=f"float[{x}] x", b=b)).product
    assert (product.bias, product.residual) == (is_bias, not is_bias)


@pytest.mark.parametrize(
    ("x", "b", "is_bias"), [("7,N", (5, 1), True), ("7,5", (5,), False), ("7", (5, 1), False)]
)
def test_left_operand_has_its_bias_along_the_rows(bench, x, b, is_bias):
    model = build("p = MatMul(w, x) y = Add(p, b)", f"float[{x}] x", w=(5, 7), b=b)
    assert bench.check(model).product.bias == is_bias


def test_declared_shapes_are_not_trusted(bench):
    model = build("h = Relu(x) p = MatMul(h, w) y = Add(p, b)", "float[] x", w=(7, 5), b=(1, 5))
    model.graph.value_info.append(onnx.helper.make_tensor_value_info("h", 1, ["N", 7]))
    assert not bench.optimize(model).product.bias


@pytest.mark.routing
@pytest.mark.parametrize("r", ["N,5", "N,1", "3,N,5", "5"])
def test_residual(bench, r):
    body = "q = Add(p, b) late = Neg(r) s = Add(late, q) y = Tanh(s)"
    result = bench.check(after_product(body, inputs=f"float[N,7] x, float[{r}] r", b=(5,)))
    assert result.ops == ["Neg", "Call"]
    product = result.product
    assert (product.bias, product.residual, product.activation) == (True, True, "tanh")


def test_sum_of_two_products_joins_one(bench):
    result = bench.check(after_product("q = MatMul(x, v) s = Add(p, q) y = Relu(s)", v=(7, 5)), 2)
    assert result.ops == ["Call", "Call"]
    assert [(p.residual, p.activation) for p in result.products].count((True, "relu")) == 1


def test_product_added_to_itself(bench):
    assert not bench.check(after_product("y = Add(p, p)")).product.residual


def normalized(product, inputs="float[N,7] x", attributes="", **options):
    body = (
        f"p = {product} q = BatchNormalization<epsilon=0.01{attributes}>(p, g, c, m, v) y = Relu(q)"
    )
    weights = {"w": (7, 7), "b": (7,), "g": (7,), "c": (7,), "m": (7,), "v": normal(7) ** 2}
    return build(body, inputs, **{**weights, **options})


@pytest.mark.parametrize("opset", [7, 15])
@pytest.mark.parametrize(
    ("product", "x"),
    [("Gemm<transB=1>(x, w, b)", "N,7"), ("MatMul(x, w)", "N,7"), ("MatMul(w, x)", "N,7,3")],
)
def test_batch_normalization_is_folded(bench, product, x, opset):
    result = bench.check(normalized(product, f"float[{x}] x", opset=opset))
    assert (result.product.folded, result.product.folding_rounds) == (
        ("batch normalization",),
        True,
    )
    assert result.product.activation == "relu"
    assert not set("wgcmv") & set(weights_of(result.path))


@pytest.mark.parametrize(("product", "x"), [("MatMul(x, w)", "N,7,7"), ("MatMul(w, x)", "7,7")])
def test_normalization_along_another_axis_is_not_folded(bench, product, x):
    assert not bench.check(normalized(product, f"float[{x}] x")).product.folded


def test_normalization_in_training_is_not_folded(bench):
    model = normalized("MatMul(x, w)", attributes=", training_mode=1")
    model.graph.node[1].output.extend(["", ""])
    assert not bench.optimize(model).product.folded


@pytest.mark.parametrize(
    ("body", "rounds"),
    [
        ("y = Mul(half, p)", False),
        ("q = Add(p, b) y = Div(q, two)", False),
        ("y = Div(p, three)", True),
        ("q = Add(p, b) r = Sub(q, one) s = Mul(r, b) y = Add(s, b)", True),
    ],
)
def test_constant_scale_is_folded(bench, body, rounds):
    product = bench.check(after_product(body, b=(5,))).product
    assert (product.folded[0], product.folding_rounds) == ("constant scale", rounds)


def test_unpack_gives_the_folded_weight(bench):
    result = bench.optimize(after_product("y = Mul(p, three)"))
    folded = weights_of(bench.unpack(result.path))["w"]
    np.testing.assert_array_equal(folded, weights_of(result.source)["w"] * np.float32(3))


@pytest.mark.parametrize(
    ("body", "weights"),
    [
        ("y = Div(two, p)", {}),
        ("y = Mul(p, s)", {"s": (3, 1, 5)}),
        ("y = Div(p, s)", {"s": np.float32(0)}),
        ("y = Mul(p, s)", {"s": np.float32(np.inf)}),
        ("y = Mul(p, huge)", {"w": normal(7, 5) * 1e32}),
        ("y = Div(p, huge)", {"w": normal(7, 5) * 1e-33}),
        ("q = Mul(p, three) r = MatMul(x, w) y = Sub(q, r)", {}),
    ],
)
def test_scale_is_not_folded_where_that_would_differ_or_copy(bench, body, weights):
    result = bench.optimize(after_product(body, **weights))
    assert len(result.stored) == 1
    assert not any(product.folded for product in result.products)


@pytest.mark.parametrize(
    ("body", "folded"),
    [
        ("h = BatchNormalization(x, g, c, m, v)", ("batch normalization",)),
        ("a = Sub(x, m) h = Mul(a, g)", ("constant scale", "constant offset")),
        ("h = Div(x, three)", ("constant scale",)),
        ("a = Mul(x, g) h = Add(a, far)", ()),
        ("a = ReduceMax<axes=[1]>(x) h = Mul(a, g)", ()),
        ("a = Mul(x, x) s = Sqrt(a) n = Div(x, s) h = Mul(n, g)", ()),
    ],
)
def test_scale_before_a_product_is_folded_where_that_is_safe(bench, body, folded):
    small = {name: normal(7, seed=seed) / 4 for seed, name in enumerate("gcm")}
    weights = {"w": (7, 5), "b": (5,), "v": 1 + normal(7) ** 2, "far": np.float32(9), **small}
    result = bench.check(build(f"{body} y = Gemm(h, w, b)", **NUMBERS, **weights))
    assert result.product.folded == folded


@pytest.mark.parametrize(
    ("allowzero", "first", "is_fused"), [(0, -1, True), (0, 0, False), (1, -1, True)]
)
def test_fusion_reaches_past_a_reshape(bench, allowzero, first, is_fused):
    body = f"a = Reshape<allowzero={allowzero}>(p, s) q = Add(a, b) t = Add(q, r) y = Relu(t)"
    inputs = "float[N,7] x, float[N,1,5] r"
    product = bench.check(
        after_product(body, inputs=inputs, b=(5,), s=np.array([first, 1, 5]))
    ).product
    assert (product.bias, product.residual) == (True, is_fused)


def test_shifts_that_round_by_cancelling_stay_apart(bench):
    model = after_product("a = Add(p, magic) y = Sub(a, magic)", magic=np.float32(1.5 * 2**23))
    assert bench.check(model).ops[-1] == "Sub"
