"""Ops that treat each value alike run in any layout.

before:  y = Mul(x, gate)                        x (N, C, H, W), gate (C, 1, 1)
after:   y' = Mul(x', gate')                     x' (N, H, W, C), gate' (1, 1, 1, C)
"""

from __future__ import annotations

from collections.abc import Mapping

from annc_opt.ir import Copy, Node, Stock, Term, Value
from annc_opt.ir.constant import literal
from annc_opt.passes.conv.channels_last.step import RegionOp, to_last, transposed

OPS = (
    *("Add", "Sub", "Mul", "Div", "Pow", "Max", "Min", "Sum", "Mean", "PRelu", "Clip"),
    *("Relu", "LeakyRelu", "Elu", "Selu", "Celu", "Sigmoid", "HardSigmoid", "HardSwish", "Tanh"),
    *("Gelu", "Swish", "Mish", "Softplus", "Softsign", "Erf", "Exp", "Log", "Sin", "Cos"),
    *("Identity", "Neg", "Abs", "Sqrt", "Reciprocal"),
    *("com.microsoft.Gelu", "com.microsoft.QuickGelu"),
)


def match(node: Node, rank: int, ranks: Mapping[Value, int]) -> RegionOp | None:
    images: list[Value] = []
    others: dict[Value | None, Term | None] = {None: None}
    for value in filter(None, node.inputs):
        if value not in ranks and (operand := _small_operand(value, rank)):
            others[value] = operand
        elif (ranks.get(value) or value.rank) == rank:
            images.append(value)
        else:
            return None

    def build(*terms: Term) -> list[Term]:
        given = others | dict(zip(images, terms, strict=True))
        return [Copy(node, [given[value] for value in node.inputs])]

    return RegionOp([node], images, [node.result], build) if node.result else None


def _small_operand(value: Value, rank: int) -> Term | None:
    """A single number as it is, or a constant with its axes moved. The host folds that."""
    shape = value.shape
    if shape is None or len(shape) > rank:
        return None
    if all(size == 1 for size in shape):
        return value
    if not value.is_fixed or not all(shape):
        return None
    sizes = literal([1] * (rank - len(shape)) + [size or 0 for size in shape])
    return transposed(Stock("reshape", [value, sizes]), to_last(rank))
