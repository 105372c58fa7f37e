"""Tells a range that calibration alone has set from one that may stand for an activation.

ONNX Runtime's quantizer measures a float32 model, so clipping to a range only adds error. But it
removes a Relu or a Clip that follows a quantized op, and that op's range then does the work. A
model from any other tool may have been trained with its ranges, so all of them count.
"""

from __future__ import annotations

from annc_opt.formats.onnx.analysis.index import Node, Value
from annc_opt.ir import ops

QUANTIZERS = ("QuantizeLinear", "com.microsoft.QuantizeLinear")
DEQUANTIZERS = ("DequantizeLinear", "com.microsoft.DequantizeLinear")
_CALIBRATING_PRODUCER = "onnx.quantize"


def is_only_measured(rounding: Node, low: float) -> bool:
    """Whether the range of the integers that this node gives, from `low` up, needs no Clip."""
    x = rounding.input(0)
    maker = x.producer if x and rounding.op in QUANTIZERS else rounding
    if not maker or rounding.graph.index.model.producer_name != _CALIBRATING_PRODUCER:
        return False
    if maker.op in ("MatMul", "QLinearMatMul"):
        # A product and its bias are one layer, but a range from 0 may still be a ReLU.
        return low < 0 and _goes_to_bias(rounding.result)
    return maker is not rounding and not _is_quantized(maker)


def _is_quantized(node: Node) -> bool:
    """An op that reads dequantized values may be, unless it shows that the quantizer left it."""
    # The quantizer gives a softmax of its own the whole range from 0 to 1.
    if node.is_a(ops.Softmax) or _adds_float_bias(node):
        return False
    makers = (value.producer for value in node.inputs if value and value.producer)
    return any(each.op in DEQUANTIZERS for each in (node, *makers))


def _goes_to_bias(integers: Value | None) -> bool:
    dequantizer = integers.sole_reader if integers else None
    real = dequantizer.result if dequantizer and dequantizer.op in DEQUANTIZERS else None
    return bool(real and real.sole_reader and _adds_float_bias(real.sole_reader))


def _adds_float_bias(node: Node) -> bool:
    vectors = (each for each in node.operands if each.constant and len(each.constant.shape) == 1)
    return node.is_a(ops.Add, ops.BiasGelu) and any(
        not (each.producer and each.producer.op in DEQUANTIZERS) for each in vectors
    )
