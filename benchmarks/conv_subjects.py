"""The convolutional models that the benchmarks and the large tests run, with real inputs."""

import subprocess
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import onnx

from benchmarks import cache, convnets, models, samples
from benchmarks.builders import OnnxBuilder
from benchmarks.calibrated import Calibrated
from benchmarks.conv_names import CHAIN_LENGTH, CHAINS
from benchmarks.convnets import KERAS_CNN
from benchmarks.hosts import Feeds


@dataclass
class Subject:
    """A model, the request to measure, and the peers' versions, calibrated on other requests."""

    model: Path
    request: Feeds
    peers: Calibrated


def load(name: str) -> Subject:
    if name in CHAINS:
        return _chain(name)
    return {"piper": _piper, "wav2vec2": _wav2vec2, KERAS_CNN: _keras_cnn}.get(name, _torch)(name)


def _chain(name: str) -> Subject:
    side, channels = CHAINS[name]
    shape = (1, channels, side, side)
    model = cache.kept(f"chain-{name}.onnx", partial(_save_chain, shape))
    images = np.random.default_rng(0).standard_normal((4, *shape), np.float32)
    request, *others = ({"x": image} for image in images)
    return Subject(model, request, Calibrated(model, others))


def _save_chain(shape: tuple[int, ...], path: Path) -> None:
    builder, y, channels = OnnxBuilder(use_gemm=False), "x", shape[1]
    for _ in range(CHAIN_LENGTH):
        w = builder.normal((channels, channels, 3, 3), (2 / 9 / channels) ** 0.5)
        y = builder.relu(builder.op("Conv", y, w, builder.normal((channels,), 0.1), pads=[1] * 4))
    x = onnx.helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, shape)
    models.save_graph(builder, [x], [y], path)


def _torch(name: str) -> Subject:
    model, side = models.exported(name), convnets.INPUT_SHAPES[name][2]
    request, *others = ({"x": photo} for photo in samples.normalized_photos(side))
    return Subject(model, request, Calibrated(model, others))


def _keras_cnn(name: str) -> Subject:
    """We optimize the SavedModel, and the peers get its conversion to ONNX."""
    model, side = cache.kept(name, partial(convnets.save, name)), convnets.INPUT_SHAPES[name][2]
    command = [sys.executable, "-m", "tf2onnx.convert", "--opset", "17", "--saved-model", model]
    converted = cache.kept(
        f"{name}.onnx",
        lambda path: subprocess.run([*command, "--output", path], check=True, stdout=sys.stderr),
    )
    photos = samples.normalized_photos(side, channels_last=True)
    request, *others = ({"x": photo} for photo in photos)
    return Subject(model, request, Calibrated(converted, others))


def _wav2vec2(name: str) -> Subject:
    model, (request, *others) = models.exported(name), samples.wav2vec2_requests()
    return Subject(model, request, Calibrated(model, others, is_transformer=True))


def _piper(name: str) -> Subject:
    model = cache.kept(f"{name}.onnx", samples.save_piper_with_held_durations)
    request, *others = samples.piper_requests(model)
    # The nodes outside every module turn durations into frames, so rounding there moves the sound.
    aligning = [node.name for node in onnx.load(model).graph.node if node.name.count("/") == 1]
    # In its QOperator form, `quantize_static` fails on Piper's attention.
    peers = Calibrated(model, others, float_nodes=aligning, ort_forms=["QDQ"])
    return Subject(model, request, peers)
