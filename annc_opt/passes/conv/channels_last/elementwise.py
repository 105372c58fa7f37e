"""Ops that treat each value alike run in any layout, and most can be steps of a formula.

before:  y = Mul(x, gate)                        x (N, C, H, W), gate (C, 1, 1)
after:   y' = Mul(x', gate')                     x' (N, H, W, C), gate' (1, 1, 1, C)
"""

from __future__ import annotations

from annc_opt.ir import Copy, Node, Stock, Term, Value, ops
from annc_opt.ir.constant import literal
from annc_opt.passes.conv import formulas
from annc_opt.passes.conv.channels_last.step import Images, Inlined, RegionOp, to_last, transposed
from annc_opt.passes.conv.formulas import Apply, Expression

OPS = (
    *("Add", "Sub", "Mul", "Div", "Pow", "Max", "Min", "Sum", "Mean", "PRelu", "Clip"),
    *("Relu", "LeakyRelu", "Elu", "Selu", "Celu", "Sigmoid", "HardSigmoid", "HardSwish", "Tanh"),
    *("Gelu", "Swish", "Mish", "Softplus", "Softsign", "Erf", "Exp", "Log", "Sin", "Cos"),
    *("Identity", "Neg", "Abs", "Sqrt", "Reciprocal"),
    *("com.microsoft.Gelu", "com.microsoft.QuickGelu"),
)


def match(node: Node, rank: int, images: Images) -> RegionOp | None:
    # An exponent may be of another type than the result.
    if not node.result or (node.is_a(ops.Pow) and node.operands[0] not in images):
        return None
    large: list[Value] = []
    small: dict[Value | None, Term | None] = {None: None}
    for value in dict.fromkeys(filter(None, node.inputs)):
        if value not in images and (operand := _small_operand(value, rank, images)):
            small[value] = operand
        elif images.rank_of(value) == rank:
            large.append(value)
        else:
            return None

    def build(*terms: Term) -> list[Term]:
        given = small | dict(zip(large, terms, strict=True))
        return [Copy(node, [given[value] for value in node.inputs])]

    if not (step := formulas.of_node(node, images.view)):
        return RegionOp([node], large, [node.result], build)

    def express(*terms: Expression) -> Apply:
        given = dict(zip(large, terms, strict=True))
        return step.on(lambda value: given.get(value) or _with_an_axis(small[value]))

    is_slow = step.function in formulas.SLOW_IN_HOSTS
    return RegionOp(
        [node], large, [node.result], None if is_slow else build, inlined=Inlined(express)
    )


def activation(x: Value, images: Images) -> RegionOp | None:
    """One that is spelled with several nodes."""
    step = formulas.spelled_activation(x, images.ranks[x], images.view, images.context)
    if not step or not (result := step.nodes[-1].result):
        return None
    inlined = Inlined(lambda image: step.on(lambda _: image))
    return RegionOp(step.nodes, [x], [result], None, inlined=inlined)


def _with_an_axis(x: Term | None) -> Term:
    """ONNX Runtime shows our ops a scalar as a tensor of unknown rank, which hides their shapes."""
    assert x
    return Stock("reshape", [x, literal([1])]) if isinstance(x, Value) and x.shape == () else x


def _small_operand(value: Value, rank: int, images: Images) -> Term | None:
    """A single number as it is. A constant, or a tensor of fewer axes, with its axes moved."""
    if value.shape is not None and len(value.shape) <= rank and set(value.shape) <= {1}:
        return value
    own = images.rank_of(value)
    if not own or own > rank or (own == rank and not value.is_fixed):
        return None
    added = tuple(range(rank - own))
    return transposed(
        Stock("unsqueeze", [value], {"axes": added}) if added else value, to_last(rank)
    )
