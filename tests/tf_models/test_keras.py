import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from tf_models import serving
from tf_models.building import freeze_function, random, spec
from tf_models.checking import assert_same, optimize, size, unpack, variables, weights

# Keras 3 exports each model under two signatures, and Keras 2 lays its graphs out differently.
pytestmark = pytest.mark.skipif(keras.__version__ < "3", reason="needs Keras 3")


def export(path, inputs, outputs):
    model = keras.Model(inputs, outputs)
    for weight in model.weights:
        if weight.dtype == "float32":
            # A wide layer's sums would saturate a sigmoid, which magnifies their rounding.
            values = random(*weight.shape) * min(1, 4 / weight.shape[0] ** 0.5)
            weight.assign(np.abs(values) + 0.1 if "variance" in weight.name else values)
    model.export(path, verbose=False)
    return path


def chain(path, shape, *steps):
    x = y = keras.Input(shape)
    for step in steps:
        y = step(y)
    return export(path, x, y)


@pytest.mark.routing
def test_ranker_with_string_features_and_an_embedding(check, tmp_path):
    (tmp_path / "colours.txt").write_text("red\ngreen\nblue\n")
    colour = keras.Input((), dtype="string", name="colour")
    numbers = keras.Input((13,), name="numbers")
    ids = layers.StringLookup(vocabulary=str(tmp_path / "colours.txt"))(colour)
    y = layers.Concatenate()([layers.Embedding(4, 6)(ids), numbers])
    y = layers.Dense(331, "relu")(y)
    y = layers.Dense(257, "relu")(y)
    source = export(check.path(), [colour, numbers], layers.Dense(1, "sigmoid")(y))

    result = check(source, calls=2 * 3)

    assert result.fused == ["bias+relu", "bias+relu", "bias+sigmoid"]
    assert not result.copies
    assert size(result.path) < size(source) * 1.01 + 100_000
    before, after = variables(source), variables(result.plain)
    assert before.keys() == after.keys()
    assert all(np.array_equal(before[key], after[key]) for key in before)


def test_dense_on_sequences_fuses_through_its_reshape(check):
    def block(x):
        return layers.Dense(7)(x) + x

    source = chain(check.path(), (None, 5), layers.Dense(7, "gelu"), block, layers.Dense(3, "silu"))
    assert check(source, calls=2 * 3).fused == ["bias+gelu", "bias+residual", "bias+silu"]


def test_einsum_dense_and_attention(check):
    def attend(x):
        return layers.MultiHeadAttention(num_heads=2, key_dim=3)(x, x)

    split = layers.EinsumDense("abc,cde->abde", (5, 3, 2), bias_axes="de", activation="relu")
    result = check(chain(check.path(), (5, 7), attend, split), calls=2 * 5)
    assert result.fused == [*["bias"] * 4, "bias+relu"]
    assert not result.copies


@pytest.mark.parametrize(
    ("layer", "per_step"),
    [
        (lambda: layers.LSTM(5), 2),
        (lambda: layers.GRU(5), 2),
        (lambda: layers.GRU(5, reset_after=False), 3),
    ],
    ids=["lstm", "gru", "gru with a sliced kernel"],
)
def test_recurrent_layers(check, layer, per_step):
    result = check(
        chain(check.path(), (3, 7), layer()), calls=2 * 3 * per_step, restores=per_step == 2
    )
    assert not result.copies
    assert not result.reasons


@pytest.mark.parametrize("lowered", [True, False])
def test_frozen_recurrent_layer(check, tmp_path, lowered):
    model = keras.Sequential([keras.Input((3, 7)), layers.LSTM(5), layers.Dense(3, "tanh")])
    source = freeze_function(tmp_path / "lstm.pb", model, [spec(None, 3, 7)], lowered)
    assert not check(source, calls=3 * 2 + 1).copies


@pytest.mark.parametrize("use_bias", [True, False])
def test_batch_normalization_is_folded(check, use_bias):
    steps = layers.Dense(9, use_bias=use_bias), layers.BatchNormalization(), layers.ReLU()
    result = check(chain(check.path(), (7,), *steps), calls=2, restores=False)
    [product] = result.products
    assert (product.folded, product.folding_rounds) == (("batch normalization",), True)
    assert result.fused == ["bias+relu"]
    for path in result.path, result.plain:
        assert sorted(each.size for each in variables(path).values()) == [9, 63]
        assert all(isinstance(each, tf.Variable) for each in tf.saved_model.load(path).variables)


def test_batch_normalization_after_an_activation_is_folded_into_the_next_layer(check):
    steps = layers.Dense(9, "relu"), layers.BatchNormalization(), layers.Dense(3, "sigmoid")
    result = check(chain(check.path(), (7,), *steps), calls=2 * 2, restores=False)
    assert [each.folded for each in result.products] == [(), ("batch normalization",)]
    assert sorted(each.size for each in variables(result.path).values()) == [3, 9, 27, 63]


def test_a_model_saved_again_is_still_routed_and_unpacks(check):
    source = chain(check.path(), (7,), layers.Dense(9, "silu"), layers.Dense(5))
    expected = serving.run(source, "objects")
    half = optimize(source, check.path(), exclude=[optimize(source, check.path()).products[1].name])
    loaded, again = tf.saved_model.load(half.path), check.path()
    tf.saved_model.save(loaded, again, loaded.signatures)
    check.answers(again, "objects", expected, calls=2)

    whole = optimize(again, check.path())
    assert not whole.copies
    check.answers(whole.path, "session", expected, calls=2 * 2)
    plain = unpack(whole.path, check.path())
    assert weights(plain) == weights(source)
    assert_same(serving.run(plain, "objects"), expected)
