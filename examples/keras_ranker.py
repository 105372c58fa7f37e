"""Export a Keras 3 ranking model, optimize it, and serve it with stock TensorFlow.

ANNC_FLAGS=--layout-matmul python examples/keras_ranker.py FOLDER
"""

import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from keras import layers

import annc_opt

COUNTRIES = ["br", "cn", "de", "in", "us"]


def export(path: Path) -> None:
    """An untrained ranker: string features, embedding tables and four Dense layers."""
    keras.utils.set_random_seed(0)
    inputs = {
        "item": keras.Input((), dtype="string", name="item"),
        "country": keras.Input((), dtype="string", name="country"),
        "history": keras.Input((176,), name="history"),
    }
    item = layers.Embedding(20_000, 64)(layers.Hashing(20_000)(inputs["item"]))
    country = layers.Embedding(8, 16)(layers.StringLookup(vocabulary=COUNTRIES)(inputs["country"]))
    x = layers.Concatenate()([item, country, inputs["history"]])
    for width in (1024, 512, 256):
        x = layers.Dense(width, activation="relu", bias_initializer="random_normal")(x)
    model = keras.Model(inputs, {"score": layers.Dense(1, activation="sigmoid")(x)})
    model(as_tensors(candidates(1)))
    model.export(str(path), verbose=False)


def candidates(count: int) -> dict[str, np.ndarray]:
    random = np.random.default_rng(0)
    return {
        "item": np.array([f"item-{number}" for number in random.integers(10**6, size=count)]),
        "country": random.choice(COUNTRIES, count),
        "history": random.normal(size=(count, 176)).astype(np.float32),
    }


def as_tensors(request: dict[str, np.ndarray]) -> dict[str, tf.Tensor]:
    return {name: tf.constant(values) for name, values in request.items()}


def score(path: Path, request: dict[str, np.ndarray]) -> np.ndarray:
    """The serving code, which is the same for both models."""
    model = tf.saved_model.load(str(path))
    return model.signatures["serving_default"](**as_tensors(request))["score"].numpy()


def main(folder: Path) -> None:
    original, optimized = folder / "ranker", folder / "ranker-optimized"
    export(original)
    report = annc_opt.optimize(original, optimized)
    print("packed products:", report["summary"]["packed"])

    request = candidates(32)
    difference = np.abs(score(optimized, request) - score(original, request)).max()
    print(f"largest difference: {difference:.1e}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
