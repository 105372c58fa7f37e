"""Attention that is spelled out in stock ops."""

import os

import numpy as np
import onnx
import pytest
from onnx_models.fusing import BOTH, check, details, fusions, refusals, traced, transformer_feed
from onnx_models.harness import assert_close, build, run_stock, unguarded
from onnx_models.random_attention import FLAWS, Graph, RandomAttention
from support import minilm

from annc_opt.findings import Skip

SEEDS = range(int(os.environ.get("ATTENTION_SEEDS", 40)))
SIZES = [{"B": 2, "L": 5}, {"B": 3, "L": 3}, {"B": 1, "L": 1}]


@pytest.mark.parametrize("seed", SEEDS)
def test_random_attention_is_fused(bench, seed):
    layer = RandomAttention(seed)
    result = check(bench, layer.build(layer.result), layer.feeds())
    assert refusals(result) == []
    assert fusions(result)["attention"] == 1
    assert "Softmax" not in result.ops


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(("flaw", "reason"), FLAWS.items())
def test_near_miss_is_left_alone(bench, flaw, reason, seed):
    layer = RandomAttention(seed, flaw)
    result = check(bench, layer.build(layer.result), layer.feeds())
    assert not fusions(result)["attention"]
    [given] = refusals(result)
    assert reason in given


def encoder(change=lambda graph, scores: scores, opset=17, biases=(True, True, True)):
    """Two heads of size 3. `change` is applied to the scores."""
    graph = Graph(opset)
    x = graph.input("x", "float", "B", "L", 8)

    def project(has_bias, *order):
        y = graph.op("MatMul", x, (8, 6))
        y = graph.op("Add", y, (6,)) if has_bias else y
        return graph.transpose(graph.op("Reshape", y, [0, 0, 2, 3]), *order)

    q, k, v = map(project, biases, (0, 0, 0), (2, 2, 2), (1, 3, 1), (3, 1, 3))
    weights = graph.op(
        "Softmax", change(graph, graph.op("Div", graph.op("MatMul", q, k), 9.0)), axis=3
    )
    mixed = graph.transpose(graph.op("MatMul", weights, v), 0, 2, 1, 3)
    return graph, graph.build(graph.op("MatMul", graph.op("Reshape", mixed, [0, 0, 6]), (6, 4)))


def feeds(graph):
    return [graph.feed(**sizes) for sizes in SIZES]


def stock_ops(result):
    return [
        n.op_type
        for n in unguarded(result.path).graph.node
        if not n.domain and n.op_type != "Constant"
    ]


@pytest.mark.parametrize("biases", [(True, True, True), (True, False, True), (False, False, False)])
def test_a_layer_becomes_three_calls(bench, biases):
    graph, model = encoder(biases=biases)
    result = check(bench, model, feeds(graph))
    assert stock_ops(result) == []
    assert [product.shape for product in result.products] == [(8, 18), (6, 4)]
    assert not any(stored.copy_reason for stored in result.stored)
    [row] = details(result, "attention")
    assert [row[key] for key in ("heads", "kv_heads", "head_size", "steps")] == [2, 2, 3, []]


@pytest.mark.parametrize("order", [BOTH, BOTH[::-1]], ids=["fused first", "packed first"])
def test_the_passes_may_run_one_at_a_time(bench, order):
    graph, model = encoder()
    first = bench.optimize(model, names=order[:1])
    second = bench.optimize(first.path, names=order[1:])
    answers, calls = bench.routed.run(second.path, feeds(graph)[:1])
    assert [call.n for call in calls if "attention" not in call.layout] == [18, 4]
    assert traced(calls) == {"attention": 1}
    assert_close(answers, run_stock(first.source, feeds(graph)[:1]))
    assert bench.optimize(second.path, names=BOTH).path.read_bytes() == second.path.read_bytes()


