"""Each weight is stored once, and the graph grows by a little for each product."""

import itertools

import pytest
import tensorflow as tf
from tf_models.building import (
    freeze,
    placeholder,
    random,
    save_module,
    spec,
)
from tf_models.checking import optimize, size


def layers(widths):
    return [(random(k, n), random(n)) for k, n in itertools.pairwise(widths)]


def network(x, held):
    for w, b in held:
        x = tf.sigmoid(x @ w + b)
    return x


@pytest.mark.parametrize("widths", [[40] * 101, range(20, 61)], ids=["one shape", "many shapes"])
def test_growth_for_each_product(check, tmp_path, widths):
    held = layers(widths)
    source = freeze(tmp_path / "m.pb", lambda: network(placeholder(None, widths[0]), held))
    result = optimize(source, check.path(source))
    bodies = len({w.shape for w, _ in held})
    assert len(result.products) == len(held)
    assert size(result.path) - size(source) <= 1_000 * len(held) + 4_000 * bodies


@pytest.mark.parametrize("make", [tf.Variable, tf.constant])
def test_a_saved_model_stores_a_shared_weight_once(check, make):
    w = make(random(128, 128))
    source = save_module(check.path(), lambda x: x @ w @ w @ w, [spec(None, 128)], [w])
    result = optimize(source, check.path())
    assert len(result.products) == 3
    assert size(result.path) - size(source) < 10_000
