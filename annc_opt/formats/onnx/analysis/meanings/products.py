"""Matrix products of every kind, and the calls that an earlier run tagged."""

from __future__ import annotations

from functools import partial

from annc_opt.formats.onnx.analysis.constants import QUANTIZED
from annc_opt.formats.onnx.analysis.index import Node, Value
from annc_opt.formats.onnx.analysis.meanings.basic import Row
from annc_opt.formats.onnx.io.protos import Damage
from annc_opt.formats.onnx.ops import form, origins
from annc_opt.ir import Meaning, Stock, ops
from annc_opt.ir.ops import ANY_RANK

_GEMM_ANY_RANK_OPSET = 29
_MATRIX = range(2, 3)
_RECURRENT = "the products inside a plain RNN belong to the host's own kernel"
_HOST_FUSED = "ONNX Runtime's optimizer has fused it with other work"
_QUANTIZED = (
    "DynamicQuantizeMatMul",
    "MatMulIntegerToFloat",
    "QGemm",
    "QAttention",
    "DynamicQuantizeLSTM",
)
# The activations that FusedGemm can hold and that ONNX has too.
_GEMM_ACTIVATIONS = (
    *("Elu", "HardSigmoid", "LeakyRelu", "Relu", "Selu"),
    *("Sigmoid", "Softplus", "Softsign", "Tanh"),
)


def tagged_call(node: Node) -> Meaning:
    op = form.read_tags(node.proto)
    inputs = dict(zip(op.inputs, filter(None, node.inputs), strict=True))
    weights = [value for name, value in inputs.items() if name.startswith("weight")]
    return ops.TaggedCall(
        tuple(inputs.values()),
        op=op,
        weights=tuple(origins.weight_name(value.name) for value in weights),
        ranks=_MATRIX if getattr(op, "transposed", False) else ANY_RANK,
    )


def _operands(node: Node, most: int) -> tuple[Value, ...]:
    if any(found.name in form.FORMAT_TAGS for found in node.proto.attribute):
        raise Damage(f"another tool has permuted the weight of {node.name!r}; use the original")
    if not (node.input(0) and node.input(1) and node.result) or len(node.inputs) > most:
        raise Damage(f"the {node.op} node {node.name!r} has the wrong inputs or outputs")
    return tuple(filter(None, node.inputs))


def _product(
    node: Node, most: int, ranks: tuple[range, range], activation: Stock | None = None
) -> Meaning:
    """A MatMul is a Gemm with no attributes and no addend."""
    return ops.MatMul(
        _operands(node, most),
        transposes=(bool(node.attribute("transA", 0)), bool(node.attribute("transB", 0))),
        ranks=ranks,
        alpha=node.attribute("alpha", 1.0),
        beta=node.attribute("beta", 1.0),
        activation=activation,
    )


def _gemm(node: Node) -> Meaning:
    return _product(node, 3, (_MATRIX if node.opset < _GEMM_ANY_RANK_OPSET else ANY_RANK, _MATRIX))


def _fused_gemm(node: Node) -> Meaning:
    activation = node.attribute("activation", "")
    if activation not in _GEMM_ACTIVATIONS:
        return _left_alone(f"{_HOST_FUSED}, the activation {activation or 'none'}", node)
    given = {name: node.attribute(f"activation_{name}") for name in ("alpha", "beta", "gamma")}
    attrs = {name: value for name, value in given.items() if isinstance(value, float)}
    is_neutral = activation in ("Relu", "Sigmoid", "Tanh")
    last = (
        Stock(activation.lower(), ())
        if is_neutral
        else Stock("onnx", (), {"op": activation, **attrs})
    )
    return _product(node, 3, (_MATRIX, _MATRIX), activation=last)


def _fused_matmul(node: Node) -> Meaning:
    if node.attribute("transBatchA", 0) or node.attribute("transBatchB", 0):
        return _left_alone(f"{_HOST_FUSED}, a transposition of batch axes", node)
    return _product(node, 2, (ANY_RANK, ANY_RANK))


def _einsum(node: Node) -> Meaning:
    if len(node.inputs) != 2:
        return _left_alone("an Einsum that is not a product of two operands", node)
    return ops.Einsum(_operands(node, 2), equation=node.attribute("equation", ""), stretches=True)


def _left_alone(reason: str, node: Node) -> Meaning:
    return ops.MatMul(obstacle=reason)


ROWS: dict[str, Row] = {
    "MatMul": lambda node: _product(node, 2, (ANY_RANK, ANY_RANK)),
    "Gemm": _gemm,
    "Einsum": _einsum,
    "com.microsoft.FusedGemm": _fused_gemm,
    "com.microsoft.FusedMatMul": _fused_matmul,
    "RNN": partial(_left_alone, _RECURRENT),
    **dict.fromkeys(
        ("MatMulInteger", "QLinearMatMul", *(f"com.microsoft.{op}" for op in _QUANTIZED)),
        partial(_left_alone, QUANTIZED),
    ),
}
