"""layout_conv on TensorFlow's Conv2DBackpropInput."""

import numpy as np
import pytest
import tensorflow as tf
from tf_models import checking
from tf_models.building import freeze, placeholder, random, save_module, spec, variable

OPTIONS = {"names": ["layout_conv"], "tolerance": 1e-4}
pytestmark = pytest.mark.usefixtures("every_layer_pays")


@pytest.mark.routing
def test_computed_sizes_and_filters_that_unpack_exactly(check, tmp_path):
    w, b, line = variable(3, 3, 19, 5), variable(19), variable(4, 6, 19)

    def network(x):
        images, rows, columns = (tf.shape(x)[axis] for axis in range(3))
        y = tf.nn.conv2d_transpose(x, w, [images, 2 * rows, 2 * columns - 1, 19], 2)
        y = tf.nn.relu(tf.nn.bias_add(y, b))[:, 0]
        return tf.nn.conv1d_transpose(y, line, [images, 3 * tf.shape(y)[1] + 2, 6], 3, "VALID")

    source = save_module(tmp_path / "m", network, [spec(None, None, None, 5)], [w, b, line])
    result = check(source, calls=2, **OPTIONS)
    assert result.fused == ["bias+relu", ""]
    assert [each.op.window.rank for each in result.products] == [2, 1]
    assert not result.copies


@pytest.mark.parametrize("side", [5, None])
def test_keras_layers(check, tmp_path, side):
    keras = pytest.importorskip("keras")
    layers = keras.layers
    keras.utils.set_random_seed(0)
    steps = [
        layers.Conv2DTranspose(8, 3, strides=2, padding="same"),
        *(layers.BatchNormalization(), layers.LeakyReLU()),
        layers.Conv2DTranspose(6, (2, 4), strides=(3, 2), activation="tanh"),
        layers.Lambda(lambda image: image[:, 1]),
        layers.Conv1DTranspose(7, 5, strides=2, padding="same", activation="relu"),
    ]
    keras.Sequential([keras.Input((side, side, 3)), *steps]).export(tmp_path / "m", verbose=False)
    # Keras exports the model under two signatures.
    result = check(tmp_path / "m", calls=2 * 3, restores=False, loaders=["session"], **OPTIONS)
    assert result.fused == ["bias+leaky-relu", "bias+tanh", "bias+relu"]
    assert result.products[0].folded == ("batch normalization",)


@pytest.mark.parametrize("precision", ["int8", "int16", "bf16-weights"])
def test_lossy_precisions(check, tmp_path, precision):
    def layer():
        x = placeholder(None, 6, 5, 64)
        return tf.nn.conv2d_transpose(x, random(3, 3, 32, 64), [tf.shape(x)[0], 12, 10, 32], 2)

    options = OPTIONS | {"tolerance": 3e-2, "precision": precision}
    result = check(freeze(tmp_path / "m.pb", layer), calls=1, restores=False, **options)
    assert [each.format.precision for each in result.stored] == [precision]


def random_layer(rng):
    def pick(*choices):
        return choices[rng.integers(len(choices))]

    channels, filters = pick(1, 3, 16, 20), pick(1, 5, 16)
    w = random(pick(1, 2, 3, 4, 5), pick(1, 2, 3, 4), filters, channels)
    explicit = [[0, 0], *([pick(0, 1, 2), pick(0, 1)] for _ in "hw"), [0, 0]]
    window = [pick(1, 2, 2, 3), pick(1, 2, 4)], pick("SAME", "VALID", explicit)
    sides = [pick(9, 10, 14), pick(7, 12, 13)]
    with tf.Graph().as_default():
        shape = tf.nn.conv2d(tf.zeros([1, *sides, filters]), w, *window).shape
    x = placeholder(None, *shape[1:])
    y = tf.nn.conv2d_transpose(x, w, [tf.shape(x)[0], *sides, filters], *window)
    y = y + random(filters) if pick(0, 1) else y
    y = y + placeholder(None, *sides, filters, name="residual") if pick(0, 1) else y
    return pick(tf.identity, tf.nn.relu, tf.nn.leaky_relu, tf.nn.elu)(y)


def test_random_layers(check, tmp_path):
    rng, count = np.random.default_rng(0), 40
    source = freeze(tmp_path / "m.pb", lambda: [random_layer(rng) for _ in range(count)])
    assert not check(source, calls=count, **OPTIONS).reasons


def test_refusals(tmp_path):
    def network():
        x, w = placeholder(1, None, None, 4), random(3, 3, 4, 4)
        rows, columns = tf.shape(x)[1], tf.shape(x)[2]
        return [
            tf.nn.conv2d_transpose(x, w, tf.shape(placeholder(1, None, None, 4)), 2),
            tf.nn.conv2d_transpose(x, w, [1, 2 * rows, 2 * columns, 8], 2),
            tf.nn.conv2d_transpose(x, w, [1, 2 * rows + 1, 2 * columns, 4], 2),
            tf.nn.conv2d_transpose(x, w, [1, 2 * rows, 2 * columns, 4], 2, "VALID"),
        ]

    source = freeze(tmp_path / "m.pb", network)
    assert sorted(checking.optimize(source, tmp_path / "o.pb", names=["layout_conv"]).reasons) == [
        "TensorFlow's kernels differ on groups in a transposed convolution",
        *["its strides, dilations, padding, groups or output size are out of range"] * 2,
        "we cannot tell how its output's size follows from its input's",
    ]
