"""A scale that adds axes beside a product, which ONNX Runtime up to 1.22 merges without them."""

import numpy as np
import pytest
from onnx_models.harness import build


def scaled(body, rank, **options):
    return build(body, w=(7, 5), c=np.full((1,) * rank, 3, np.float32), **options)


@pytest.mark.parametrize("opset", [12, 17])
@pytest.mark.parametrize(
    "body",
    [
        "p = Gemm(x, w) y = Mul(p, c)",
        "p = Gemm(x, w) y = Mul(c, p)",
        "p = Gemm(x, w) y = Div(p, c)",
        "p = Gemm(x, w) r = Sqrt(c) y = Div(p, r)",
        "p = Gemm(x, w) i = Identity(p) y = Mul(i, c)",
        's = Mul(x, c) y = Einsum<equation="abi,io->abo">(s, w)',
    ],
)
def test_operand_gets_the_axes_first(bench, body, opset):
    assert bench.check(scaled(body, 3, opset=opset)).ops.count("Expand") == 1


def test_scale_between_two_products_is_guarded_once(bench):
    model = scaled("p = Gemm(x, w) s = Mul(p, c) y = MatMul(s, v)", 3, v=(5, 4))
    assert bench.check(model, 2).ops == [
        "Call",
        "Constant",
        "Expand",
        "Mul",
        "Call",
    ]


@pytest.mark.parametrize(
    ("body", "rank", "opset"),
    [
        ("s = Mul(x, c) y = MatMul(s, w)", 2, 17),
        ("p = MatMul(x, w) n = Neg(p) y = Mul(n, c)", 3, 17),
        ("p = MatMul(x, w) y = Mul(p, c)", 3, 7),
    ],
)
def test_scale_that_is_not_at_risk_stays(bench, body, rank, opset):
    assert "Expand" not in bench.check(scaled(body, rank, opset=opset)).ops
