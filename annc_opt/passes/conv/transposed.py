"""A transposed convolution with a constant filter.

before:  conv_transpose(x, w, bias)
after:   call(x, packed w, bias)        w as a 1×1 layer with a filter for each tap

Hosts have several ways to give the result's size. Each becomes what the call cuts off and adds.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from annc_opt.findings import Product
from annc_opt.ir import Constant, Node, Shape, Term, View, ops
from annc_opt.ir.symbolic.inference import Inference
from annc_opt.ir.symbolic.known import Known, Unknowable, fixed
from annc_opt.passes.context import Context, Refusal
from annc_opt.passes.conv import convolution, one_dimension
from annc_opt.passes.conv.layer import Layer
from annc_opt.passes.matmul.products import folds_behind
from kpgemm.shared.ops.conv import Conv
from kpgemm.shared.ops.spread import Spread
from kpgemm.shared.ops.tags import compiled
from kpgemm.shared.ops.window import Window

_OUT_OF_RANGE = "its strides, dilations, padding, groups or output size are out of range"


@dataclass(frozen=True, kw_only=True, slots=True)
class TransposedLayer(Layer):
    """Its window is 1×1. Its weight has a row for each channel of a group and each tap, and a
    column for each output channel, so that scales fold into it as into any other."""

    spread: Spread

    @property
    def n(self) -> int:
        return math.prod(self.features or ())

    @property
    def op(self) -> Conv:
        plain = super(TransposedLayer, self).op
        return replace(plain, filters=self.n * self.spread.taps, spread=self.spread)

    def describe(self) -> Product:
        return Layer.describe(self._as_stored())

    def call(self, product: Product, x: Sequence[Term], residual: Term | None) -> Term:
        return Layer.call(self._as_stored(), product, x, residual)

    def _as_stored(self) -> TransposedLayer:
        weight, depth = self.weight, self.channels // self.groups
        if self.groups > 1:
            weight = weight.reshape((depth, self.spread.taps, self.groups, -1))
            weight = weight.transpose((0, 2, 1, 3))
        return replace(self, weight=weight.reshape((depth, -1)))


def recognize(node: Node, view: View, shapes: Inference) -> TransposedLayer:
    """The convolution with none of its neighbours. Raises Refusal, with the reason."""
    if node.result is None:
        raise Refusal("it has no result")
    op, (x, operand, *bias) = node.expect(ops.TransposedConvolution), node.operands
    stored, groups = convolution.filter_of(x, operand, view), op.groups or 1
    rank = len(stored.shape) - 2
    if op.is_channels_first:
        channels, size, filters = stored.shape[0], stored.shape[2:], stored.shape[1] * groups
    else:
        channels, size, filters = stored.shape[-1], stored.shape[:-2], stored.shape[-2]
    if x.rank not in (None, rank + 2) or any(each.shape not in (None, (filters,)) for each in bias):
        raise Refusal("its input or its bias does not fit its filter")
    if op.size not in ((), size):
        raise Refusal("its kernel_shape is not its filter's")
    ones = (1,) * rank
    window = Window(size, op.strides or ones, op.dilations or ones, op.padding or (0, 0) * rank)
    known = shapes.of(node.graph) if op.output_shape else None
    try:
        if op.is_channels_first:
            spread = _onnx_spread(op, window, known)
        else:
            spread = _tensorflow_spread(op, window, filters, known)
        layer = TransposedLayer(
            name=node.name,
            weights=(stored.main_source.name,),
            nodes=(node,),
            result=node.result,
            weight=_by_channel(stored, groups, op.is_channels_first).reshape((-1, filters)),
            features=(filters, *ones) if op.is_channels_first else (filters,),
            ranks=range(rank + 2, rank + 3),
            bias=bias[0] if bias else None,
            folded=folds_behind(stored),
            x=x,
            window=spread.pointwise,
            channels=channels,
            groups=groups,
            is_channels_first=op.is_channels_first,
            spread=spread,
        )
        compiled(layer.op.tags)
    except Unknowable:
        raise Refusal("we cannot tell how its output's size follows from its input's") from None
    except ValueError:
        raise Refusal(_OUT_OF_RANGE) from None
    # The host's op, which runs without the runtime, takes no more.
    if any(a >= s for a, s in zip(spread.output_padding, window.strides, strict=True)):
        raise Refusal(_OUT_OF_RANGE)
    return layer


def unwrap(layer: TransposedLayer, context: Context) -> Layer:
    """TensorFlow's 1-D layer is a 2-D one that keeps the image's only row as it is."""
    window, (before, after) = layer.spread.window, layer.spread.crops
    if (window.size[0], before[0], after[0], layer.spread.output_padding[0]) != (1, 0, 0, 0):
        return layer
    line = one_dimension.unwrap(layer, context)
    if line.rank == layer.rank or not isinstance(line, TransposedLayer):
        return layer
    along = Window(window.size[1:], window.strides[1:], window.dilations[1:], (before[1], after[1]))
    return replace(line, spread=Spread(along, layer.spread.output_padding[1:]))


def _by_channel(stored: Constant, groups: int, is_channels_first: bool) -> Constant:
    """The filter in the order (channel of a group, taps, output channel)."""
    if not is_channels_first:
        return stored.transpose((3, 0, 1, 2))
    if groups == 1:
        return stored.transpose((0, *range(2, len(stored.shape)), 1))
    channels, width, *_ = stored.shape
    return stored.reshape((groups, channels // groups, width, -1)).transpose((1, 3, 0, 2))


def _onnx_spread(op: ops.TransposedConvolution, window: Window, known: Known | None) -> Spread:
    """As ONNX Runtime's kernel has it: a given size, or else an automatic one, sets the padding."""
    added = op.output_padding or (0,) * window.rank
    if not (known or isinstance(window.padding, str)):
        return Spread(window, added)
    # By how much the uncut output is longer than the stride times the input.
    overhangs = [e - s + a for e, s, a in zip(window.extents, window.strides, added, strict=True)]
    if known:
        sides = [fixed(side) for side in known.shape(op.operands[0])[2:]]
        wanted = known.integers(op.output_shape)
        if any(size < side for size, side in zip(wanted, sides, strict=True)):
            raise Refusal("ONNX and its runtime differ on an output_shape below the input's")
        axes = zip(overhangs, sides, window.strides, wanted, strict=True)
        cuts = [overhang + side * stride - size for overhang, side, stride, size in axes]
        added = tuple(a + max(-cut, 0) for a, cut in zip(added, cuts, strict=True))
    elif any(added):
        raise Refusal("ONNX and its runtime differ on automatic padding with an output_padding")
    else:
        cuts = overhangs
    return Spread(replace(window, padding=_halved(cuts, window.padding == "same-upper")), added)


