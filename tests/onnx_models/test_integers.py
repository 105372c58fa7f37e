"""The integer modes in ONNX Runtime, with and without KPGEMM."""

import pytest
from onnx_models.harness import build, unguarded

TOLERANCES = {"int8": 4e-2, "int16": 2e-3}
pytestmark = [pytest.mark.routing, pytest.mark.parametrize("precision", TOLERANCES)]


@pytest.mark.parametrize("opset", [7, 11, 13, 21])
def test_one_body_serves_weights_with_different_padding(bench, opset, precision):
    shapes = {"a": (70, 27), "b": (70, 40), "c": (4200, 19)}
    model = build(
        "ya = MatMul(x, a)\nyb = MatMul(x, b)\nyc = MatMul(z, c)",
        "float[N,70] x, float[N,4200] z",
        "ya yb yc",
        opset,
        ir=3 if opset < 9 else 7,
        **shapes,
    )
    result = bench.check(model, 3, precision=precision, tolerance=TOLERANCES[precision])
    assert [stored.format.precision for stored in result.stored] == [precision] * 3
    bodies = [function.name for function in unguarded(result.path).functions]
    assert bodies == ["Call0", "Call1"]  # the second is for a weight of several segments


def test_stacks_transposes_and_epilogues(bench, precision):
    model = build(
        """
        ya = MatMul(x, a)
        yb = Gemm<transA = 1>(t, b, bias)
        p = MatMul(x, c)
        q = Add(p, bias)
        r = Add(q, x)
        yc = Tanh(r)
        """,
        "float[N,64] x, float[64,N] t",
        "ya yb yc",
        a=(3, 2, 64, 33),
        b=(64, 64),
        c=(64, 64),
        bias=(64,),
    )
    result = bench.check(model, 3, precision=precision, tolerance=5 * TOLERANCES[precision])
    assert [stored.format.precision for stored in result.stored] == [precision] * 3
