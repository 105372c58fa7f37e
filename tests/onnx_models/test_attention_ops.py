"""ONNX's Attention, and the ops that ONNX Runtime's optimizer writes."""

import numpy as np
import pytest
from onnx_models.fusing import BOTH, check, fusions, refusals
from onnx_models.harness import HOST_RELEASE, assert_close, node_cases, run_stock
from onnx_models.random_attention import LOWEST, Graph

SIZES = [{"B": 2, "L": 5, "S": 4, "P": 3}, {"B": 1, "L": 1, "S": 6, "P": 2}]
has_opset_23 = pytest.mark.skipif(HOST_RELEASE < (1, 23), reason="needs opset 23")
has_opset_25 = pytest.mark.skipif(HOST_RELEASE < (1, 32), reason="needs opset 25's masks")


def feeds(graph, **replaced):
    found = [graph.feed(**sizes, T=sizes["L"] + sizes["P"]) for sizes in SIZES]
    return [{**feed, **{name: make(feed) for name, make in replaced.items()}} for feed in found]


def project(graph, x, *widths):
    return [
        graph.op("MatMul", x, np.random.default_rng(i).normal(0, 0.3, (8, n)))
        for i, n in enumerate(widths)
    ]


def fused_once(bench, graph, outputs, given):
    result = check(bench, graph.build(*outputs), given)
    assert (refusals(result), fusions(result)["attention"]) == ([], 1)
    assert not {"Attention", "MultiHeadAttention"} & set(result.ops)
    return result


@has_opset_23
@pytest.mark.parametrize(
    ("mask", "has_past"), [(None, True), ("bool", False), (-np.inf, True), (LOWEST, False)]
)
@pytest.mark.parametrize(
    "attributes", [{}, {"is_causal": 1}, {"scale": 0.3, "softcap": 1.5}], ids=str
)
def test_standard_op(bench, attributes, mask, has_past):
    graph = Graph(23)
    inputs = [*project(graph, graph.input("x", "float", "B", "L", 8), 12, 6, 4), ""]
    if mask:
        inputs[3] = graph.input("mask", "bool", "B", 1, "L", "T" if has_past else "L")
    if isinstance(mask, float):  # the sum hides from the pass that there are only two numbers
        inputs[3] = graph.op("Sum", graph.op("Where", inputs[3], 0.0, mask))
    if has_past:
        inputs += [
            graph.input(name, "float", "B", 2, "P", size) for name, size in [("k", 3), ("v", 2)]
        ]
    outputs = graph.op(
        "Attention", *inputs, q_num_heads=4, kv_num_heads=2, count=1 + 2 * has_past, **attributes
    )
    result = fused_once(bench, graph, outputs, feeds(graph))
    assert [product.shape for product in result.products] == [(8, 22)]


@has_opset_23
@pytest.mark.parametrize("is_causal", [0, 1])
def test_standard_op_on_separate_heads(bench, is_causal):
    graph = Graph(23)
    q = graph.transpose(graph.input("q", "float", "B", "L", 4, 3), 0, 2, 1, 3)
    k, v = (graph.input(name, "float", "B", 2, "S", 3) for name in "kv")
    y = graph.transpose(graph.op("Attention", q, k, v, is_causal=is_causal), 0, 2, 1, 3)
    assert "Transpose" not in fused_once(bench, graph, [y], feeds(graph)).ops


@has_opset_25
@pytest.mark.parametrize("has_past", [False, True])
@pytest.mark.parametrize(
    ("left", "right", "is_causal"), [(2, -1, 1), (0, 0, 0), (1, 2, 0), (-1, 1, 0), (0, -1, 0)]
)
def test_standard_op_with_a_window(bench, left, right, is_causal, has_past):
    """Without a cache there are more queries than keys, so that the last may see none."""
    graph = Graph(25)
    inputs = [graph.input("q", "float", "B", 2, "L", 3)]
    if has_past:
        inputs += [*inputs * 2, "", *(graph.input(name, "float", "B", 2, "P", 3) for name in "kv")]
    else:
        inputs += [graph.input(name, "float", "B", 2, "S", 3) for name in "kv"]
    window = {"left_window_size": left, "right_window_size": right, "is_causal": is_causal}
    outputs = graph.op("Attention", *inputs, count=1 + 2 * has_past, **window)
    assert "Range" not in fused_once(bench, graph, outputs, feeds(graph)).ops


