"""Ops that hold a program of their own, or whose work the analysis cannot follow."""

from __future__ import annotations

from tensorflow.python.framework import op_def_registry

from annc_opt.formats.tensorflow.analysis.view import Node
from annc_opt.ir import Meaning, ops
from annc_opt.ir.ops import UNKNOWN

_PLAIN_OPS = "export that part of the model in plain TensorFlow ops"
# Their weights may be part of the program, and so show among no inputs.
_PROGRAMS = {
    "XlaCallModule": (
        "jax2tf writes that op, so export the model with TensorFlow instead "
        "(for Keras, set KERAS_BACKEND=tensorflow), or convert it to ONNX"
    ),
    "TRTEngineOp": "start from the model as it was before TensorRT converted it",
}
_CALLBACKS = ("EagerPyFunc", "PyFunc", "PyFuncStateless")
_RECURRENT = ("BlockLSTM", "CudnnRNN", "GRUBlockCell", "LSTMBlockCell")


def other(node: Node) -> Meaning:
    """For an op that has no row, and is no product."""
    if node.linked.callees:
        is_opaque = node.linked.kind is None
    else:
        is_custom = op_def_registry.get(node.op) is None
        is_opaque = is_custom or node.op in _CALLBACKS or node.op.startswith(_RECURRENT)
    if not (is_opaque or node.op in _PROGRAMS):
        return UNKNOWN
    return ops.Opaque(
        sources=[source for each in node.inputs for source in each.sources],
        advice=_PROGRAMS.get(node.op, _PLAIN_OPS),
        is_program=node.op in _PROGRAMS,
    )
