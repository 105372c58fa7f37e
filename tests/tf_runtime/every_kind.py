"""Saves a model with convolutions, attention, a norm, and a branch that no input takes."""

import sys

import keras
import tensorflow as tf
from keras import layers


def save(path, jit_compile):
    keras.utils.set_random_seed(0)
    image = keras.Input((8, 8, 32))
    doubled = layers.Conv2DTranspose(32, 3, strides=2, padding="same")(image)
    tokens = layers.Reshape((-1, 32))(layers.Conv2D(32, 3, padding="same")(doubled))
    attended = layers.MultiHeadAttention(2, 16)(tokens, tokens)
    encoder = keras.Model(image, layers.LayerNormalization()(tokens + attended))
    root = tf.Module()
    root.weights = [variable.value for variable in encoder.variables]
    root.u, root.v = (tf.Variable(tf.random.normal((32, 5))) for _ in range(2))

    @tf.function(input_signature=[tf.TensorSpec(image.shape)], jit_compile=jit_compile)
    def serve(x):
        h = encoder(x)[:, 0]
        return tf.cond(
            tf.reduce_max(x) < 1e9,
            lambda: tf.matmul(h, root.u, name="taken"),
            lambda: tf.matmul(h, root.v, name="never"),
        )

    root.serve = serve
    tf.saved_model.save(root, path)


if __name__ == "__main__":
    save(sys.argv[1], jit_compile=sys.argv[2] == "xla")
