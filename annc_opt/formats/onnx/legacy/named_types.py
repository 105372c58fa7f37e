"""The op types of format version 1, which named each product after its body."""

from __future__ import annotations

from kpgemm.shared.ops.matmul import Op

_OPERANDS = {"float32": "", "float16": "F16", "bfloat16": "Bf16"}


def named_type(op: Op) -> str:
    """The same names are in kpgemm/csrc/bindings/onnxruntime/named_types.c."""
    flags = [flag.title() for flag in ("transposed", "bias", "residual") if getattr(op, flag)]
    operand = "Left" if op.format.is_left else _OPERANDS[op.format.element]
    activation = (op.activation or "").title().replace("-", "")
    return "".join(["PackedMatMul", operand, *flags, activation])
