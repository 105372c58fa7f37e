"""Under `all`, small layers in a row become one call."""

import pytest
import tensorflow as tf
from tf_models.building import freeze, placeholder, random, save_module, spec, variable
from tf_models.checking import nodes

import annc_opt


def chains(path):
    calls = (node for node in nodes(path) if node.op == "PartitionedCall")
    return {spec.s for node in calls if b"op=chain" in (spec := node.attr["_annc_spec"]).s}


@pytest.mark.routing
def test_saved_model_with_a_weight_used_twice(check):
    first, square, last, bias = variable(5, 7), variable(7, 7), variable(3, 7), variable(7)

    def model(x):
        h = tf.nn.relu(x @ first + bias)
        h = tf.tanh(tf.tanh(h @ square) @ square)
        return tf.matmul(h, last, transpose_b=True)

    source = save_module(check.path(), model, [spec(None, 5)], [first, square, last, bias])
    result = check(source, calls=4, names=["all"])
    assert [b"widths=5x7x7x7x3" in tag for tag in chains(result.path)] == [True]
    report = annc_opt.optimize(source, passes=["all"], dry_run=True, check=True)
    assert (report["check"]["kpgemm"]["not_run"], report["check"]["warnings"]) == ([], [])


def test_frozen_graph_of_any_rank(check, tmp_path):
    def build():
        return tf.nn.gelu(placeholder(None, 2, 5) @ random(5, 7) + random(7)) @ random(7, 3)

    assert len(chains(check(freeze(tmp_path / "m.pb", build), calls=2, names=["all"]).path)) == 1
