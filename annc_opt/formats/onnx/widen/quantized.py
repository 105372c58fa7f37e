"""Makes a quantized model compute in float32, on weights that are dequantized.

before:  y = Dequantize(QLinearConv(Quantize(x), w))
after:   y = Clip(Conv(Clip(x), (w - zero) * scale))

Quantizing an activation rounds it and clips it. The rounding goes, but the clip stays wherever it
may do the work of a ReLU or a Clip that the quantizer removed: see calibration.py.

Each integer activation gets a float32 twin, which later rules read. The integers can still be had,
so an op that we do not know goes on working, and those that nothing reads are removed afterwards.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import partial

from onnx import NodeProto, TensorProto

from annc_opt.formats.onnx.analysis.index import Graph, Index, Node, Value
from annc_opt.formats.onnx.io.protos import value_names
from annc_opt.formats.onnx.io.tensors import element_name
from annc_opt.formats.onnx.widen import dynamic
from annc_opt.formats.onnx.widen.calibration import DEQUANTIZERS, QUANTIZERS
from annc_opt.formats.onnx.widen.clips import only_moves
from annc_opt.formats.onnx.widen.reals import Grid, Reals, Twin, Unsupported
from annc_opt.formats.onnx.widen.splicing import splice

_FIRST_OPSET = 10  # that has QuantizeLinear
_ONE_AXIS_SOFTMAX_OPSET = 13


def is_needed(index: Index) -> bool:
    is_possible = index.opset >= _FIRST_OPSET and not index.model.training_info
    return is_possible and any(e.op in _QUANTIZED or e.op in dynamic.FLOAT_OPS for e in index.nodes)


def dequantize(index: Index) -> dict[str, float]:
    """Return the result of each new Clip, with the step that its values were rounded to."""
    names, twins, steps = value_names(index.model), dict[Value, Twin](), dict[str, float]()
    new: dict[Node | Graph, list[NodeProto]] = {}
    for node in index.in_order:
        rule = (
            _move if node.input(0) in twins and node.op not in _QUANTIZED else _RULES.get(node.op)
        )
        if rule and any(node.outputs):
            with suppress(Unsupported):
                rule(reals := Reals(node, names, twins, steps))
                new[node] = reals.nodes
    splice(index, new)
    return steps


def _quantize(reals: Reals) -> None:
    node, x, grid = reals.node, reals.operand(0), reals.grid(1)
    if x.is_fixed or x.dtype not in ("float32", None) or not node.result:
        raise Unsupported  # a weight is rounded as it was
    named = element_name(node.attribute("output_dtype", 0) or TensorProto.UINT8)
    reals.clip_to(x.name, grid, grid.zero.dtype if grid.zero else named)
    reals.nodes.append(node.proto)


def _dequantize(reals: Reals) -> None:
    node = reals.node
    if node.attribute("block_size", 0) or not _gives_float32(node):
        raise Unsupported
    reals.apply("identity", reals.real_at(0, node.attribute("axis", 1)))
    reals.finish(*node.proto.output)


def _gives_float32(dequantizer: Node) -> bool:
    return dequantizer.attribute("output_dtype", 0) in (0, TensorProto.FLOAT)


def _look_up(reals: Reals) -> None:
    """Dequantize the rows after the lookup, so that the host keeps the table small too."""
    maker = reals.operand(0).producer
    is_dequantized = maker and maker.op in DEQUANTIZERS and _gives_float32(maker)
    if not (maker and is_dequantized and (table := maker.input(0)) and table.constant):
        raise Unsupported
    rows = reals.float_op("Gather", table.name, *reals.names(1)).output[0]
    reals.dequantized(rows, table, Grid(maker.input(1), maker.input(2)))
    reals.finish(*reals.node.proto.output)


def _move(reals: Reals) -> None:
    """An op that only moves or measures integers does the same to their twin."""
    node = reals.node
    twin, others = reals.twins[reals.operand(0)], list(node.proto.input[1:])
    if node.op in ("Shape", "Size"):
        reals.float_op(node.op, twin.name)
        reals.finish(*node.proto.output)
        return
    if node.op == "Pad" and node.attribute("mode", "constant") == "constant":
        others[1:2] = [reals.real(node.input(2), twin.grid)]
    elif not only_moves(node):
        raise Unsupported
    moved = reals.float_op(node.op, twin.name, *others, outputs=len(node.outputs))
    moved.ClearField("name")  # the original may stay
    for value, name in zip(node.outputs, moved.output, strict=True):
        if value:
            reals.twins[value] = Twin(name, twin.grid)
    reals.nodes.append(node.proto)


def _bias(reals: Reals, at: int, x_scale: int, w_scale: int) -> str:
    """An int32 bias is in units of the product of both scales."""
    if not (bias := reals.node.input(at)):
        return ""
    scaled = reals.dequantized(bias.name, bias, Grid(reals.operand(w_scale), None), [-1])
    return reals.apply("mul", scaled, reals.reshape_to(reals.operand(x_scale).name, ()))


def _require_channels_first(node: Node) -> None:
    if node.attribute("channels_last", 0):
        raise Unsupported


def _conv(reals: Reals) -> None:
    _require_channels_first(reals.node)
    inputs = reals.real_at(0), reals.real_at(3, 0), _bias(reals, 8, 1, 4)
    reals.requantize(reals.float_op("Conv", *inputs, channels_last=None).output[0], reals.grid(6))


def _gemm(reals: Reals) -> None:
    """Its alpha scales the bias too, and without a last scale it gives float32."""
    node = reals.node
    columns = 0 if node.attribute("transB", 0) else 1
    inputs = reals.real_at(0), reals.real_at(3, columns), _bias(reals, 6, 1, 4)
    if not inputs[2] and node.opset < 11:
        inputs = (*inputs[:2], reals.floats(0))
    y = reals.float_op("Gemm", *inputs, beta=node.attribute("alpha", 1.0)).output[0]
    if node.input(7):
        reals.requantize(y, reals.grid(7))
    else:
        reals.finish(*node.proto.output)


def _binary(op_type: str, reals: Reals) -> None:
    """The second operand of a product may have a scale for each column."""
    y = reals.float_op(op_type, reals.real_at(0), reals.real_at(3, -1))
    reals.requantize(y.output[0], reals.grid(6))


def _unary(op_type: str, reals: Reals) -> None:
    _require_channels_first(reals.node)
    y = reals.float_op(op_type, reals.real_at(0), channels_last=None)
    reals.requantize(y.output[0], reals.grid(3))


def _softmax(reals: Reals) -> None:
    """It follows the definition of the opset that it names, which must then be the model's."""
    node = reals.node
    if (
        len({each < _ONE_AXIS_SOFTMAX_OPSET for each in (node.opset, node.attribute("opset", 0))})
        > 1
    ):
        raise Unsupported
    y = reals.float_op("Softmax", reals.real_at(0), axis=node.attribute("axis", -1), opset=None)
    reals.requantize(y.output[0], reals.grid(3))


