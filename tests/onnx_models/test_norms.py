"""Norms and gates."""

import pytest
from onnx_models.fusing import check, details, fusions, refusals
from onnx_models.random_attention import Graph

SIZE = 6


def feeds(graph):
    return [graph.feed(B=2, L=SIZE), graph.feed(B=1, L=3)]


def mean(graph, x, axis=-1):
    return graph.op("ReduceMean", x, axes=[axis])


def root(graph, d, axis=-1):
    return graph.op("Sqrt", graph.op("Add", mean(graph, graph.op("Pow", d, 2.0), axis), 1e-5))


def divided(graph, x, axis=-1):
    d = graph.op("Sub", x, mean(graph, x, axis))
    return graph.op("Div", d, root(graph, d, axis))


def pytorch(graph, x):
    return graph.op("Add", graph.op("Mul", divided(graph, x), (SIZE,)), (SIZE,))


def tensorflow(graph, x):
    centre = mean(graph, x)
    factor = graph.op(
        "Mul", graph.op("Reciprocal", root(graph, graph.op("Sub", x, centre))), (1, 1, SIZE)
    )
    shift = graph.op("Sub", (SIZE,), graph.op("Mul", centre, factor))
    return graph.op("Add", graph.op("Mul", x, factor), shift)


def llama(graph, x):
    x = graph.op("Cast", x, to=1)
    return graph.op("Mul", (SIZE,), graph.op("Mul", x, graph.op("Div", 1.0, root(graph, x))))


def power(graph, x):
    variance = graph.op("Add", 1e-6, mean(graph, graph.op("Mul", x, x)))
    return graph.op("Mul", x, graph.op("Pow", variance, -0.5))


NORMS = {
    pytorch: "layer",
    tensorflow: "layer",
    divided: "layer",
    lambda graph, x: graph.op("LayerNormalization", x, (SIZE,), (SIZE,), epsilon=0.1): "layer",
    lambda graph, x: graph.op("LayerNormalization", x, (SIZE,), axis=2): "layer",
    llama: "rms",
    power: "rms",
    lambda graph, x: graph.op("SimplifiedLayerNormalization", x, (SIZE,)): "rms",
}


@pytest.mark.parametrize("is_sum_read", [False, True])
@pytest.mark.parametrize(("norm", "form"), NORMS.items())
def test_norm_takes_the_sum_that_only_it_reads(bench, norm, form, is_sum_read):
    graph = Graph()
    total = graph.op(
        "Add", graph.input("x", "float", "B", "L", SIZE), graph.input("r", "float", "L", SIZE)
    )
    result = check(bench, graph.build(norm(graph, total), *[total] * is_sum_read), feeds(graph))
    assert details(result, "norm") == [{"form": form, "size": SIZE, "residual": not is_sum_read}]
    assert not {"ReduceMean", "LayerNormalization", "Mul"} & set(result.ops)


def uncentered_result(graph, x):
    return graph.op("Div", x, root(graph, graph.op("Sub", x, mean(graph, x))))


def epsilon_outside(graph, x):
    return graph.op(
        "Div", x, graph.op("Add", graph.op("Sqrt", mean(graph, graph.op("Mul", x, x))), 0.1)
    )


def mean_is_read(graph, x):
    graph.outputs.append(centre := mean(graph, x))
    d = graph.op("Sub", x, centre)
    return graph.op("Div", d, root(graph, d))


@pytest.mark.parametrize(
    ("near_miss", "reasons"),
    [
        (lambda graph, x: divided(graph, x, axis=1), []),
        (lambda graph, x: graph.op("Mul", x, root(graph, x)), []),
        (uncentered_result, []),
        (epsilon_outside, []),
        (mean_is_read, ["a value inside it is also an output"]),
        (
            lambda graph, x: graph.op("LayerNormalization", x, (SIZE, SIZE), axis=1),
            ["it is over more axes than the last"],
        ),
    ],
)
def test_near_miss_is_left_alone(bench, near_miss, reasons):
    graph = Graph()
    model = graph.build(near_miss(graph, graph.input("x", "float", "B", SIZE, SIZE)))
    result = check(bench, model, feeds(graph))
    assert (fusions(result), refusals(result)) == ({}, reasons)


def test_a_scale_for_each_row_stays_outside(bench):
    graph = Graph()
    y = graph.op("Mul", divided(graph, graph.input("x", "float", "B", SIZE, SIZE)), (SIZE, 1))
    result = check(bench, graph.build(y), feeds(graph))
    assert (fusions(result), result.ops[-1]) == ({"norm": 1}, "Mul")


@pytest.mark.parametrize("gives_sum", [False, True])
@pytest.mark.parametrize("after_product", [False, True])
@pytest.mark.parametrize(
    ("op", "vectors"), [("SkipLayerNormalization", 3), ("SkipSimplifiedLayerNormalization", 2)]
)
def test_skip_norm(bench, op, vectors, after_product, gives_sum):
    graph = Graph()
    x = graph.input("x", "float", "B", "L", SIZE)
    first = graph.op("MatMul", x, (SIZE, SIZE)) if after_product else graph.op("Relu", x)
    outputs = graph.op(
        f"com.microsoft.{op}", first, x, *[(SIZE,)] * vectors, count=1 + 3 * gives_sum
    )
    result = check(bench, graph.build(*outputs[::3]), feeds(graph))
    assert fusions(result) == {"norm": 1}
    assert [product.bias for product in result.products] == [True] * after_product


def gated(graph, activation, other_input=False):
    x = graph.input("x", "float", "B", "L", SIZE)
    a = graph.op("Add", graph.op("MatMul", x, (SIZE, 5)), (5,))
    b = graph.op("MatMul", graph.op("Neg", x) if other_input else x, (SIZE, 5))
    return b, graph.op("Mul", b, activation(graph, a))


@pytest.mark.parametrize(
    ("activation", "name"),
    [
        (lambda graph, x: graph.op("Mul", x, graph.op("Sigmoid", x)), "silu"),
        (lambda graph, x: graph.op("Gelu", x, approximate="tanh"), "gelu-tanh"),
        (lambda graph, x: x, None),
    ],
)
def test_gate(bench, activation, name):
    graph = Graph(20)
    result = check(bench, graph.build(gated(graph, activation)[1]), feeds(graph))
    assert details(result, "gate") == [{"size": 5, "activation": name}]
    assert result.product.shape == (SIZE, 10)


@pytest.mark.parametrize("other_input", [False, True])
def test_no_gate_where_a_half_is_read_or_has_another_input(bench, other_input):
    graph = Graph()
    outputs = gated(graph, lambda graph, x: graph.op("Relu", x), other_input)[other_input:]
    result = check(bench, graph.build(*outputs), feeds(graph))
    assert (fusions(result), len(result.products)) == ({}, 2)
