"""Whether a region or a layer would beat the host: the sum of its parts in the cost model."""

from __future__ import annotations

import math
from typing import NamedTuple

from annc_opt import cost
from annc_opt.ir import Node, Value, ops
from annc_opt.passes.context import Context
from annc_opt.passes.conv import transposes
from annc_opt.passes.conv.channels_last.step import RegionOp, RegionRole
from annc_opt.passes.conv.layer import Layer
from annc_opt.passes.conv.regions import Region
from annc_opt.passes.guesses import Guesses, Image

# A user who names the pass gets it, unless it would be slower by this factor and these seconds.
_CLEAR_LOSS, _NOTICEABLE = 1.15, 100e-6
_NEAREST_RESIZE, _LINEAR_RESIZE, _SINE = 2, 5, 6


class _Times(NamedTuple):
    host: float
    ours: float


def usual_size(rank: int) -> int:
    """The side of an image, or the length of a signal, that the model leaves open."""
    return 224 if rank == 4 else 1024


def against_region(region: Region, sizes: Guesses, context: Context) -> str | None:
    """The reason to leave a channels-first region with ONNX Runtime, if there is one."""
    converted = [value for value, term in region.entries.items() if not isinstance(term, Value)]
    edges = sum(sizes.image(value, region.rank).size for value in (*converted, *region.exits))
    # The host has a blocked layout only for 2-D images.
    host = cost.passes_over(cost.REORDER * edges) if region.rank == 4 else 0
    host += sum(_host_transpose(sizes.image(each, region.rank)) for each in region.turned)
    ours = cost.passes_over(cost.TRANSPOSE * edges)
    for member in region.members:
        if isinstance(member, RegionOp):
            times = _step_times(member, region, sizes)
        else:
            times = _layer_times(region.placed(member), sizes, context)
        host, ours = host + times.host, ours + times.ours
    return _verdict(host, ours, context, "its region")


def against_layer(layer: Layer, sizes: Guesses, context: Context) -> str | None:
    """The reason to leave a channels-last layer with TensorFlow, if there is one."""
    y = sizes.image(layer.result, layer.rank)
    # TensorFlow fuses the first op after a convolution, and runs the others as passes.
    passes = sum(
        not node.is_a(ops.Convolution, ops.Identity, ops.Unknown) for node in layer.nodes[2:]
    )
    host = cost.tensorflow_convolution(layer.op, math.prod(layer.sides))
    return _verdict(host + cost.passes_over(passes * y.size), _ours(layer, context), context, "it")


def loses(before: float, after: float, must_gain: bool) -> bool:
    """Whether a change is refused, given the seconds before and after it."""
    return after > before and (must_gain or after > max(_CLEAR_LOSS * before, before + _NOTICEABLE))


def _verdict(host: float, ours: float, context: Context, subject: str) -> str | None:
    if loses(host, ours, context.has_every_pass):
        return f"{subject} would be no faster than in the host, by an estimate from the shapes"
    return None


def _step_times(step: RegionOp, region: Region, sizes: Guesses) -> _Times:
    if step.role in (RegionRole.ENTRY, RegionRole.EXIT) and step.nodes[0].is_a(ops.Transpose):
        image = (*step.inputs, *step.outputs)[0]
        is_saved = step.role is RegionRole.ENTRY or transposes.puts_channels_last(step.nodes[0])
        return _Times(_host_transpose(sizes.image(image, region.rank)) * is_saved, 0)
    if step.role not in (RegionRole.WINDOW, RegionRole.CARRIED):
        return _Times(0, 0)
    one_pass = cost.passes_over(sum(sizes.image(value, region.rank).size for value in step.outputs))
    # The host leaves its blocked layout and enters it again to broadcast, as in squeeze-and-excite,
    # to normalize, and to resize by other than whole factors.
    broadcasts = len({sizes.image(value, region.rank).pixels for value in step.inputs}) > 1
    normalizes = bool(step.inlined and step.inlined.needs_whole_inputs)
    leaves_layout = broadcasts or normalizes or step.nodes[0].is_a(ops.Resizing)
    passes = 2 if normalizes else _host_passes(step.nodes[0])
    host = one_pass * (passes + 2 * cost.REORDER * (leaves_layout and region.rank == 4))
    if step.outputs[0] in region.unjoined or step.outputs[0] in region.merged.unstored:
        return _Times(host, one_pass * normalizes / 2)
    slowdown = 1 if step.role is RegionRole.WINDOW else cost.CHANNELS_LAST_STEP
    return _Times(host, one_pass * (slowdown + normalizes / 2))


def _host_passes(node: Node) -> float:
    """The time of the host's op, in plain passes over its result."""
    if resizing := node.means(ops.Resizing):
        return _LINEAR_RESIZE if resizing.mode == "linear" else _NEAREST_RESIZE
    return _SINE if node.op == "Sin" else 1


def _host_transpose(image: Image) -> float:
    """The host transposes a 2-D image as it enters or leaves its blocked layout."""
    return cost.passes_over(
        image.size * (cost.REORDER if len(image.sides) == 2 else cost.TRANSPOSE)
    )


def _layer_times(layer: Layer, sizes: Guesses, context: Context) -> _Times:
    x, y = sizes.image(layer.x, layer.rank), sizes.image(layer.result, layer.rank)
    edges = x.size * layer.reads_channels_first + y.size * layer.writes_channels_first
    ours = _ours(layer, context) + cost.passes_over(cost.TRANSPOSE * edges)
    if layer.op.spread:
        return _Times(
            cost.onnxruntime_transposed(layer.op, x.pixels, x.size + y.size - edges), ours
        )
    return _Times(cost.onnxruntime_convolution(layer.op, y.pixels, edges), ours)


def _ours(layer: Layer, context: Context) -> float:
    """In the precision that was asked for. For `auto`, int16 stands for what it may choose."""
    is_open = context.measures_errors or not context.has_every_pass
    asked = {context.precision, "int16"} if is_open else {context.precision}
    forms = map(layer.in_precision, asked)
    return cost.CALL + min(cost.REFERENCE.convolution(op, layer.sides) for op in forms)