def _concat(reals: Reals) -> None:
    parts = [reals.real_at(at) for at in range(2, max(len(reals.node.inputs), 3), 3)]
    reals.requantize(reals.float_op("Concat", *parts).output[0], reals.grid(0))


def _where(reals: Reals) -> None:
    y = reals.float_op("Where", reals.operand(0).name, reals.real_at(1), reals.real_at(4))
    reals.requantize(y.output[0], reals.grid(7))


_UNARY = ("Sigmoid", "LeakyRelu", "AveragePool", "GlobalAveragePool")
_QUANTIZED: dict[str, Callable[[Reals], None]] = {
    **dict.fromkeys(QUANTIZERS, _quantize),
    **dict.fromkeys(DEQUANTIZERS, _dequantize),
    **dict.fromkeys(("QLinearConv", "com.microsoft.QLinearConv"), _conv),
    "QLinearMatMul": partial(_binary, "MatMul"),
    "com.microsoft.QGemm": _gemm,
    **{f"com.microsoft.QLinear{op}": partial(_binary, op) for op in ("Add", "Mul")},
    **{f"com.microsoft.QLinear{op}": partial(_unary, op) for op in _UNARY},
    "com.microsoft.QLinearSoftmax": _softmax,
    "com.microsoft.QLinearConcat": _concat,
    "com.microsoft.QLinearWhere": _where,
    **dynamic.RULES,
}
_RULES = {**_QUANTIZED, "Gather": _look_up, "Mul": dynamic.scaled_product}
