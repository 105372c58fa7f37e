"""Each weight is stored once, and the graph grows by a little for each product."""

import itertools

import numpy as np
import pytest
from onnx_models.harness import build
from support import tree


def chain(widths, layer="p{i} = MatMul(h{i}, w{i}) h{j} = Tanh(p{i})", **options):
    weights = {f"w{i}": shape for i, shape in enumerate(itertools.pairwise(widths))}
    body = " ".join(layer.format(i=i, j=i + 1) for i in range(len(weights)))
    return build(body, f"float[N,{widths[0]}] h0", f"h{len(weights)}", **options, **weights)


def size(path):
    return sum(map(len, tree(path.parent).values()))


@pytest.mark.parametrize(
    "layer",
    ["h{j} = MatMul(h{i}, w{i})", "h{j} = Gemm<alpha=0.{j}>(h{i}, w{i})"],
    ids=["bare", "scaled"],
)
@pytest.mark.parametrize(
    "widths",
    [[4] * 501, [96] * 101, np.random.default_rng(0).integers(2, 34, 301).tolist()],
    ids=["tiny", "in a data file", "many shapes"],
)
def test_growth_for_each_product(bench, widths, layer):
    result = bench.optimize(chain(widths, layer))
    growth = size(result.path) - size(result.source)
    assert len(result.products) == len(widths) - 1
    assert growth <= 400 * len(result.products)


def test_a_shared_weight_is_stored_once(bench):
    body = "a = MatMul(x, w) b = MatMul(a, w) y = MatMul(b, w)"
    result = bench.optimize(build(body, "float[N,128] x", w=(128, 128)))
    assert len(result.products) == 3
    assert size(result.path) - size(result.source) < 4_000
