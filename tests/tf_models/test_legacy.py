"""Models in the compact form, which nothing writes any more. Never regenerate these files."""

from pathlib import Path

import pytest
import tensorflow as tf
from tf_models import serving
from tf_models.building import write_graph
from tf_models.checking import assert_same, nodes, optimize, unpack

import annc_opt
from annc_opt import ModelError
from annc_opt.formats.tensorflow.legacy import aliases

GOLDEN = Path(__file__).with_name("golden")


def assert_routes_and_unpacks(check, model, calls):
    loaders = ("session", "objects") if model.is_dir() else ("frozen",)
    expected = serving.run(model, loaders[0])
    for loader in loaders:
        check.answers(model, loader, expected, calls, tolerance=1e-4)
    plain = unpack(model, check.path(model))
    assert_same(serving.run(plain, loaders[0]), expected, tolerance=1e-4)
    assert not any("_annc_spec" in node.attr for node in nodes(plain))


@pytest.mark.routing
@pytest.mark.parametrize(
    ("name", "calls"), [("v2-functions", 2), ("v2-session", 2), ("v2-loop.pb", 8)]
)
def test_aliases_route_and_unpack(check, name, calls):
    assert_routes_and_unpacks(check, GOLDEN / name, calls)


@pytest.mark.routing
@pytest.mark.parametrize("name", ["v2-functions", "v2-session"])
def test_aliases_can_be_saved_again(check, name):
    model = tf.saved_model.load(str(GOLDEN / name))
    tf.saved_model.save(model, str(again := check.path()), model.signatures)
    assert_routes_and_unpacks(check, again, calls=2)


@pytest.mark.routing
def test_a_product_that_was_left_for_its_size_is_packed_now(check):
    golden = GOLDEN / "v2-floor.pb"
    result = optimize(golden, check.path(golden))
    assert [product.shape for product in result.products] == [(3, 2)]
    check.answers(result.path, "frozen", serving.run(golden, "frozen"), calls=3)


@pytest.mark.parametrize(("name", "version"), [("v2.pb", 2), ("v2-floor.pb", 1)])
def test_only_a_copy_is_still_of_version_2(tmp_path, name, version):
    assert annc_opt.optimize(GOLDEN / name, tmp_path / "out")["format_version"] == version


@pytest.mark.routing
@pytest.mark.parametrize(
    "shape",
    [(0, 7, 7), (0, 5, 8), (0, 35), (1, 5, 7), (0, 2, 5, 7), (0, 1 << 31, 1 << 30)],
    ids=str,
)
def test_tampered_sizes_are_an_error(check, worker, tmp_path, shape):
    graph = serving.read_graph(GOLDEN / "v2-floor.pb")
    inner = (node for function in graph.library.function for node in function.node_def)
    tensors = (node.attr["value"].tensor for node in inner if node.op == "Const")
    [tensor] = (each for each in tensors if [d.size for d in each.tensor_shape.dim] == [0, 5, 7])
    tensor.tensor_shape.CopyFrom(tf.TensorShape(shape).as_proto())
    path = write_graph(tmp_path / "m.pb", graph)
    with pytest.raises(AssertionError, match="InvalidArgumentError"):
        worker.run(path, "frozen")
    with pytest.raises(ModelError, match=r"damaged|does not match"):
        unpack(path, check.path(path))


def test_aliases_that_expand_too_far_are_refused(check, monkeypatch):
    monkeypatch.setattr(aliases, "MAX_STEPS", 9)
    with pytest.raises(ModelError, match="expand to over 9 nodes"):
        unpack(GOLDEN / "v2.pb", check.path(GOLDEN / "v2.pb"))
