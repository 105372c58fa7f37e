"""layout_conv in TensorFlow: SavedModels, frozen graphs and Keras's spellings."""

import itertools
import math
from collections import Counter

import numpy as np
import pytest
import tensorflow as tf
from tf_models import checking
from tf_models.building import freeze, placeholder, random, save_module, spec, variable

from annc_opt.formats.tensorflow.ops.call import read_call
from annc_opt.passes.conv import neighbours

OPTIONS = {"names": ["layout_conv"], "tolerance": 1e-4}
pytestmark = pytest.mark.usefixtures("every_layer_pays")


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
        # Without oneDNN, TensorFlow itself fails on a norm straight after a grouped layer.
        y = tf.nn.conv2d(grouped, random(3, 3, 8, 8), 1, "SAME")
        statistics = (*(random(8) for _ in range(3)), np.abs(random(8)) + 0.5)
        y, _, _ = tf.compat.v1.nn.fused_batch_norm(y, *statistics, is_training=False)
        return tf.nn.relu(y + x)

    result = check(freeze(tmp_path / "m.pb", block), calls=2, restores=False, **OPTIONS)
    assert result.fused == ["", "bias+residual+relu"]
    assert result.products[1].folded == ("batch normalization",)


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


def tagged_kinds(result):
    calls = filter(None, map(read_call, checking.nodes(result.path)))
    return Counter(op.kind for op in calls)


def test_pools_and_resizes_in_every_mode(check, tmp_path, monkeypatch):
    monkeypatch.setattr(neighbours, "LEAST_SIZE", 0)
    raw = tf.raw_ops

    def network():
        y = tf.nn.conv2d(placeholder(None, 7, 10, 3), random(1, 1, 3, 6), 1, "SAME")
        windows = itertools.product((1, 2, [3, 4]), (1, 2, [3, 2]), ("SAME", "VALID"))
        pools = (tf.nn.max_pool2d, tf.nn.avg_pool2d)
        taken = [pool(y, *window) for window in windows for pool in pools]
        grouped = tf.reshape(y, (-1, 7, 10, 2, 3))
        for reduce in (tf.reduce_mean, tf.reduce_max):
            taken += [reduce(y, [1, 2]), reduce(y, [-2, 1], True), reduce(y, [1, 2, 3])]
            taken += [reduce(grouped, [1, 2, 4], True), reduce(y, 1), reduce(y[:, 0], 1)]
        taken += [
            raw.ResizeBilinear(images=y, size=[14, 30], half_pixel_centers=True),
            raw.ResizeBilinear(images=y, size=tf.shape(y)[1:3] * 3, align_corners=True),
            raw.ResizeNearestNeighbor(images=y, size=[21, 10]),
            raw.ResizeNearestNeighbor(images=y, size=[14, 50], half_pixel_centers=True),
        ]
        left = [
            raw.ResizeBilinear(images=y, size=[14, 20]),
            raw.ResizeBilinear(images=y, size=[15, 20], half_pixel_centers=True),
            raw.ResizeNearestNeighbor(images=y, size=[14, 20], align_corners=True),
            tf.nn.max_pool(y, [1, 1, 1, 2], [1, 1, 1, 2], "VALID"),
            tf.reduce_mean(y, 2),
        ]
        return taken + left

    result = check(freeze(tmp_path / "m.pb", network), calls=None, restores=False, **OPTIONS)
    assert tagged_kinds(result) == {"conv": 1, "pool": 48, "resize": 4}


def test_keras_layers_between_convolutions(check, tmp_path, monkeypatch):
    keras = pytest.importorskip("keras")
    layers = keras.layers
    keras.utils.set_random_seed(0)
    image = keras.Input((32, 32, 16))
    x = layers.Conv2D(16, 1)(layers.Rescaling(random(16), random(16))(image))
    x = layers.Activation("silu")(layers.GroupNormalization(4)(x))
    gate = layers.Conv2D(16, 1, activation="sigmoid")(
        layers.GlobalAveragePooling2D(keepdims=True)(x)
    )
    x = layers.UpSampling2D(interpolation="bilinear")(layers.MaxPooling2D()(x * gate))
    keras.Model(image, layers.Conv2D(4, 3)(x)).export(tmp_path / "m", verbose=False)
    monkeypatch.setattr(neighbours, "LEAST_SIZE", 1024)
    result = check(tmp_path / "m", calls=None, restores=False, loaders=["session"], **OPTIONS)
    assert tagged_kinds(result).keys() == {"conv", "formula", "pool", "resize"}
    assert not {"MaxPool", "ResizeBilinear"} & {
        node.op
        for graph in checking.graphs(result.path)
        for function in graph.library.function
        for node in function.node_def
        if not function.signature.name.startswith("kpgemm")
    }


def test_a_dilated_signal_of_any_length_is_one_call(check, tmp_path):
    def network():
        x = tf.pad(placeholder(None, None, 4), [[0, 0], [6, 0], [0, 0]])
        y = tf.nn.convolution(x, random(3, 4, 5), dilations=3)
        return tf.nn.relu(tf.nn.convolution(y, random(2, 5, 4), padding="SAME", dilations=4))

    source = freeze(tmp_path / "m.pb", network)
    assert "SpaceToBatchND" in {node.op for node in checking.nodes(source)}
    assert check(source, calls=2, restores=False, **OPTIONS).fused == ["", "relu"]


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


def test_random_convolutions_in_int16(check, tmp_path):
    rng, count = np.random.default_rng(1), 14
    source = freeze(tmp_path / "m.pb", lambda: [random_convolution(rng) for _ in range(count)])
    options = OPTIONS | {"precision": "int16", "tolerance": 2e-3}
    result = check(source, calls=count, restores=False, **options)
    assert sum(each.format.precision == "int16" for each in result.stored) > count / 3


def test_variables_are_stored_for_integer_forms(check, tmp_path):
    filters = [variable(3, 3, 64, 80), variable(3, 3, 80, 128), variable(5, 64, 96)]

    def network(x):
        y = tf.nn.conv2d(tf.nn.conv2d(x, filters[0], 1, "SAME"), filters[1], 2, "SAME")
        return tf.nn.conv1d(tf.reshape(y, (-1, 196, 128)), filters[2], 1, "VALID")

    source = save_module(tmp_path / "m", network, [spec(None, 28, 28, 64)], filters)
    options = OPTIONS | {"precision": "int8", "tolerance": 0.1}
    forms = [each.format.form for each in check(source, calls=3, restores=False, **options).stored]
    assert {(form.name, form.groups) for form in forms} >= {("winograd4", 1), ("direct", 2)}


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
