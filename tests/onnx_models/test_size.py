"""Models of so many small products that their tags would outweigh them."""

import itertools

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator
from onnx_models.harness import assert_close, build, feeds_for, run_stock, weights_of
from support import tree

from annc_opt import ModelError, sizes


def chain(widths, layer="p{i} = MatMul(h{i}, w{i}) h{j} = Tanh(p{i})", **options):
    weights = {f"w{i}": shape for i, shape in enumerate(itertools.pairwise(widths))}
    body = " ".join(layer.format(i=i, j=i + 1) for i in range(len(weights)))
    return build(body, f"float[N,{widths[0]}] h0", f"h{len(weights)}", **options, **weights)


def size(path):
    return sum(map(len, tree(path.parent).values()))


def functions(path):
    return {function.domain for function in onnx.load(path).functions}


@pytest.mark.routing
def test_many_products_keep_the_size(bench):
    layer = "p{i} = MatMul(h{i}, w{i}) h{j} = Sigmoid(p{i})"
    result = bench.check(chain([3, 5, 2] * 300, layer), calls=899)
    assert size(result.path) <= size(result.source) * 1.01 + 100_000
    assert functions(result.path) == {"kpgemm", "kp"}
    np.testing.assert_equal(weights_of(bench.unpack(result.path)), weights_of(result.source))
    again = bench.optimize(result.path)
    assert [each.name for each in again.findings] == [each.name for each in result.findings]


@pytest.mark.parametrize(
    "widths",
    [[4] * 5_001, [17] * 1_501, np.random.default_rng(0).integers(2, 34, 1_201).tolist()],
    ids=["tiny", "large enough for a data file", "700 shapes"],
)
def test_bare_products_keep_the_size(bench, widths):
    result = bench.optimize(chain(widths, "h{j} = MatMul(h{i}, w{i})"))
    assert len(result.products) == len(widths) - 1
    assert size(result.path) <= size(result.source) * 1.01 + 100_000


@pytest.mark.parametrize(
    "layer",
    ["h{j} = Gemm<alpha=0.5>(h{i}, w{i})", "h{j} = Gemm<alpha=0.{j}>(h{i}, w{i})"],
    ids=["equal", "not"],
)
def test_the_ops_beside_a_product_are_shared_too(bench, layer):
    result = bench.optimize(chain([4] * 2_001, layer))
    assert len(result.products) == 2_000
    assert size(result.path) <= size(result.source) * 1.01 + 100_000


def test_a_model_that_fits_has_its_tags_on_each_node(bench):
    assert functions(bench.optimize(chain([4] * 200)).path) == {"kpgemm"}


@pytest.fixture
def always_compact(monkeypatch):
    monkeypatch.setattr(sizes, "limit", lambda *_: 0)


@pytest.mark.routing
@pytest.mark.parametrize("opset", [7, 12, 17])
def test_aliases_at_any_opset(bench, always_compact, opset):
    result = bench.check(chain([7, 5] * 3, opset=opset), calls=5)
    assert result.ops == ["p0", "p1", "p0", "p1", "p0"]
    if opset >= 12:
        feeds = feeds_for(model := onnx.load(result.path))
        answers = [ReferenceEvaluator(model).run(None, feed) for feed in feeds]
        assert_close(answers, run_stock(result.source, feeds))


@pytest.mark.routing
@pytest.mark.parametrize("opset", [7, 12, 17])
def test_aliases_hold_the_ops_beside_a_product(bench, always_compact, opset):
    layer = "h{j} = Gemm<alpha=0.{j}, beta=2.0>(h{i}, w{i}, c)"
    result = bench.check(chain([7, 5, 3, 7], layer, opset=opset, c=(1,)), calls=3)
    assert result.ops == ["p0"] * 3
    np.testing.assert_equal(weights_of(bench.unpack(result.path)), weights_of(result.source))
    again = bench.optimize(result.path)
    assert [each.name for each in again.findings] == ["h1", "h2", "h3"]


def test_a_call_of_an_alias_must_have_its_arguments(bench, always_compact):
    model = onnx.load(bench.optimize(chain([7] * 3)).path)
    model.graph.node[0].input.pop()
    with pytest.raises(ModelError, match="wrong number of arguments"):
        bench.unpack(bench.save(model))


@pytest.mark.routing
def test_aliases_in_branches(bench, always_compact):
    branch = "g () => (float[N,7] {0}) {{ {0}1 = MatMul(x, v) {0} = MatMul({0}1, w) }}".format
    body = f"y = If(flag) <then_branch={branch('a')}, else_branch={branch('b')}>"
    result = bench.check(build(body, "float[N,7] x, bool flag", v=(7, 7), w=(7, 7)), calls=2)
    assert functions(result.path) == {"kpgemm", "kp"}


def test_the_models_own_domain_is_not_taken(bench, always_compact):
    own = '<domain: "kp", opset_import: ["": 17]> p0 (a) => (b) { b = Sin(a) }'
    model = chain([7] * 4, "q{i} = MatMul(h{i}, w{i}) h{j} = kp.p0(q{i})", functions=own)
    model.opset_import.add(domain="kp", version=1)
    result = bench.check(model, calls=3)
    assert functions(result.path) == {"kpgemm", "kp", "kp_2"}
    assert functions(bench.unpack(result.path)) == {"kp"}
