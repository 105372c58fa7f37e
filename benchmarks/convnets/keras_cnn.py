"""A Keras 3 image classifier, exported as a SavedModel."""

from pathlib import Path

import keras
import numpy as np
from keras import layers


def save(path: Path, shape: tuple[int, ...]) -> None:
    keras.utils.set_random_seed(0)

    def normalized(layer: keras.Layer, x: keras.KerasTensor) -> keras.KerasTensor:
        return layers.BatchNormalization(momentum=0.0)(layer(x))

    image = keras.Input(shape, name="x")
    x = layers.Conv2D(32, 3, padding="same", activation="relu")(layers.Rescaling(0.5)(image))
    for width in (64, 128, 256):
        x = layers.ReLU()(normalized(layers.Conv2D(width, 3, padding="same"), x))
        shortcut = x = layers.MaxPooling2D()(x)
        x = layers.ReLU()(normalized(layers.Conv2D(width, 3), layers.ZeroPadding2D()(x)))
        x = normalized(layers.Conv2D(width, 3, padding="same", use_bias=False), x)
        x = layers.ReLU()(layers.Add()([x, shortcut]))
    x = layers.ReLU(6.0)(normalized(layers.DepthwiseConv2D(3, 2, "same"), x))
    x = layers.Conv2D(512, 1, activation="hard_swish")(x)
    model = keras.Model(image, layers.Dense(100)(layers.GlobalAveragePooling2D()(x)))
    # One step in training mode gives the normalizations real statistics.
    model(np.random.default_rng(0).standard_normal((2, *shape), np.float32), training=True)
    model.export(str(path), verbose=False)
