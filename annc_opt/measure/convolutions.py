"""How KPGEMM tiles a convolution, and what it then costs."""

from __future__ import annotations

import math
from collections.abc import Sequence

from annc_opt.measure.roofline import Roof
from annc_opt.products import Step
from annc_opt.report import Report
from kpgemm._ops.conv import Conv


def cost(
    op: Conv, step: Step, is_channels_first: bool, buffer_bytes: int, roof: Roof
) -> Report | None:
    """For one run of the model. None if the step's shapes are not those of this op.

    `is_channels_first` is for a stock op, whose images need not be laid out like those of `op`.
    """
    x_shape, y_shape = step.shapes
    rank = op.window.rank
    if min(len(x_shape), len(y_shape)) < rank + 2 or not step.outputs:
        return None
    batch = y_shape[0]
    out = _sides(y_shape, rank, is_channels_first or op.writes_channels_first)
    sides = _sides(x_shape, rank, is_channels_first or op.reads_channels_first)
    if op.window.output_sizes(sides) != out:  # the host's op is given an image already padded
        sides = _input_sides(op, out)
    channels = op.parts[0] if op.parts else op.channels
    shape = (channels, *sides) if op.reads_channels_first else (*sides, channels)
    try:
        tiling = op.tiling((batch, *shape), buffer_bytes)
    except ValueError:
        return None

    pixels, stored = batch * math.prod(out), op.format
    values = batch * math.prod(sides) * op.channels + pixels * op.filters * (1 + op.residual)
    done, moved = 2 * tiling.multiplications * step.calls, tiling.bytes_moved * step.calls
    return {
        "calls": step.calls,
        "m": pixels,
        "k": stored.k,
        "n": stored.n,
        "flops": 2 * pixels * stored.k * stored.n * step.calls,
        "bytes": (4 * values + stored.nbytes) * step.calls,
        "traffic_bytes": moved,
        "intensity": done / moved,
        "bound": "compute" if done / moved >= roof.ridge else "memory",
        "roofline_seconds": float(roof.seconds(done, moved)),
        "image": [batch, *sides],
        "tiling": tiling._asdict(),
    }


def _sides(shape: Sequence[int], rank: int, is_channels_first: bool) -> tuple[int, ...]:
    """From the end, as TensorFlow's 1-D convolution has one more axis after the batch."""
    return tuple(shape[-rank:] if is_channels_first else shape[-rank - 1 : -1])


def _input_sides(op: Conv, out: Sequence[int]) -> tuple[int, ...]:
    """The largest image that gives this output."""
    window, sides = op.window, []
    for axis, count in enumerate(out):
        side = count * window.strides[axis]
        if not isinstance(window.padding, str):
            side += window.extents[axis] - 1 - sum(window.padding[axis :: window.rank])
        sides.append(side)
    return tuple(sides)
