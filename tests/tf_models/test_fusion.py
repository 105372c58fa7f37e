"""What goes into a call, and what must not."""

import math

import numpy as np
import pytest
import tensorflow as tf
from tf_models import serving
from tf_models.building import freeze, placeholder, random, save_module, spec, v1, variable
from tf_models.checking import nodes


def gelu_of_bert(z):
    return z * (0.5 * (1.0 + tf.tanh(math.sqrt(2 / math.pi) * (z + 0.044715 * tf.pow(z, 3)))))


def reused(z):
    return tf.nn.relu(z), z


def batch_norm(y, training=False):
    statistics = {} if training else {"mean": random(7), "variance": np.abs(random(7))}
    y = tf.reshape(y, (-1, 1, 1, 7))
    return v1.nn.fused_batch_norm(y, random(7), random(7), is_training=training, **statistics)[0]


# What follows y = x @ w, of 7 features; and what is then fused.
FUSED = {
    "bias": [
        lambda y: tf.nn.bias_add(y, random(7)),
        lambda y: random(1, 7) + y,
        lambda y: tf.sin(y + random(7)),
        lambda y: tf.reshape(y, (-1, 1, 7)) + random(1, 1, 7),
        lambda y: reused(y + random(7)),
    ],
    "bias+relu": [lambda y: tf.nn.relu(tf.reshape(y + random(7), [-1]))],
    "sigmoid": [tf.sigmoid],
    "tanh": [tf.tanh],
    "silu": [tf.nn.silu, lambda y: tf.sigmoid(y) * y],
    "gelu": [tf.nn.gelu, lambda y: y * 0.5 * (1.0 + tf.math.erf(y / tf.sqrt(2.0)))],
    "gelu-tanh": [
        gelu_of_bert,
        lambda y: tf.nn.gelu(y, approximate=True),
        lambda y: 0.5 * y * (1 + tf.tanh(y * 0.7978845608 * (1 + 0.044715 * y * y))),
    ],
    "residual": [
        lambda y: y + placeholder(None, 7),
        lambda y: y + random(2, 1, 7),
        lambda y: y + placeholder(None, 1),
        lambda y: tf.reshape(y, (-1, 1, 7)) + placeholder(3, 7),
    ],
    "bias+residual+relu": [
        lambda y: tf.nn.relu(tf.nn.bias_add(placeholder(None, 7) + y, random(7))),
    ],
    "": [
        reused,
        lambda y: y + y,
        lambda y: y + tf.sin(y),
        lambda y: tf.nn.silu(y, beta=1.702),
        lambda y: y * 0.5 * (1.0 + tf.math.erf(y * 0.707)),
        lambda y: (lambda gate: (gate * y, gate))(tf.sigmoid(y)),
        lambda y: tf.nn.relu(tf.identity(y, name="logits")),
        lambda y: tf.reshape(y, (7, -1, 1)) + random(7),
        lambda y: y - placeholder(None, 7),
        lambda y: tf.nn.bias_add(tf.reshape(y, (-1, 7, 1)), random(7), data_format="NCHW"),
        lambda y: batch_norm(tf.concat([y, y + 1], 0), training=True),
    ],
}


def after_products(path, endings):
    return freeze(path, lambda: [end(placeholder(None, 5) @ random(5, 7)) for end in endings])


@pytest.mark.parametrize("fused", FUSED)
def test_fusion(check, tmp_path, fused):
    endings = FUSED[fused]
    result = check(after_products(tmp_path / "m.pb", endings), calls=len(endings))
    assert result.fused == [fused] * len(endings)
    assert not any(product.folded for product in result.products)


