"""A tagged product in stock ops, and the named op types of format version 1."""

from __future__ import annotations

from collections.abc import Sequence

from onnx import AttributeProto, NodeProto, helper

from annc_opt.formats.onnx.ops import weights
from annc_opt.formats.onnx.ops.builder import Builder
from annc_opt.formats.onnx.ops.pauses import Pauses
from kpgemm._ops.chain import Chain, layers_of
from kpgemm._ops.matmul import Op

_OPERANDS = {"float32": "", "float16": "F16", "bfloat16": "Bf16"}
_SPLITS = ("runs", "tail")


def write(body: Builder, op: Op, x: str, packed: str, *addends: str) -> None:
    body.product(op, x, weights.unpacked(body, op.format, packed), *addends)


def write_chain(body: Builder, op: Chain, *inputs: str) -> None:
    x = inputs[0]
    for layer, own in layers_of(op):
        write(body, layer, x, *inputs[own])
        x = body.nodes[-1].output[0]


def named_type(op: Op) -> str:
    """The op type of a version 1 product, as in kpgemm/csrc/bindings/onnxruntime/types.c."""
    flags = [flag.title() for flag in ("transposed", "bias", "residual") if getattr(op, flag)]
    operand = "Left" if op.format.is_left else _OPERANDS[op.format.element]
    activation = (op.activation or "").title().replace("-", "")
    return "".join(["PackedMatMul", operand, *flags, activation])


def write_shared(
    body: Builder, ops: Sequence[Op]
) -> tuple[list[NodeProto], dict[Op, list[AttributeProto]]]:
    """One body for all products of a named type, and the sizes that each passes to it.

    It is only as general as they need, since each step that a host folds copies the weight.
    """
    formats = {op.format for op in ops}
    panels = weights.Panels(formats)
    sizes = {stored: panels.sizes(stored) for stored in formats}
    first = sizes[ops[0].format]
    varying = [key for key in first if any(other[key] != first[key] for other in sizes.values())]

    def argument(key: str, values: weights.Shape) -> AttributeProto:
        is_list = key in _SPLITS and not body.axes_are_inputs
        return helper.make_attribute(key, values if is_list else body.integer_tensor(values))

    x, packed, *addends = ops[0].inputs
    parameters = {key: key if key in varying else values for key, values in first.items()}
    weight = panels.add(body, packed, parameters, Pauses(body))
    body.product(ops[0], x, weight, *addends)
    arguments = {op: [argument(key, sizes[op.format][key]) for key in varying] for op in ops}
    return body.finish("y"), arguments
