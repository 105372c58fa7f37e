"""PyTorch networks as ONNX files."""

import warnings
from pathlib import Path

import torch
from torch import nn

from benchmarks.convnets import seeded, trained

PUBLISHED = {
    "resnet18": trained.resnet18,
    "resnet50": trained.resnet50,
    "mobilenetv3": trained.mobilenetv3,
}
SEEDED = {
    "unet": seeded.UNet,
    "detector": seeded.Detector,
    "mobilenet": seeded.mobilenet,
    "audio": seeded.audio,
}


def _network(name: str, shape: tuple[int, ...]) -> nn.Module:
    if name in PUBLISHED:
        return PUBLISHED[name]().eval()
    torch.manual_seed(0)
    network = SEEDED[name]()
    # Real statistics keep every layer's values near 1, so an error anywhere reaches the output.
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):
            layer.momentum = 1.0
            nn.init.normal_(layer.weight, 1.0, 0.1)
            nn.init.normal_(layer.bias, 0.0, 0.1)
    with torch.no_grad():
        network(torch.randn(2, *shape[1:]))
    return network.eval()


def save(name: str, path: Path, shape: tuple[int, ...], *, dynamo: bool, dynamic: bool) -> None:
    axes = {0: "batch"} | ({axis: f"side{axis}" for axis in range(2, len(shape)) if dynamic})
    if dynamo:
        options = {"dynamic_shapes": [axes], "external_data": False, "verbose": False}
    else:
        options = {"dynamic_axes": {"x": axes}, "opset_version": 17}
    network, example = _network(name, shape), torch.randn(2, *shape[1:])
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(network, (example,), path, input_names=["x"], dynamo=dynamo, **options)
