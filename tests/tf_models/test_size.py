"""Models of so many small products that their tags would outweigh them."""

import itertools

import pytest
import tensorflow as tf
from tf_models import serving
from tf_models.building import freeze, placeholder, random, save_module, spec
from tf_models.checking import assert_same, nodes, optimize, size, unpack, weights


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
    [("m.pb", [5, 7] * 100), ("m.pbtxt", [5, 7] * 25), ("m.pb", range(3, 80))],
    ids=["repeated shapes", "text", "distinct shapes"],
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

    model = tf.saved_model.load(str(path))
    tf.saved_model.save(model, str(again := check.path()), model.signatures)
    expected = serving.run(source, "session")
    check.answers(again, "session", expected, calls=len(held))
    plain = unpack(again, check.path())
    assert_same(serving.run(plain, "session"), expected)
    assert weights(plain) == weights(source)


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
