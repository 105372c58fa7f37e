"""Convolutional networks as users export them, for the benchmarks and the large tests."""

from pathlib import Path

KERAS_CNN = "keras_cnn"
INPUT_SHAPES = {
    "resnet18": (1, 3, 224, 224),
    "resnet50": (1, 3, 224, 224),
    "mobilenetv3": (1, 3, 224, 224),
    "unet": (1, 3, 128, 128),
    "detector": (1, 3, 320, 320),
    "mobilenet": (1, 3, 224, 224),
    "audio": (1, 80, 800),
    KERAS_CNN: (1, 96, 96, 3),
}
TORCH_MODELS = tuple(name for name in INPUT_SHAPES if name != KERAS_CNN)


def save(name: str, path: Path, *, dynamo: bool = False, dynamic: bool = False) -> Path:
    """Write the Keras CNN as a SavedModel, and any other as ONNX from one of PyTorch's exporters.

    The batch size is always left open; `dynamic` leaves the image size open too.
    """
    if name == KERAS_CNN:
        from benchmarks.convnets import keras_cnn

        keras_cnn.save(path, INPUT_SHAPES[name][1:])
    else:
        from benchmarks.convnets import export

        export.save(name, path, INPUT_SHAPES[name], dynamo=dynamo, dynamic=dynamic)
    return path
