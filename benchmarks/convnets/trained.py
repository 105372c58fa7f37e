"""ResNet-18, ResNet-50 and MobileNetV3 on their published weights, in plain PyTorch."""

import re
from collections.abc import Callable, Sequence

from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import Tensor, nn

from benchmarks.convnets import seeded

# The names of MobileNetV3's parts, and of a block's layers, in the order in which they run.
_MOBILE_PARTS = ["conv_stem", "bn1", "blocks", "conv_head", "classifier"]
_MOBILE_LAYERS = ["conv", "conv_pw", "bn1", "conv_dw", "bn2"]
_MOBILE_LAYERS += ["conv_reduce", "conv_expand", "conv_pwl", "bn3"]
_FIRST_MOBILE_LAYERS = ["conv_dw", "bn1", "conv_pw", "bn2"]  # that block does not widen


def _normalized(inputs: int, outputs: int, size: int, stride: int = 1) -> list[nn.Module]:
    return [
        nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False),
        nn.BatchNorm2d(outputs),
    ]


class Block(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int, bottleneck: bool) -> None:
        super().__init__()
        self.outputs = 4 * width if bottleneck else width
        if bottleneck:
            layers = [(inputs, width, 1), (width, width, 3, stride), (width, self.outputs, 1)]
        else:
            layers = [(inputs, width, 3, stride), (width, width, 3)]
        steps = [step for layer in layers for step in (*_normalized(*layer), nn.ReLU())]
        self.branch = nn.Sequential(*steps[:-1])
        projects = stride > 1 or inputs != self.outputs
        self.shortcut = nn.Sequential(*_normalized(inputs, self.outputs, 1, stride) * projects)

    def forward(self, x: Tensor) -> Tensor:
        return (self.branch(x) + self.shortcut(x)).relu()


def _resnet(depths: Sequence[int], bottleneck: bool) -> nn.Module:
    layers, channels = [*_normalized(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], 64
    for stage, depth in enumerate(depths):
        for index in range(depth):
            stride = 2 if stage and not index else 1
            layers.append(Block(channels, 64 << stage, stride, bottleneck))
            channels = layers[-1].outputs
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000))


def _load(network: nn.Module, repository: str, place: Callable[[str], tuple]) -> nn.Module:
    """Fill the network's layers, in order, from the published ones sorted by `place`."""
    weights = load_file(hf_hub_download(repository, "model.safetensors"))
    published = sorted({key.rpartition(".")[0] for key in weights}, key=place)
    ours = dict.fromkeys(key.rpartition(".")[0] for key in network.state_dict())
    names = dict(zip(published, ours, strict=True))
    keys = {key: key.rpartition(".") for key in weights}
    network.load_state_dict({f"{names[a]}.{b}": weights[key] for key, (a, _, b) in keys.items()})
    return network


def _numbers(name: str) -> list[int]:
    return [int(digits) for digits in re.findall(r"\d+", name)]


def resnet18() -> nn.Module:
    def place(name: str) -> tuple:
        block = _numbers(name)[:2] if name.startswith("layer") else []
        return name == "fc", block, "downsample" in name, _numbers(name), "bn" in name

    return _load(_resnet([2, 2, 2, 2], bottleneck=False), "timm/resnet18.a1_in1k", place)


def resnet50() -> nn.Module:
    def place(name: str) -> tuple:
        return "classifier" in name, _numbers(name)[:2], name

    return _load(_resnet([3, 4, 6, 3], bottleneck=True), "microsoft/resnet-50", place)


def mobilenetv3() -> nn.Module:
    def place(name: str) -> tuple:
        part, *inner = name.split(".")
        layers = _FIRST_MOBILE_LAYERS if inner[:2] == ["0", "0"] else _MOBILE_LAYERS
        return _MOBILE_PARTS.index(part), inner[:2], layers.index(inner[-1]) if inner else 0

    blocks = seeded.MOBILE_BLOCKS[:9] + seeded.MOBILE_BLOCKS[8:]  # the ninth comes twice
    head = nn.Conv2d(960, 1280, 1), nn.Hardswish(), nn.Flatten(), nn.Linear(1280, 1000)
    network = nn.Sequential(*seeded.mobile_features(blocks, nn.ReLU), *head)
    return _load(network, "timm/mobilenetv3_large_100.ra_in1k", place)
