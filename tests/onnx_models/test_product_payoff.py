"""Under `all`, a product stays with the host if its shapes promise a loss."""

import pytest
from onnx_models.harness import build
from onnx_models.test_chains import ALL, mlp

REASON = "it is so small or narrow that the host would be faster, by an estimate from the shapes"

pytestmark = pytest.mark.usefixtures("products_may_lose")


def layer(rows, k, n, ending="Identity(q)"):
    body = f"p = MatMul(x, w) q = Add(p, b) y = {ending}"
    return build(body, f"float[{rows},{k}] x", w=(k, n), b=(n,))


CASES = {
    "tiny": (mlp(32, 16), False),
    "a tiny head": (mlp(16, 1), False),
    "a panel and a part": (mlp(1000, 24), False),
    "a chain of such parts": (mlp(30, 15, 7, 1), False),
    "a fixed batch of one": (layer(1, 48, 48), False),
    "a fixed large batch": (layer(256, 48, 48), True),
    "an op saved by a residual": (layer("N", 32, 32, "Add(q, x)"), True),
    "an op saved by a third axis": (layer("N,T", 32, 32), True),
    "a chain of tiny layers": (mlp(16, 16, 16, 1), True),
    "a ranker's head": (mlp(256, 1), True),
    "ten classes": (mlp(512, 10), True),
    "square": (mlp(128, 128), True),
    "a vocabulary": (mlp(64, 5023), True),
}


@pytest.mark.parametrize(("model", "is_taken"), CASES.values(), ids=CASES)
def test_what_all_takes(bench, model, is_taken):
    result = bench.optimize(model, names=ALL)
    assert set(result.reasons) == (set() if is_taken else {REASON})
    assert (result.path.read_bytes() != result.source.read_bytes()) == is_taken
    assert not bench.optimize(model).reasons


def test_each_product_is_judged_alone(bench):
    body = "h = MatMul(x, large) y = MatMul(h, narrow)"
    model = build(body, "float[N,256] x", large=(256, 256), narrow=(256, 24))
    result = bench.check(model, 1, names=ALL)
    assert (result.product.weights, result.reasons) == (("large",), [REASON])


@pytest.mark.parametrize(
    ("precision", "n", "is_taken"),
    [("int8", 24, True), ("f16-weights", 32, True), ("f16-weights", 24, False)],
)
def test_a_lossy_precision_is_refused_only_if_it_always_loses(bench, precision, n, is_taken):
    result = bench.optimize(mlp(128, n), names=ALL, precision=precision)
    assert [each.format.precision for each in result.stored] == [precision] * is_taken
    assert result.reasons == [REASON] * (not is_taken)
