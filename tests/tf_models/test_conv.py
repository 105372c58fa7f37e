"""layout_conv in TensorFlow: SavedModels, frozen graphs and Keras's spellings."""

import math

import numpy as np
import pytest
import tensorflow as tf
from tf_models import checking
from tf_models.building import freeze, placeholder, random, save_module, spec, variable

from annc_opt.passes.conv import payoff

OPTIONS = {"names": ["layout_conv"], "tolerance": 1e-4}


@pytest.fixture(autouse=True)
def every_layer_pays(monkeypatch):
    """These models are far too small to gain."""
    monkeypatch.setattr(payoff, "against_layer", lambda *_: None)


@pytest.mark.routing
def test_a_saved_model_keeps_its_filters_exactly(check, tmp_path):
    w, b, d, line = variable(3, 3, 5, 19), variable(19), variable(3, 2, 19, 2), variable(3, 38, 4)

    def network(x):
        y = tf.nn.relu6(tf.nn.bias_add(tf.nn.conv2d(x, w, 1, "SAME"), b))
        y = tf.nn.depthwise_conv2d(y, d, [1, 2, 2, 1], "VALID")
        return tf.nn.leaky_relu(tf.nn.conv1d(y[:, 0], line, 2, "SAME"), 0.3)

    source = save_module(tmp_path / "m", network, [spec(None, 9, 12, 5)], [w, b, d, line])
    result = check(source, calls=3, **OPTIONS)
    assert result.fused == ["bias+relu6", "", "leaky-relu"]
    assert not result.copies


def test_a_frozen_graph_without_noted_shapes(check, tmp_path):
    def block():
        x = tf.nn.max_pool2d(placeholder(None, 12, 12, 8), 2, 2, "VALID")
        padded = tf.pad(x, [[0, 0], [2, 0], [1, 1], [0, 0]])
        grouped = tf.nn.conv2d(padded, random(3, 3, 4, 8), 1, "VALID")
        statistics = (*(random(8) for _ in range(3)), np.abs(random(8)) + 0.5)
        y, _, _ = tf.compat.v1.nn.fused_batch_norm(grouped, *statistics, is_training=False)
        return tf.nn.relu(y + x)

    result = check(freeze(tmp_path / "m.pb", block), calls=1, restores=False, **OPTIONS)
    assert result.fused == ["bias+residual+relu"]
    assert result.products[0].folded == ("batch normalization",)


def test_keras_layers(check, tmp_path):
    keras = pytest.importorskip("keras")
    layers = keras.layers
    keras.utils.set_random_seed(0)
    steps = [
        layers.Conv2D(8, 3, padding="same", dilation_rate=2, activation="hard_swish"),
        *(layers.ZeroPadding2D(), layers.Conv2D(8, 3, strides=2), layers.BatchNormalization()),
        *(layers.ReLU(6.0), layers.SeparableConv2D(6, 3, padding="same", activation="silu")),
        layers.Reshape((30, 6)),
        layers.Conv1D(7, 3, padding="causal", dilation_rate=4, activation="gelu"),
        layers.DepthwiseConv1D(3, strides=2, activation="leaky_relu"),
    ]
    keras.Sequential([keras.Input((9, 11, 3)), *steps]).export(tmp_path / "m", verbose=False)
    # Keras exports the model under two signatures.
    result = check(tmp_path / "m", calls=2 * 6, restores=False, loaders=["session"], **OPTIONS)
    assert [each.removeprefix("bias+") for each in result.fused] == [
        *("hard-swish", "relu6", "", "silu", "gelu", "leaky-relu")
    ]
    assert "BatchToSpaceND" not in {node.op for node in checking.nodes(result.path)}


def random_convolution(rng):
    def pick(*choices):
        return choices[rng.integers(len(choices))]

    channels, size = pick(1, 3, 16, 20), [pick(1, 2, 3, 3, 5) for _ in "hw"]
    x = placeholder(None, pick(9, 14), pick(10, 17), channels)
    explicit = [[0, 0], *([pick(0, 1, 2), pick(0, 1)] for _ in "hw"), [0, 0]]
    padding, stride = pick("SAME", "VALID", explicit), pick(1, 1, 2, 3)
    if pick(0, 0, 1):
        if padding is explicit:  # on which oneDNN's depthwise kernel can abort
            x, padding = tf.pad(x, explicit), "VALID"
        w = random(*size, channels, pick(1, 2))
        y = tf.nn.depthwise_conv2d(x, w, [1, stride, stride, 1], padding)
    else:
        groups = pick(1, 1, math.gcd(channels, 4))
        w = random(*size, channels // groups, groups * pick(1, 5, 16))
        strides, dilations = pick(([stride, pick(1, 2)], 1), (1, [pick(1, 2), pick(1, 2)]))
        y = tf.nn.conv2d(x, w, strides, padding, dilations=dilations)
    y = y + random(y.shape[-1]) if pick(0, 1) else y
    y = y + placeholder(*y.shape, name="residual") if pick(0, 1) else y
    return pick(tf.identity, tf.nn.relu, tf.nn.relu6, tf.nn.leaky_relu, tf.nn.elu)(y)


def test_random_convolutions(check, tmp_path):
    rng, count = np.random.default_rng(0), 30
    source = freeze(tmp_path / "m.pb", lambda: [random_convolution(rng) for _ in range(count)])
    assert not check(source, calls=count, **OPTIONS).reasons


def test_refusals(tmp_path):
    def network():
        x, w = placeholder(None, 6, 6, 4), random(3, 3, 4, 4)
        return [
            tf.nn.conv3d(x[None], w[None], [1] * 5, "SAME"),
            tf.nn.conv2d(x, placeholder(3, 3, 4, 4, name="w"), 1, "SAME"),
            tf.nn.conv2d(placeholder(1, 4, 6, 6), w, 1, "SAME", data_format="NCHW"),
            tf.nn.conv2d(placeholder(1, 6, 6, None), w, 1, "SAME"),
        ]

    source = freeze(tmp_path / "m.pb", network)
    assert sorted(checking.optimize(source, tmp_path / "o.pb", names=["layout_conv"]).reasons) == [
        "its filter is not constant",
        "its images are channels-first",
        "only 1-D and 2-D convolutions are packed",
        "the number of its input's channels is unknown",
    ]
