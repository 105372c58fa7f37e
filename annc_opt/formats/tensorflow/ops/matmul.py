"""A tagged product in stock TensorFlow."""

from __future__ import annotations

from tensorflow.core.framework.attr_value_pb2 import AttrValue

from annc_opt.formats.tensorflow.ops import weights
from annc_opt.formats.tensorflow.ops.activations import activated
from annc_opt.formats.tensorflow.ops.definition import Body
from kpgemm._ops.chain import Chain, layers_of
from kpgemm._ops.matmul import Op


def write(body: Body, op: Op, x: str, packed: str, *addends: str) -> str:
    """x may be a vector only where the weight is one right operand and x is not transposed."""
    y = _product(body, op, x, weights.unpacked(body, op.format, packed))
    if op.bias and op.format.is_left:
        addends = (body.reshape(addends[0], op.format.n, 1), *addends[1:])
    for addend in addends:
        y = body.add("AddV2", y, addend)
    return activated(body, op.activation, y)


def write_chain(body: Body, op: Chain, *inputs: str) -> str:
    x = inputs[0]
    for layer, own in layers_of(op):
        x = write(body, layer, x, *inputs[own])
    return x


def _product(body: Body, op: Op, x: str, weight: str) -> str:
    transposed = AttrValue(b=op.transposed)
    if op.format.is_left:
        return body.add("BatchMatMulV2", weight, x, adj_x=AttrValue(b=True), adj_y=transposed)
    if op.format.stack or op.transposed:
        return body.add("BatchMatMulV2", x, weight, adj_x=transposed)
    # Unlike BatchMatMul, this takes a vector, and runs a whole batch as one product.
    return body.add("Einsum", x, weight, equation=AttrValue(s=b"...k,kn->...n"), N=AttrValue(i=2))
