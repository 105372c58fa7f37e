"""fuse_transformer on Keras layers and on attention written by hand."""

import collections

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from tf_models import serving
from tf_models.building import random
from tf_models.checking import assert_same, optimize, unpack

from annc_opt.findings import Fusion, Skip
from kpgemm.shared import runtime

pytestmark = pytest.mark.skipif(keras.__version__ < "3", reason="needs Keras 3")

BOTH = ("fuse_transformer", "layout_matmul")


def export(path, network, **options):
    """Half of the tokens are padding, by the sign of their first feature."""
    x = keras.Input((None, 12), name="x")
    model = keras.Model(x, network(x, keras.ops.expand_dims(x[:, :, 0] > 0, 1)))
    for weight in model.weights:
        weight.assign(random(*weight.shape) / 3)
    model.export(path, verbose=False, **options)
    return path


def fused(check, source):
    """How often each kind of fusion was made, after a check that all of them ran and were right."""
    result = optimize(source, check.path(), names=BOTH)
    made = collections.Counter(each.kind for each in result.findings if isinstance(each, Fusion))
    expected = serving.run(source, "session")
    trace = check.answers(result.path, "session", expected, None, tolerance=2e-5)
    for kind in ("attention", "norm", "gate"):
        assert sum(call.layout.startswith(kind) for call in trace) == made[kind] * len(expected)
    assert_same(serving.run(unpack(result.path, check.path()), "objects"), expected, 2e-5)
    assert not result.copies
    return made, result


def encoder(x, mask):
    y = layers.MultiHeadAttention(3, 4, value_dim=5)(x, x, attention_mask=mask)
    y = layers.LayerNormalization()(y + x)
    y = layers.MultiHeadAttention(2, 4, dropout=0.1)(y, x[:, :3], attention_mask=mask[:, :, :3])
    y = layers.GroupQueryAttention(3, 4, 2)(y, y, use_causal_mask=True)
    y = layers.LayerNormalization(center=False)(y)
    return layers.Dense(7, "silu")(y) * layers.Dense(7)(y)


@pytest.mark.routing
def test_keras_layers(check):
    made, result = fused(check, export(check.path(), encoder))
    assert made == {"attention": 3, "norm": 2, "merged products": 4, "gate": 1}
    rows = [e.details for e in result.findings if isinstance(e, Fusion) and e.kind == "attention"]
    assert [(row["kv_heads"], row["steps"]) for row in rows] == [
        (3, ["keep"]),
        (2, ["keep"]),
        (2, ["causal-end"]),
    ]


@pytest.mark.routing
def test_attention_takes_the_model_s_precision(check):
    def network(x, mask):
        return layers.MultiHeadAttention(3, 4)(x, x, attention_mask=mask)

    source = export(check.path(), network)
    result = optimize(source, check.path(), names=["fuse_transformer"], precision="int8")
    expected = serving.run(source, "session")
    trace = check.answers(result.path, "session", expected, None, tolerance=3e-2)
    rounded = {"+int" in call.isa for call in trace if call.layout == "attention"}
    assert rounded == {runtime.attention_gain("int8") > 1}
    assert_same(serving.run(unpack(result.path, check.path()), "objects"), expected, 3e-2)


def test_dropout_that_is_on_and_scores_that_are_returned(check):
    def network(x, mask):
        y = layers.MultiHeadAttention(2, 4, dropout=0.1)(x, x, training=True)
        return layers.MultiHeadAttention(2, 4)(y, y, return_attention_scores=True)

    result = optimize(export(check.path(), network), check.path(), names=BOTH)
    reasons = [e.reason for e in result.findings if isinstance(e, Skip) and e.kind == "attention"]
    assert len(reasons) == 2
    assert "dropout is on" in reasons[0]
    assert "its scores" in reasons[1]


def test_attention_written_by_hand(check):
    module = tf.Module()
    module.weight, module.scale = tf.Variable(random(12, 24) / 3), tf.Variable(random(8))

    @tf.function(input_signature=[tf.TensorSpec((None, None, 12), name="x")])
    def serve(x):
        batch, length = tf.shape(x)[0], tf.shape(x)[1]
        q, k, v = (
            tf.transpose(tf.reshape(part, (batch, -1, 2, 4)), (0, 2, 1, 3))
            for part in tf.split(x @ module.weight, 3, axis=-1)
        )
        hidden = 1 - tf.linalg.band_part(tf.ones((length, length)), -1, 0)
        scores = tf.matmul(q, k, transpose_b=True) / tf.sqrt(tf.cast(tf.shape(k)[-1], tf.float32))
        y = tf.nn.softmax(scores + hidden * -1e9) @ v
        y = tf.reshape(tf.transpose(y, (0, 2, 1, 3)), (batch, -1, 8))
        mean, variance = tf.nn.moments(y, [-1], keepdims=True)
        return tf.nn.batch_normalization(
            y, mean, variance, np.ones(8, np.float32), module.scale, 1e-3
        )

    tf.saved_model.save(module, str(path := check.path()), signatures=serve)
    made, result = fused(check, path)
    assert made == {"attention": 1, "norm": 1}
    assert ["causal-end"] in [
        e.details.get("steps") for e in result.findings if isinstance(e, Fusion)
    ]