def expanded_padding(graph, scores):
    mask = graph.op("Unsqueeze", graph.input("mask", "int64", "B", "L"), [1, 2])
    sizes = graph.sizes(graph.size("x", 0), 1, graph.size("x", 1), graph.size("x", 1))
    unseen = graph.op("Sub", 1.0, graph.op("Cast", graph.op("Expand", mask, sizes), to=1))
    return graph.op("Add", scores, graph.op("Where", graph.op("Cast", unseen, to=9), -3e38, unseen))


def triangle(graph, scores):
    ones = graph.op("Expand", 1.0, graph.sizes(graph.size(scores, 2), graph.size(scores, 3)))
    unseen = graph.op("Equal", graph.op("Trilu", ones, upper=0), 0.0)
    return graph.op("Add", scores, graph.op("Where", unseen, -np.inf, 0.0))


def positions(graph, scores):
    """Of the queries, as a column, and of the keys."""
    rows, columns = (
        graph.op("Range", 0, graph.op("Squeeze", graph.size(scores, axis)), 1) for axis in (2, 3)
    )
    return graph.op("Unsqueeze", rows, [1]), columns


def last_two_keys(graph, scores):
    query, key = positions(graph, scores)
    recent = graph.op("Greater", key, graph.op("Sub", query, 2))
    seen = graph.op("And", graph.op("LessOrEqual", key, query), recent)
    return graph.op("Add", scores, graph.op("Where", seen, 0.0, -3e38))


def neighbours(graph, scores):
    distance = graph.op("Abs", graph.op("Sub", *positions(graph, scores)))
    return graph.op("Where", graph.op("LessOrEqual", distance, 1), scores, -1e4)


def strangers(graph, scores):
    """The keys outside a window are not a window."""
    distance = graph.op("Abs", graph.op("Sub", *positions(graph, scores)))
    return graph.op("Where", graph.op("LessOrEqual", distance, 1), -1e4, scores)


@pytest.mark.parametrize(
    ("change", "steps"),
    [
        (expanded_padding, ["bias"]),
        (triangle, ["causal-end"]),
        (last_two_keys, ["causal-end", "window", "floor"]),
        (neighbours, ["window", "window"]),
        (strangers, ["drop"]),
    ],
)
def test_no_mask_is_as_large_as_the_scores(bench, change, steps):
    graph, model = encoder(change)
    result = check(bench, model, feeds(graph))
    assert details(result, "attention")[0]["steps"] == steps
    assert not {"Expand", "MatMul"} & set(stock_ops(result))


def test_clipped_scores_are_fused(bench):
    """A statically quantized model has such a Clip after each product."""
    graph, model = encoder(lambda graph, scores: graph.op("Clip", scores, -0.01, 0.02))
    result = check(bench, model, feeds(graph))
    assert details(result, "attention")[0]["steps"] == ["floor", "ceiling"]


def test_a_window_that_another_input_sizes_fails_if_that_is_too_short(bench):
    def window(graph, scores):
        query, _ = positions(graph, scores)
        length = graph.op("Squeeze", graph.size(graph.input("mask", "float", "K"), 0))
        distance = graph.op("Abs", graph.op("Sub", query, graph.op("Range", 0, length, 1)))
        return graph.op("Where", graph.op("Less", distance, 2), scores, -1e4)

    graph, model = encoder(window)
    result = check(bench, model, [graph.feed(B=2, L=length, K=length) for length in (1, 5)])
    assert details(result, "attention")[0]["steps"] == ["window", "window", "keep"]
    for length in (2, 5):
        with pytest.raises(Exception, match=r"broadcast|Expand"):
            run_stock(result.path, [graph.feed(B=2, L=length, K=1)])


def test_names_of_axes_are_not_trusted(bench):
    """Both inputs call their first axis B, yet one sequence meets three masks."""

    def expanded_to_its_own_batch(graph, scores):
        shape = graph.sizes(graph.size(graph.input("other", "float", "B"), 0), 1, 1, 1)
        return graph.op("Add", scores, graph.op("Expand", 0.0, shape))

    graph, model = encoder(expanded_to_its_own_batch)
    feed = {**graph.feed(B=1, L=4), "other": np.zeros(3, np.float32)}
    result = check(bench, model, [feed])
    assert fusions(result)["attention"] == 1
    assert run_stock(result.path, [feed])[0][0].shape == (3, 4, 4)


