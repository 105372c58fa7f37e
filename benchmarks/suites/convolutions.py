"""CNNs with random weights on photos, and 3×3 layers alone, beside the peers' calibrated int8."""

from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import cache, peers
from benchmarks.builders import OnnxBuilder, floats
from benchmarks.peers import Peers
from benchmarks.subject import Subject
from benchmarks.suites import published

# A chain repeats one layer, so that converting its input and output is a small share of it.
CHAIN_LENGTH = 6
# (side, channels): the stages of ResNet, and of detectors and VGG.
STAGES = ((56, 64), (28, 128), (14, 256), (80, 128), (40, 256), (28, 512))


def _chain(side: int, channels: int) -> Subject:
    shape = (1, channels, side, side)
    model = cache.kept(f"chain-{side}x{side}x{channels}.onnx", partial(_save_chain, shape))
    images = np.random.default_rng(0).standard_normal((4, *shape), np.float32)
    request, *others = ({"x": image} for image in images)
    title = f"{side}×{side}, {channels} channels"
    return Subject(model, {title: request}, Peers(model, peers.ALL_INT8, others), ("f32", "int8"))


def _save_chain(shape: tuple[int, ...], path: Path) -> None:
    builder, y, channels = OnnxBuilder(), "x", shape[1]
    for _ in range(CHAIN_LENGTH):
        w = builder.normal((channels, channels, 3, 3), (2 / 9 / channels) ** 0.5)
        y = builder.relu(builder.op("Conv", y, w, builder.normal((channels,), 0.1), pads=[1] * 4))
    builder.save([floats("x", shape)], y, path)


SUBJECTS = {
    "unet": partial(published.cnn, "unet", "U-Net"),
    "detector": partial(published.cnn, "detector", "Like YOLO"),
    "mobilenet": partial(published.cnn, "mobilenet", "Like MobileNet"),
    **{f"chain-{side}x{channels}": partial(_chain, side, channels) for side, channels in STAGES},
}
