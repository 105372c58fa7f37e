"""A convolution with a constant filter.

before:  conv(x, w, bias)
after:   call(x, packed w, bias)
"""

from __future__ import annotations

import numpy as np

from annc_opt.ir import Constant, Node, Value, View, ops
from annc_opt.ir.constant import type_name
from annc_opt.passes.context import Refusal
from annc_opt.passes.conv.layer import Layer
from annc_opt.passes.matmul.products import folds_behind
from kpgemm.shared.ops.tags import compiled
from kpgemm.shared.ops.window import Window


def recognize(node: Node, view: View) -> Layer:
    """The convolution with none of its neighbours. Raises Refusal, with the reason."""
    if node.meaning.obstacle or node.result is None:
        raise Refusal(node.meaning.obstacle or "it has no result")
    x, operand, *bias = node.operands
    stored, op = filter_of(x, operand, view), node.expect(ops.Convolution)
    is_channels_first = op.is_channels_first
    rank = len(stored.shape) - 2
    if is_channels_first:
        stored = stored.transpose((*range(2, rank + 2), 1, 0))
    *size, depth, filters = stored.shape
    if op.is_depthwise:
        groups, depth, filters = depth, 1, depth * filters
    else:
        groups = op.groups or _groups(x, depth)
    if x.rank not in (None, rank + 2) or any(each.shape not in (None, (filters,)) for each in bias):
        raise Refusal("its input or its bias does not fit its filter")
    try:
        layer = Layer(
            name=node.name,
            weights=(stored.main_source.name,),
            nodes=(node,),
            result=node.result,
            weight=stored.reshape((-1, filters)),
            features=(filters, *[1] * rank) if is_channels_first else (filters,),
            ranks=range(rank + 2, rank + 3),
            bias=bias[0] if bias else None,
            folded=folds_behind(stored),
            x=x,
            window=_window(op, tuple(size)),
            channels=depth * groups,
            groups=groups,
            is_channels_first=is_channels_first,
        )
        compiled(layer.op.tags)
    except ValueError:
        raise Refusal("its strides, dilations, padding or groups are out of range") from None
    return layer


def filter_of(x: Value, operand: Value, view: View) -> Constant:
    """Raises Refusal if it cannot be packed."""
    if (stored := operand.constant) is None:
        raise Refusal(operand.why_not_constant or "its filter is not constant")
    if x.is_fixed:
        raise Refusal("both operands are constant, so the host computes it once, at load")
    if stored.dtype != np.float32:
        raise Refusal(f"its filter is {type_name(stored.dtype)}, not float32")
    if len(stored.shape) not in (3, 4):
        raise Refusal("only 1-D and 2-D convolutions are packed")
    if not (stored.size and stored.sources):
        raise Refusal("its filter is empty, or is not stored in the model")
    if stored.is_quantized and not view.takes_quantized:
        raise Refusal("it is quantized")
    return stored


def _groups(x: Value, depth: int) -> int:
    """TensorFlow has no attribute for them: an input wider than the filter means groups."""
    channels = x.shape[-1] if x.shape else None
    if not channels:
        raise Refusal("the number of its input's channels is unknown")
    if channels % depth:
        raise Refusal("its input does not fit its filter")
    return channels // depth


def _window(op: ops.Convolution, size: tuple[int, ...]) -> Window:
    ones = (1,) * len(size)
    strides, dilations = op.strides or ones, op.dilations or ones
    padding = op.padding or (0, 0) * len(size)
    if op.size not in ((), size):
        raise Refusal("its kernel_shape is not its filter's")
    # With these, versions of ONNX Runtime crop the image or fail, against the specification.
    is_sparse = max(dilations) > 1 or any(s > k + 1 for s, k in zip(strides, size, strict=True))
    if is_sparse and isinstance(padding, str) and op.is_channels_first:
        raise Refusal("hosts differ on automatic padding with such strides or dilations")
    return Window(size, strides, dilations, padding)
