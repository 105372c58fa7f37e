"""Networks of the common families, on seeded weights."""

import itertools

import torch
from torch import Tensor, nn
from torch.nn import functional


def _unit(
    inputs: int, outputs: int, size: int, activation: type, stride: int = 1, groups: int = 1
) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), activation())


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class UNet(nn.Module):
    """Four levels, with bilinear upsampling and joined skip connections."""

    def __init__(self, widths: tuple[int, ...] = (32, 64, 128, 256)) -> None:
        super().__init__()

        def pair(inputs: int, outputs: int) -> nn.Module:
            return nn.Sequential(*(_unit(c, outputs, 3, nn.ReLU) for c in (inputs, outputs)))

        self.down = nn.ModuleList(pair(a, b) for a, b in itertools.pairwise((3, *widths)))
        self.up = nn.ModuleList(pair(a + b, b) for a, b in itertools.pairwise(widths[::-1]))
        self.head = nn.Conv2d(widths[0], 2, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for level in self.down:
            skips.append(level(functional.max_pool2d(skips[-1], 2) if skips else x))
        x = skips.pop()
        for level in self.up:
            x = functional.interpolate(x, scale_factor=2.0, mode="bilinear")
            x = level(torch.cat([skips.pop(), x], 1))
        return self.head(x)


class SplitStage(nn.Module):
    """Splits its channels, runs half through residual blocks, and joins every step's result."""

    def __init__(self, inputs: int, outputs: int, depth: int = 1) -> None:
        super().__init__()
        half = outputs // 2
        self.first = _unit(inputs, outputs, 1, nn.SiLU)
        self.blocks = nn.ModuleList(
            Residual(*(_unit(half, half, 3, nn.SiLU) for _ in range(2))) for _ in range(depth)
        )
        self.last = _unit((2 + depth) * half, outputs, 1, nn.SiLU)

    def forward(self, x: Tensor) -> Tensor:
        parts = list(self.first(x).chunk(2, 1))
        for block in self.blocks:
            parts.append(block(parts[-1]))
        return self.last(torch.cat(parts, 1))


class Pyramid(nn.Module):
    """Joins three max pools of growing reach."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.first = _unit(width, width // 2, 1, nn.SiLU)
        self.last = _unit(2 * width, width, 1, nn.SiLU)

    def forward(self, x: Tensor) -> Tensor:
        parts = [self.first(x)]
        for _ in range(3):
            parts.append(functional.max_pool2d(parts[-1], 5, 1, 2))
        return self.last(torch.cat(parts, 1))


class Detector(nn.Module):
    """In the style of YOLO: a backbone, a neck that goes up and down, and heads at three scales."""

    def __init__(self, outputs: int = 84) -> None:
        super().__init__()

        def stage(width: int, depth: int) -> nn.Module:
            halve = _unit(width // 2, width, 3, nn.SiLU, 2)
            return nn.Sequential(halve, SplitStage(width, width, depth))

        def head(width: int) -> nn.Module:
            units = (_unit(c, 64, 3, nn.LeakyReLU) for c in (width, 64))
            return nn.Sequential(*units, nn.Conv2d(64, outputs, 1), nn.Flatten(2))

        self.backbone = nn.ModuleList(
            [
                nn.Sequential(_unit(3, 32, 3, nn.SiLU, 2), stage(64, 1), stage(128, 2)),
                stage(256, 2),
                nn.Sequential(stage(512, 1), Pyramid(512)),
            ]
        )
        self.up = nn.ModuleList(SplitStage(3 * width, width) for width in (256, 128))
        self.halve = nn.ModuleList(_unit(width, width, 3, nn.SiLU, 2) for width in (128, 256))
        self.down = nn.ModuleList(SplitStage(3 * width, 2 * width) for width in (128, 256))
        self.heads = nn.ModuleList(head(width) for width in (128, 256, 512))

    def forward(self, x: Tensor) -> Tensor:
        scales = [x := stage(x) for stage in self.backbone]
        for index, stage in zip((1, 0), self.up, strict=True):
            larger = functional.interpolate(scales[index + 1], scale_factor=2.0)
            scales[index] = stage(torch.cat([larger, scales[index]], 1))
        for index, (halve, stage) in enumerate(zip(self.halve, self.down, strict=True)):
            scales[index + 1] = stage(torch.cat([halve(scales[index]), scales[index + 1]], 1))
        found = torch.cat([head(x) for head, x in zip(self.heads, scales, strict=True)], 2)
        return torch.cat([found[:, :4], found[:, 4:].sigmoid()], 1)


class SqueezeAndExcite(nn.Sequential):
    def __init__(self, width: int) -> None:
        narrow = (width // 4 + 7) // 8 * 8
        squeeze = nn.AdaptiveAvgPool2d(1), nn.Conv2d(width, narrow, 1), nn.ReLU()
        super().__init__(*squeeze, nn.Conv2d(narrow, width, 1), nn.Hardsigmoid())

    def forward(self, x: Tensor) -> Tensor:
        return x * super().forward(x)


# Filter size, expanded channels, output channels, stride, and whether it has squeeze-and-excite.
MOBILE_BLOCKS = [
    *[(3, 16, 16, 1, False), (3, 64, 24, 2, False), (3, 72, 24, 1, False)],
    *[(5, 72, 40, 2, True), (5, 120, 40, 1, True), (5, 120, 40, 1, True)],
    *[(3, 240, 80, 2, False), (3, 200, 80, 1, False), (3, 184, 80, 1, False)],
    *[(3, 480, 112, 1, True), (3, 672, 112, 1, True)],
    *[(5, 672, 160, 2, True), (5, 960, 160, 1, True), (5, 960, 160, 1, True)],
]


def mobile_features(blocks: list[tuple], early_activation: type) -> list[nn.Module]:
    """MobileNetV3's layers up to its pool. The later blocks use hard-swish."""
    layers, channels = [_unit(3, 16, 3, nn.Hardswish, 2)], 16
    for size, wide, outputs, stride, excites in blocks:
        activation = early_activation if outputs <= 40 else nn.Hardswish
        steps = [_unit(channels, wide, 1, activation)] if wide != channels else []
        steps.append(_unit(wide, wide, size, activation, stride, groups=wide))
        steps += [SqueezeAndExcite(wide)] if excites else []
        steps.append(_unit(wide, outputs, 1, nn.Identity))
        layers.append((Residual if (stride, channels) == (1, outputs) else nn.Sequential)(*steps))
        channels = outputs
    return [*layers, _unit(channels, 960, 1, nn.Hardswish), nn.AdaptiveAvgPool2d(1)]


def mobilenet() -> nn.Module:
    """In the style of MobileNetV3, with ReLU6 in the early blocks."""
    features = mobile_features(MOBILE_BLOCKS, nn.ReLU6)
    head = nn.Flatten(), nn.Linear(960, 1280), nn.Hardswish(), nn.Linear(1280, 1000)
    return nn.Sequential(*features, *head)


def audio(width: int = 192) -> nn.Module:
    """Causal dilated convolutions over the frames of a spectrogram."""

    def block(dilation: int) -> nn.Module:
        causal = nn.ConstantPad1d((2 * dilation, 0), 0.0)
        mix = nn.Conv1d(width, width, 3, dilation=dilation), nn.BatchNorm1d(width)
        return Residual(causal, *mix, nn.LeakyReLU(0.1), nn.Conv1d(width, width, 1))

    front = nn.Conv1d(80, width, 5, padding=2), nn.GELU(), nn.Conv1d(width, width, 3, 2, 1)
    blocks = [block(dilation) for dilation in (1, 2, 4, 8)]
    return nn.Sequential(*front, nn.GELU(), *blocks, nn.MaxPool1d(2), nn.Conv1d(width, 32, 1))