def test_a_softmax_of_an_old_opset_is_over_all_later_axes(bench):
    graph, model = encoder(opset=11)
    assert fusions(check(bench, model, feeds(graph)))["attention"] == 1
    next(node for node in model.graph.node if node.op_type == "Softmax").attribute[0].i = 2
    assert "not over the keys" in refusals(check(bench, model, feeds(graph)))[0]


def test_exclude_names_the_softmax(bench):
    _, model = encoder()
    next(node for node in model.graph.node if node.op_type == "Softmax").name = "layer/Softmax"
    result = bench.optimize(model, names=BOTH, exclude=["layer/*"])
    assert refusals(result) == ["excluded by --exclude layer/*"]
    assert "Softmax" in result.ops


def test_a_classifier_is_not_reported(bench):
    graph = Graph()
    weights = graph.op("Softmax", graph.op("MatMul", graph.input("x", "float", "B", 8), (8, 5)))
    result = bench.optimize(graph.build(graph.op("MatMul", weights, (5, 3))), names=BOTH)
    assert not fusions(result)
    assert not any(isinstance(each, Skip) for each in result.findings)


def test_attention_inside_a_branch(bench):
    graph, inner = encoder()
    weights = list(inner.graph.initializer)
    del inner.graph.input[:], inner.graph.initializer[:]
    outer = Graph()
    x, flag = outer.input("x", "float", "B", "L", 8), outer.input("flag", "bool", 1)
    outer.lines.append(
        f"y = If <else_branch = other () => (float[] z) {{ z = Neg({x}) }}> ({flag})"
    )
    model = outer.build("y")
    model.graph.node[0].attribute.append(onnx.helper.make_attribute("then_branch", inner.graph))
    model.graph.initializer.extend(weights)
    result = bench.optimize(model, names=BOTH)
    given = [{**feed, "flag": np.array([True])} for feed in feeds(graph)]
    answers, calls = bench.routed.run(result.path, given)
    assert traced(calls) == {"attention": len(given)}
    assert_close(answers, run_stock(result.source, given))


@pytest.mark.routing
def test_minilm(bench):
    feeds = [transformer_feed(minilm(), 3, 9)]
    result = check(bench, minilm(), feeds, tolerance=1e-4)
    assert fusions(result) == {"attention": 6, "merged products": 6, "norm": 13}
    assert len(stock_ops(result)) < 15


def test_the_shape_of_the_scores_does_not_keep_them(bench):
    def measured(graph, scores):
        scores = graph.op("Add", scores, graph.input("bias", "float", "N", 1, 1, "L"))
        graph.outputs.append(graph.op("Cast", graph.op("Shape", scores), to=1))
        return scores

    graph, model = encoder(measured)
    given = [graph.feed(B=batch, N=biases, L=4) for batch, biases in [(2, 2), (1, 3), (3, 1)]]
    assert "MatMul" not in check(bench, model, given).ops


@pytest.mark.parametrize(("axis", "is_fused"), [(3, True), (2, False)])
def test_a_softmax_that_the_version_converter_has_wrapped(bench, axis, is_fused):
    """Quantizers convert a model to opset 13 for a scale per channel."""
    body = f"""s = MatMul(q, k) n = Shape(s) f = Flatten<axis={axis}>(s) p = Softmax(f)
        r = Reshape(p, n) y = MatMul(r, v)"""
    model = build(body, "float[N,2,5,8] q, float[N,2,8,6] k, float[N,2,6,8] v", opset=13)
    result = bench.check(model, int(is_fused), names=["fuse_transformer"])
    assert ("Softmax" in result.ops) != is_fused