def _tensorflow_spread(
    op: ops.TransposedConvolution, window: Window, filters: int, known: Known | None
) -> Spread:
    """The op is given its output's shape, and pads as the convolution of that output would."""
    if not known:
        raise Unknowable
    wanted = known.sizes(op.output_shape)
    if len(wanted) == 4 and fixed(wanted[3]) != filters:
        raise Refusal("TensorFlow's kernels differ on groups in a transposed convolution")
    sides = known.shape(op.operands[0])[1:-1]
    axes = zip(wanted[1:3] if len(wanted) == 4 else wanted, sides, window.strides, strict=True)
    growths = [fixed(size - side * stride) for size, side, stride in axes]
    cuts = [e - s - g for e, s, g in zip(window.extents, window.strides, growths, strict=True)]
    if isinstance(pads := window.padding, str):
        if not all(-s < g <= 0 for s, g in zip(window.strides, growths, strict=True)):
            raise Refusal(_OUT_OF_RANGE)
        pads = _halved(cuts, more_at_end=True)
    added = tuple(pads[axis] + pads[2 + axis] - cut for axis, cut in enumerate(cuts))
    return Spread(replace(window, padding=pads), added)


def _halved(cuts: Sequence[int], more_at_end: bool) -> Shape:
    """The padding that takes so much off each axis, or nothing where that is negative."""
    less, more = [max(cut, 0) // 2 for cut in cuts], [(max(cut, 0) + 1) // 2 for cut in cuts]
    return (*less, *more) if more_at_end else (*more, *less)