def test_folding_says_what_it_folds_and_whether_that_rounds(check, tmp_path):
    cases = [
        (lambda y: y * 0.25, ("constant scale",), False),
        (lambda y: tf.nn.relu((y + random(7)) / 3.0), ("constant scale",), True),
        (lambda y: 1.0 - y, ("constant scale",), False),
        (lambda y: y + random(7) - random(7), ("constant offset",), True),
        (lambda y: tf.tanh(batch_norm(y + random(7))), ("batch normalization",), True),
    ]
    source = after_products(tmp_path / "m.pb", [case[0] for case in cases])
    result = check(source, calls=len(cases), restores=False)
    assert [(p.folded, p.folding_rounds) for p in result.products] == [c[1:] for c in cases]
    left = {node.op for node in nodes(result.plain)}
    assert not left & {"Mul", "RealDiv", "Sub", "FusedBatchNormV3"}


def test_a_scale_of_the_input_is_folded_only_where_that_is_safe(check):
    held = [variable(5, 7) for _ in range(5)]

    def model(x, narrow):
        inputs = [
            tf.sin(x) * random(5) + 0.5,
            tf.cos(x) * 0.2 + 9.0,
            tf.sin(narrow) * random(5),
            tf.sin(x) * random(1, 1, 5),
            shared := tf.cos(x) * 0.3,
        ]
        return [shared, *(each @ w for each, w in zip(inputs, held, strict=True))]

    specs = [spec(None, 5), spec(None, 1, name="narrow")]
    result = check(save_module(check.path(), model, specs, held), calls=5, restores=False)
    assert [each.folded for each in result.products] == [
        ("constant scale", "constant offset"),
        *[()] * 4,
    ]


def test_a_left_operand_takes_a_bias_for_each_row_only(check, tmp_path):
    def build():
        x = placeholder(5, 7)
        endings = [
            lambda y: y + random(7, 1),
            lambda y: y + random(7),
            lambda y: tf.nn.bias_add(y, random(7)),
            lambda y: y * random(7),
            lambda y: tf.nn.relu(y * random(7, 1)),
        ]
        return [end(tf.matmul(random(7, 5), x)) for end in endings]

    result = check(freeze(tmp_path / "m.pb", build), calls=5, restores=False)
    assert result.fused == ["bias", "residual", "", "", "relu"]


def test_a_shared_weight_is_not_stored_once_for_each_scale(check):
    w = variable(5, 7)

    def model(x):
        return {"a": x @ w * 0.3, "b": tf.sin(x) @ w * 0.7}

    result = check(save_module(check.path(), model, [spec(None, 5)], [w]), calls=2)
    assert len(result.stored) == 1


def test_two_products_do_not_both_take_their_sum(check, tmp_path):
    def build():
        x = placeholder(None, 5)
        return tf.tanh(x @ random(5, 7) + x @ random(5, 7))

    assert check(freeze(tmp_path / "m.pb", build), calls=2).fused == ["residual+tanh", ""]


def test_the_last_fused_node_keeps_its_name_and_the_others_lose_theirs(check, tmp_path):
    def build():
        y = tf.matmul(placeholder(None, 5), tf.constant(random(5, 6), name="w"), name="product")
        tf.nn.relu(tf.reshape(y, (-1, 2, 3), name="reshaped"), name="out_hidden")
        return []

    result = check(freeze(tmp_path / "m.pb", build), calls=1)
    assert not {"w", "product", "reshaped"} & {node.name for node in nodes(result.path)}
    assert "w" in {node.name for node in nodes(result.plain)}


def test_control_dependencies_are_kept(check, tmp_path):
    def build():
        w = tf.constant(random(5, 7))
        with tf.control_dependencies(
            [tf.Assert(placeholder(dtype=tf.bool) | True, ["a"], name="a")]
        ):
            w = tf.identity(w)
        y = placeholder(None, 5) @ w
        with tf.control_dependencies([tf.no_op(name="b")]):
            return tf.nn.relu(y)

    result = check(freeze(tmp_path / "m.pb", build), calls=1)
    needed = v1.graph_util.extract_sub_graph(serving.read_graph(result.path), ["out0"])
    assert {"a", "b"} <= {node.name.partition("/")[0] for node in needed.node}
