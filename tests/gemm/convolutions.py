"""Windows, convolutions and pools in NumPy, as the references for the runtime's."""

import itertools

import numpy as np

from kpgemm.shared.ops.window import Window

ACTIVATIONS = {
    None: lambda y: y,
    "relu": lambda y: np.maximum(y, 0),
    "relu6": lambda y: np.clip(y, 0, 6),
    "hard-swish": lambda y: y * np.clip(y / 6 + 0.5, 0, 1),
    "leaky-relu": lambda y: np.where(y < 0, 0.1 * y, y),
    "clip": lambda y: np.clip(y, -0.5, 12),
    "silu": lambda y: y * (1 + np.tanh(y / 2)) / 2,
}
NUMBERS = {"leaky-relu": {"slope": 0.1}, "clip": {"low": -0.5, "high": 12.0}}


def square(size, stride=1, dilation=1, padding="same-upper"):
    return Window((size, size), (stride, stride), (dilation, dilation), padding)


def random_window(rng, rank):
    """Its padding is below its extent, and an image of 13 or more along each axis suits it."""
    size = tuple(rng.choice([1, 2, 3, 3, 3, 5], rank).tolist())
    strides, dilations = (tuple(rng.choice([1, 1, 1, 2, 3], rank).tolist()) for _ in range(2))
    given = tuple(int(rng.integers(taps)) for taps in size * 2)
    return Window(size, strides, dilations, [given, "same-upper", "same-lower"][rng.integers(3)])


def taps(x, window, fill=0.0):
    """For each tap of the window, what it reads of a channels-last image at every output."""
    pads, outputs = window.pads(x.shape[1:-1]), window.output_sizes(x.shape[1:-1])
    widths = [(0, 0), *zip(pads[: window.rank], pads[window.rank :], strict=True), (0, 0)]
    padded = np.pad(x.astype(np.float64), widths, constant_values=fill)
    for tap in itertools.product(*map(range, window.size)):
        picked = padded
        for axis, (at, count) in enumerate(zip(tap, outputs, strict=True)):
            places = at * window.dilations[axis] + np.arange(count) * window.strides[axis]
            picked = picked.take(places, axis + 1)
        yield picked


def convolve(op, x, w, *addends):
    """The op in float64, on the plain filter."""
    x = np.moveaxis(x, 1, -1) if op.reads_channels_first else x
    grouped = w.reshape(-1, op.channels // op.groups, op.groups, op.filters // op.groups)
    y = sum(
        np.einsum("...gc,cgm->...gm", seen.reshape(*seen.shape[:-1], op.groups, -1), weights)
        for seen, weights in zip(taps(x, op.window), grouped, strict=True)
    )
    y = y.reshape(*y.shape[:-2], op.filters) + (addends[0] if op.bias else 0)
    y = np.moveaxis(y, -1, 1) if op.writes_channels_first else y
    return ACTIVATIONS[op.activation](y + (addends[-1] if op.residual else 0))
