"""Models of so many small products that their tags would outweigh them."""

import itertools

import pytest
import tensorflow as tf
from tf_models import serving
from tf_models.building import (
    flow_ops,
    freeze,
    get_variable,
    placeholder,
    random,
    save_module,
    save_session,
    signature,
    spec,
    v1,
    write_graph,
)
from tf_models.checking import assert_same, graphs, nodes, optimize, size, unpack, weights

from annc_opt import sizes
from annc_opt.formats.tensorflow.legacy import aliases
from annc_opt.products import ModelError

SHAPES = [width for pair in itertools.combinations(range(1, 18), 2) for width in pair]


def layers(widths):
    return [(random(k, n), random(n)) for k, n in itertools.pairwise(widths)]


def network(x, held):
    for w, b in held:
        x = tf.sigmoid(x @ w + b)
    return x


def assert_small(path, source):
    assert size(path) <= size(source) * 1.01 + 100_000


def tagged(path):
    return [node for node in nodes(path) if "_annc_spec" in node.attr and node.op != "IdentityN"]


@pytest.mark.routing
@pytest.mark.parametrize(
    ("name", "widths"),
    [("m.pb", [5, 7] * 100), ("m.pbtxt", [5, 7] * 25), ("m.pb", SHAPES), ("m.pbtxt", SHAPES[:99])],
    ids=["repeated shapes", "text", "distinct shapes", "distinct shapes as text"],
)
def test_a_frozen_graph_keeps_its_size(check, tmp_path, name, widths):
    held = layers(widths)
    source = freeze(tmp_path / name, lambda: network(placeholder(None, widths[0]), held))
    result = check(source, calls=len(held))
    assert_small(result.path, source)
    assert "PartitionedCall" not in {node.op for node in nodes(result.plain)}
    again = optimize(result.path, check.path(source))
    assert {each.name for each in again.findings} == {
        "Sigmoid",
        *(f"Sigmoid_{number}" for number in range(1, len(held))),
    }


@pytest.mark.routing
def test_a_saved_model_keeps_its_size_and_can_be_saved_again(check):
    held = tf.nest.map_structure(tf.constant, layers(range(3, 60)))
    source = save_module(check.path(), lambda x: network(x, held), [spec(None, 3)], [])
    path = optimize(source, check.path()).path
    assert_small(path, source)
    assert weights(saved_again_and_unpacked(check, path, source, len(held))) == weights(source)


def saved_again_and_unpacked(check, path, source, calls):
    model = tf.saved_model.load(str(path))
    tf.saved_model.save(model, str(again := check.path()), model.signatures)
    expected = serving.run(source, "session")
    for loader in ("session", "objects"):
        check.answers(again, loader, expected, calls)
    plain = unpack(again, check.path())
    assert_same(serving.run(plain, "session"), expected)
    return plain


def einsums(x, heads):
    for count, width in heads:
        x = tf.einsum("btd,dnh->bnth", x, random(6, count, width))
        x = tf.tanh(tf.einsum("bnth,nhd->btd", x, random(count, width, 6)))
    return x


@pytest.mark.routing
@pytest.mark.parametrize(
    "heads", [[(2, 3)] * 130, list(itertools.product(range(2, 10), repeat=2))], ids=["equal", "not"]
)
def test_the_ops_beside_a_product_are_shared_too(check, tmp_path, heads):
    source = freeze(tmp_path / "m.pb", lambda: einsums(placeholder(None, 3, 6), heads))
    path = optimize(source, check.path(source)).path
    assert_small(path, source)
    check.answers(path, "frozen", serving.run(source, "frozen"), 2 * len(heads), tolerance=1e-2)


def test_products_written_without_default_attributes_keep_the_size(check, tmp_path):
    source = freeze(tmp_path / "m.pb", lambda: placeholder(None, 4) @ random(4, 4))
    graph = serving.read_graph(source)
    x, weight, product, _ = graph.node
    for number in range(2_000):
        inputs, kind = [x.name, weight.name], {"T": product.attr["T"]}
        graph.node.add(name=f"y{number}", op="MatMul", input=inputs, attr=kind)
    result = optimize(write_graph(source, graph), check.path(source))
    assert len(result.products) == 2_001
    assert_small(result.path, source)
    assert [node.attr["_annc_spec"].s[:2] for node in tagged(result.path)] == [b"v1"]


