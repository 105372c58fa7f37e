"""Whether our kernels would beat the host's, judged from shapes alone.

The times are rough nanoseconds on one server core, fitted to chains of like layers. They are the
same on every machine, so that the same model always gives the same output.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from annc_opt.ir import Value, ops
from annc_opt.passes.context import Context
from annc_opt.passes.conv.channels_last.step import Role, Step
from annc_opt.passes.conv.estimates import Estimates, Image
from annc_opt.passes.conv.layer import Layer
from annc_opt.passes.conv.regions import Region

_LANES = 16
_MULTIPLY_ADD = 0.0195  # in full vectors, near the FMA peak
_MOVE = 0.3  # a value read or written by a plain pass over an image
_REORDER = 0.35  # a value moved between the graph's layout and the host's blocked one
_TRANSPOSE = 0.7
_CALL = 2_000
_PIXEL = 4  # to find a window, in our direct form
# What an activation costs ONNX Runtime, in plain passes. Any other takes two.
_ACTIVATION_PASSES = {None: 0, "relu": 0, "relu6": 1, "leaky-relu": 1, "hard-swish": 1}
_INTEGER_SHARE = 0.6  # of a 1×1 layer's time, that it takes in an integer precision
# One who names the pass gets it, unless that would cost this share and this much time.
_CLEAR_LOSS, _NOTICEABLE = 1.15, 100_000


class Times(NamedTuple):
    host: float
    ours: float


def against_region(region: Region, sizes: Estimates, context: Context) -> str | None:
    """The reason to leave a channels-first region with ONNX Runtime, if there is one."""
    return _verdict(region_times(region, sizes, context), context, "its region")


def against_layer(layer: Layer, sizes: Estimates, context: Context) -> str | None:
    """The reason to leave a channels-last layer with TensorFlow, if there is one."""
    y = sizes.of(layer.result, layer.rank)
    # TensorFlow reorders the filter on each call, and runs much of what we fuse as passes.
    passes = sum(
        not node.is_a(ops.Convolution, ops.Identity, ops.Unknown) for node in layer.nodes[2:]
    )
    host = 1.3 * _blocked(layer, y) + _REORDER * layer.weight.size + _MOVE * y.size * passes
    host += 10 * _CALL
    return _verdict(Times(host, _ours(layer, y, context)), context, "it")


def region_times(region: Region, sizes: Estimates, context: Context) -> Times:
    converted = [value for value, term in region.entries.items() if not isinstance(term, Value)]
    edges = sum(sizes.of(value, region.rank).size for value in (*converted, *region.exits))
    reorder = _REORDER if region.rank == 4 else 0
    host, ours = reorder * edges, _TRANSPOSE * edges
    for member in region.members:
        if isinstance(member, Step):
            times = _step_times(member, region, sizes)
        else:
            times = _layer_times(region.placed(member), sizes, context)
        host, ours = host + times.host, ours + times.ours
    return Times(host, ours)


def _verdict(times: Times, context: Context, subject: str) -> str | None:
    host, ours = times
    is_clear_loss = ours > _CLEAR_LOSS * host and ours - host > _NOTICEABLE
    if is_clear_loss or (context.has_every_pass and ours > host):
        return f"{subject} would be no faster than in the host, by an estimate from the shapes"
    return None


def _step_times(step: Step, region: Region, sizes: Estimates) -> Times:
    if step.role in (Role.EXIT, Role.QUERY):
        return Times(0, 0)
    given = {sizes.of(value, region.rank).pixels for value in step.inputs}
    size = sum(sizes.of(value, region.rank).size for value in step.outputs)
    # The host leaves its blocked layout to broadcast, as in squeeze-and-excite.
    reorders = 2 if len(given) > 1 and region.rank == 4 else 0
    passes = 2 if step.nodes[0].is_a(ops.BatchNorm) else 1
    ours = _MOVE * size * passes * (1 if step.role is Role.WINDOW else 1.3)
    host = (_MOVE + reorders * _REORDER) * size
    return Times(host, 0 if step.outputs[0] in region.unjoined else ours)


def _layer_times(layer: Layer, sizes: Estimates, context: Context) -> Times:
    """In ONNX Runtime, which has a blocked layout only for 2-D images."""
    x, y = sizes.of(layer.x, layer.rank), sizes.of(layer.result, layer.rank)
    edges = x.size * layer.reads_channels_first + y.size * layer.writes_channels_first
    per_group = min(layer.channels, layer.n) // layer.groups
    is_blocked = layer.groups in (1, layer.channels) or per_group % _LANES == 0
    if layer.rank == 4 and is_blocked:
        is_wide = layer.groups == 1 and layer.channels > _LANES  # then its input is in blocks too
        padded = _whole(layer.channels) / layer.channels if is_wide else 1
        host = _blocked(layer, y) * padded + _REORDER * edges
    else:
        host = _unfolded(layer, y)
    host += _CALL + _MOVE * y.size * _ACTIVATION_PASSES.get(layer.activation, 2)
    return Times(host, _ours(layer, y, context) + _TRANSPOSE * edges)


def _blocked(layer: Layer, y: Image) -> float:
    """A direct convolution whose vectors run over the filters."""
    if _is_depthwise(layer):
        return y.pixels * _whole(layer.n) * (0.15 + 0.025 * layer.k)
    return _MULTIPLY_ADD * y.pixels * layer.k * _whole(layer.n // layer.groups) * layer.groups


def _unfolded(layer: Layer, y: Image) -> float:
    """A copy of every window, and then a product whose vectors run over the pixels."""
    copied = 0 if layer.op.is_product else y.pixels * layer.k * layer.groups
    return _MULTIPLY_ADD * _whole(y.pixels) * layer.weight.size + _MOVE * copied


def _ours(layer: Layer, y: Image, context: Context) -> float:
    direct = _blocked(layer, y)
    if _is_depthwise(layer):
        return 1.3 * direct + _CALL
    if layer.op.is_product:
        may_be_integer = context.precision in ("int8", "int16") or not context.has_every_pass
        return direct * (_INTEGER_SHARE if may_be_integer else 1.1) + _CALL
    return min(1.15 * direct + _PIXEL * y.pixels, _winograd(layer, y)) + 2 * _CALL


def _winograd(layer: Layer, y: Image) -> float:
    """F(4, 3) along each axis: six multiplications for four outputs, and the transforms."""
    window, channels = layer.window, layer.channels // layer.groups
    takes_it = window.size == (3, 3) or (window.rank == 1 and window.size[0] >= 3)
    if not takes_it or max(window.strides) > 1 or channels < _LANES:
        return math.inf
    points = math.prod(math.ceil(size / 3) * 6 for size in window.size)
    # A dilated layer is one plain layer for each offset of the image.
    offsets = zip(y.sides, window.dilations, strict=True)
    tiles: float = math.prod(step * math.ceil(side / (4 * step)) for side, step in offsets)
    tiles *= 1.5 if window.rank == 2 and max(window.dilations) > 1 else 1
    pairs = channels * _whole(layer.n // layer.groups) * layer.groups
    products = 1.25 * _MULTIPLY_ADD * tiles * pairs
    return points * (products + 0.2 * tiles * (layer.channels + layer.n) + 0.12 * pairs)


def _is_depthwise(layer: Layer) -> bool:
    return layer.groups == layer.channels > 1


def _whole(count: int) -> int:
    """Rounded up to whole vectors."""
    return math.ceil(count / _LANES) * _LANES