@has_opset_25
@pytest.mark.parametrize(("op", "least"), [("attention", 30), ("rotaryembedding", 6)])
def test_onnx_node_tests(bench, op, least):
    """Each is either fused, and gives the answers that ONNX lists, or has a reason to stay."""
    fused = 0
    for case in node_cases(op):
        ((inputs, outputs),) = case.data_sets
        if inputs[0].dtype != np.float32:
            continue
        feed = {
            each.name: array for each, array in zip(case.model.graph.input, inputs, strict=True)
        }
        result = bench.optimize(case.model, names=BOTH)
        if not fusions(result):
            assert refusals(result), case.name
            continue
        answers, (_,) = bench.routed.run(result.path, [feed])
        assert_close(answers + run_stock(result.path, [feed]), [outputs] * 2)
        fused += 1
    assert fused >= least


@has_opset_23
def test_scores_that_are_an_output_stay(bench):
    graph = Graph(23)
    x = graph.input("x", "float", "B", 2, "L", 3)
    graph.lines.append(f'y, "", "", scores = Attention({x}, {x}, {x})')
    assert refusals(check(bench, graph.build("y", "scores"), feeds(graph))) == [
        "its scores are also an output"
    ]


def lengths(feed):
    batch, length, _ = feed["x"].shape
    return np.array([length - 1, 0][:batch], np.int32)


PADDINGS = {
    "none": (None, {}),
    "flags": (("B", "L"), {}),
    "square": (("B", "L", "L"), {}),
    "ends": (("B",), {"padding": lengths}),
    "ends and starts": (
        ("B",),
        {"padding": lambda feed: np.r_[lengths(feed) + 1, lengths(feed) // 2]},
    ),
}


@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize(
    "attributes",
    [
        {"qkv_hidden_sizes": [4, 4, 10]},
        {"unidirectional": 1, "scale": 0.1},
        {"unidirectional": 1, "mask_filter_value": LOWEST},
    ],
    ids=["sizes", "causal", "lowest"],
)
def test_op_with_a_weight(bench, attributes, padding):
    graph, (axes, replaced) = Graph(), PADDINGS[padding]
    inputs = [
        graph.input("x", "float", "B", "L", 8),
        np.random.default_rng(0).normal(0, 0.3, (8, 18)),
        (18,),
    ]
    inputs += [graph.input("padding", "int32", *axes)] if axes else []
    y = graph.op("com.microsoft.Attention", *inputs, num_heads=2, **attributes)
    result = check(
        bench, graph.build(y), feeds(graph, **replaced), tolerance=1e-3
    )  # 1e4 + s rounds
    assert (fusions(result), result.product.shape) == ({"attention": 1}, (8, 18))


def test_op_with_a_weight_and_a_cache(bench):
    graph = Graph()
    x, past = (
        graph.input("x", "float", "B", "L", 8),
        graph.input("past", "float", 2, "B", 2, "P", 3),
    )
    outputs = graph.op(
        "com.microsoft.Attention",
        x,
        (8, 18),
        (18,),
        "",
        past,
        num_heads=2,
        unidirectional=1,
        count=2,
    )
    fused_once(bench, graph, outputs, feeds(graph))


def test_layout_matmul_alone_names_the_pass_that_takes_the_weight(bench):
    graph = Graph()
    y = graph.op(
        "com.microsoft.Attention",
        graph.input("x", "float", "B", "L", 8),
        (8, 18),
        (18,),
        num_heads=2,
    )
    [reason] = bench.optimize(graph.build(y)).reasons
    assert "fuse_transformer" in reason


def test_rotary_positions_inside_the_op_keep_it(bench):
    graph = Graph()
    x = graph.input("x", "float", "B", "L", 8)
    y = graph.op("com.microsoft.Attention", x, (8, 192), (192,), num_heads=2, do_rotary=1)
    [reason] = refusals(bench.optimize(graph.build(y), names=["fuse_transformer"]))
    assert "do_rotary" in reason


@pytest.mark.parametrize("form", ["self", "cross", "cache", "stored heads", "given"])
def test_multi_head_op(bench, form):
    graph = Graph()
    x = graph.input("x", "float", "B", "L", 8)
    q, k, v = [x] * 3 if form == "given" else project(graph, x, 8, 8, 8)
    if form == "cross":
        k, v = project(graph, graph.input("memory", "float", "B", "S", 8), 8, 8)
    if form == "stored heads":
        k, v = (graph.input(name, "float", "B", 2, "S", 4) for name in "kv")
    keys = {"cross": "S", "stored heads": "S", "cache": "T"}.get(form, "L")
    inputs = [q, k, v, (24,), graph.input("padding", "int32", "B", keys)]
    if form == "cache":
        inputs += ["", *(graph.input(name, "float", "B", 2, "P", 4) for name in "kv")]
    options = {"unidirectional": int(keys != "S"), "mask_filter_value": -1e9}
    outputs = graph.op(
        "com.microsoft.MultiHeadAttention",
        *inputs,
        num_heads=2,
        count=3 if form == "cache" else 1,
        **options,
    )
    result = fused_once(bench, graph, outputs, feeds(graph))
    assert ("Add" in result.ops) == (form == "given")
