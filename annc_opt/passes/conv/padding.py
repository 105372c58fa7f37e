"""Zeros that the graph puts around an image become the convolution's own padding.

before:  conv(pad(x, 1), w)
after:   call(x, packed w) with padding 1
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from annc_opt.ir import ops
from annc_opt.passes.context import Context
from annc_opt.passes.conv import transposes
from annc_opt.passes.conv.layer import Layer

MOST = 1 << 12  # more is no convolution's padding, and may be past what a tag can hold


def fold(layer: Layer, context: Context) -> Layer:
    return _folded(transposes.before(layer, context) or layer, context) or layer


def _folded(layer: Layer, context: Context) -> Layer | None:
    node = layer.x.producer
    if not (node and (pad := node.means(ops.Pad)) and pad.is_zero and context.is_free(node)):
        return None
    pads, rank = pad.pads, layer.rank
    if len(pads) != 2 * rank or node.graph is not layer.result.graph:
        return None
    first = 2 if layer.is_channels_first and not layer.x_is_last else 1
    spatial = [pads[side + first + axis] for side in (0, rank) for axis in range(rank - 2)]
    is_only_spatial = sum(map(abs, pads)) == sum(spatial)
    if not (is_only_spatial and (wider := widened(layer, spatial))):
        return None
    taken = (node,) if layer.x.sole_reader else ()
    return replace(wider, x=node.operands[0], nodes=(*taken, *layer.nodes))


def widened(layer: Layer, pads: Sequence[int]) -> Layer | None:
    """The layer with this much more padding, if its own is explicit."""
    own = layer.window.padding
    if isinstance(own, str) or not all(0 <= pad <= MOST for pad in pads):
        return None
    total = tuple(a + b for a, b in zip(own, pads, strict=True))
    return replace(layer, window=replace(layer.window, padding=total))