@pytest.fixture
def always_compact(monkeypatch):
    monkeypatch.setattr(sizes, "limit", lambda *_: 0)


@pytest.mark.routing
def test_aliases_in_a_function_may_end_in_any_op(check, always_compact):
    weights = [tf.Variable(random(6, 2, width)) for width in (3, 5)]

    def heads(x):
        return [tf.einsum("btd,dnh->bnth", x, w) for w in weights]

    check(save_module(check.path(), heads, [spec(None, 3, 6)], weights), calls=2)


@pytest.mark.routing
def test_sizes_reach_a_call_in_a_loop_of_tensorflow_1(check, tmp_path, always_compact):
    def step(turn, x):
        return turn + 1, tf.ensure_shape(einsums(x, [(2, 3), (3, 5)]), (None, 3, 6))

    def build():
        return v1.while_loop(lambda turn, _: turn < 2, step, (0, placeholder(None, 3, 6)))[1]

    with flow_ops():
        source = freeze(tmp_path / "m.pb", build)
    check(source, calls=8, tolerance=1e-4)


@pytest.mark.routing
def test_aliases_that_are_called_as_ops_can_be_saved_again(check, always_compact):
    def build():
        x = placeholder(None, 4)
        y = x @ get_variable("v", 4, 5) @ get_variable("w", 5, 3)
        return {"serving_default": signature({"x": x}, {"y": y})}

    path = check(source := save_session(check.path(), build), calls=2).path
    assert "PartitionedCall" not in {node.op for node in graphs(path)[0].node}
    saved_again_and_unpacked(check, path, source, calls=2)


@pytest.fixture
def two_shapes(check, tmp_path, always_compact):
    source = freeze(tmp_path / "m.pb", lambda: placeholder(None, 5) @ random(5, 7) @ random(7, 3))
    return optimize(source, check.path(source)).path


@pytest.mark.routing
@pytest.mark.parametrize(
    "shape",
    [(0, 7, 7), (0, 5, 8), (0, 35), (1, 5, 7), (0, 2, 5, 7), (0, 1 << 31, 1 << 30)],
    ids=str,
)
def test_tampered_sizes_are_an_error(check, worker, two_shapes, shape):
    graph = serving.read_graph(two_shapes)
    tensors = (node.attr["value"].tensor for node in graph.node if node.op == "Const")
    [tensor] = (each for each in tensors if [d.size for d in each.tensor_shape.dim] == [0, 5, 7])
    tensor.tensor_shape.CopyFrom(tf.TensorShape(shape).as_proto())
    path = write_graph(two_shapes, graph)
    with pytest.raises(AssertionError, match="InvalidArgumentError"):
        worker.run(path, "frozen")
    with pytest.raises(ModelError, match=r"damaged|does not match"):
        unpack(path, check.path(path))


def test_aliases_that_expand_too_far_are_refused(check, two_shapes, monkeypatch):
    monkeypatch.setattr(aliases, "MAX_STEPS", 9)
    with pytest.raises(ModelError, match="expand to over 9 nodes"):
        unpack(two_shapes, check.path(two_shapes))


def test_a_second_pass_stays_as_small(check, tmp_path):
    held = layers([5, 7] * 150)
    source = freeze(tmp_path / "m.pb", lambda: network(placeholder(None, 5), held))
    first = optimize(source, check.path(source), exclude=["*_1?"])
    second = optimize(first.path, check.path(source))
    assert (len(second.products), len(tagged(second.path))) == (10, 2)
    assert_small(second.path, source)
    check.answers(second.path, "frozen", serving.run(source, "frozen"), calls=len(held))


def test_a_model_that_fits_has_its_tags_on_each_call(check, tmp_path):
    source = freeze(tmp_path / "m.pb", lambda: network(placeholder(None, 5), layers([5] * 41)))
    assert len(tagged(optimize(source, check.path(source)).path)) == 40
