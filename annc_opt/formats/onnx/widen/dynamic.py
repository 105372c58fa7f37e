"""The ops that `quantize_dynamic` writes, and those that ONNX Runtime fuses them into.

before:  q, s, z = DynamicQuantizeLinear(x)    y = Cast(MatMulInteger(q, w, z, zero)) * (s * scale)
after:   y = MatMul(x, (w - zero) * scale)

Their range follows each input, so nothing is clipped.
"""

from __future__ import annotations

from collections.abc import Callable

from onnx import TensorProto

from annc_opt.formats.onnx.analysis.index import Node, Value
from annc_opt.formats.onnx.widen.reals import Grid, Reals, Twin, Unsupported

FLOAT_OPS = {"MatMulInteger": "MatMul", "ConvInteger": "Conv"}


def scaled_product(reals: Reals) -> None:
    """At the Mul that turns the integer sums of a product or a convolution into floats."""
    last = reals.node
    cast, scales = _made_by(last, "Cast"), _made_by(last, "Mul")
    if not (cast and scales and cast.attribute("to", 0) == TensorProto.FLOAT):
        raise Unsupported
    total = _made_by(cast, "Add")
    product = _made_by(total or cast, *FLOAT_OPS)
    if not product or not all(
        e.result and e.result.sole_reader for e in (product, total or cast, cast)
    ):
        raise Unsupported
    reals.node = product  # the new op takes its name and its attributes
    q, w, is_conv = reals.operand(0), reals.operand(1), product.op == "ConvInteger"
    # The rows of a quantized table have a constant scale, and no twin.
    x_scale = twin.grid.scale if (twin := reals.twins.get(q)) else scales.input(0)
    w_scale = _other_operand(scales, x_scale)
    x = reals.real(q, Grid(x_scale, product.input(2)))
    columns = w_scale.shape or ()
    if len(columns) > 1 or (is_conv and columns not in ((), (1,))):
        raise Unsupported  # such scales do not run along the weight's last axis
    inputs = [x, reals.real(w, Grid(w_scale, product.input(3)), 0 if is_conv else -1)]
    bias = [_bias(total, product, {x_scale, w_scale}).name] if total else []
    reals.float_op(FLOAT_OPS[product.op], *inputs, *bias)
    reals.finish(*last.proto.output)


def _bias(total: Node, conv: Node, scales: set[Value | None]) -> Value:
    """Early releases round a convolution's bias on each run: Reshape(Cast(Floor(bias / scale)))."""
    reshape = _other_operand(total, conv.outputs[0]).producer
    step = reshape
    for op in ("Cast", "Floor", "Div"):
        step = step and _made_by(step, op)
    if not (step and reshape and reshape.op == "Reshape" and conv.op == "ConvInteger"):
        raise Unsupported
    bias, divisor, w, target = step.input(0), _made_by(step, "Mul"), conv.input(1), reshape.input(1)
    if not (bias and divisor and w and w.constant and len(w.constant.shape) > 2 and target):
        raise Unsupported
    filters, _, *window = w.constant.shape
    spread = tuple(filters if size == -1 else size for size in target.integers or ())
    is_per_filter = bias.shape == (filters,) and spread == (1, filters, *[1] * len(window))
    if not (is_per_filter and bias.constant and set(divisor.inputs) == scales):
        raise Unsupported
    return bias


def _made_by(node: Node, *ops: str) -> Node | None:
    """The node of such a kind that gives one of this node's inputs."""
    makers = (value.producer for value in node.inputs if value)
    return next((maker for maker in makers if maker and maker.op in ops), None)


def _other_operand(node: Node, known: Value | None) -> Value:
    match [value for value in node.inputs if value is not known]:
        case [Value() as other] if len(node.inputs) == 2:
            return other
    raise Unsupported


def _quantize(reals: Reals) -> None:
    node = reals.node
    q, scale, zero = (*node.outputs, None, None)[:3]
    if q and scale and zero:
        reals.twins[q] = Twin(reals.operand(0).name, Grid(scale, zero))
    reals.nodes.append(node.proto)


def _with_bias(reals: Reals, x: str, w: str, bias: int) -> None:
    y = reals.float_op("MatMul", x, w).output[0]
    if reals.node.input(bias):
        reals.apply("add", y, *reals.names(bias))
    reals.finish(*reals.node.proto.output)


def _fused_matmul(reals: Reals) -> None:
    _with_bias(reals, reals.operand(0).name, reals.real_at(1, -1), bias=4)


def _matmul_to_float(reals: Reals) -> None:
    x = reals.real(reals.operand(0), reals.grid(2, 4))
    _with_bias(reals, x, reals.real(reals.operand(1), reals.grid(3, 5), -1), bias=6)


def _in_place_of(reals: Reals, op_type: str, *inputs: str, domain: str = "") -> None:
    outputs = reals.node.proto.output
    reals.float_op(op_type, *inputs, outputs=len(outputs), domain=domain or None)
    reals.finish(*outputs)


def _attention(reals: Reals) -> None:
    x = reals.real(reals.operand(0), reals.grid(3, 6))
    w = reals.real(reals.operand(1), reals.grid(4, 7), -1)
    _in_place_of(reals, "Attention", x, w, *reals.names(2, 5, 8), domain="com.microsoft")


def _embedding(reals: Reals) -> None:
    """Three tables, of which the last is optional, and a norm's scale and bias."""
    stored = [
        reals.real(value, reals.grid(at + 6, at + 11)) if (value := reals.node.input(at)) else ""
        for at in range(2, 7)
    ]
    inputs = *reals.names(0, 1), *stored, *reals.names(7)
    _in_place_of(reals, "EmbedLayerNormalization", *inputs, domain="com.microsoft")


def _lstm(reals: Reals) -> None:
    """Its weights are transposed, with a scale for each direction or for each column of each."""
    weights = []
    for at, grid in ((1, reals.grid(8)), (2, reals.grid(10))):
        axes = (0, 2) if grid.scale and grid.scale.rank == 2 else (0,)
        weights.append(reals.transpose(reals.real(reals.operand(at), grid, *axes), (0, 2, 1)))
    _in_place_of(reals, "LSTM", reals.operand(0).name, *weights, *reals.names(3, 4, 5, 6, 7))


RULES: dict[str, Callable[[Reals], None]] = {
    "DynamicQuantizeLinear": _quantize,
    "com.microsoft.DynamicQuantizeMatMul": _fused_matmul,
    "com.microsoft.MatMulIntegerToFloat": _matmul_to_float,
    "com.microsoft.QAttention": _attention,
    "com.microsoft.QEmbedLayerNormalization": _embedding,
    "com.microsoft.DynamicQuantizeLSTM": _lstm,
}
