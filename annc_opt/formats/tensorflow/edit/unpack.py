"""Turns tagged calls back into stock ops on plain weights."""

from __future__ import annotations

import functools
import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.attr_value_pb2 import AttrValue

from annc_opt.formats.tensorflow.analysis.constants import (
    Array,
    Constant,
    Source,
    last_axes_swapped,
)
from annc_opt.formats.tensorflow.analysis.dataflow import reachable, tagged_op
from annc_opt.formats.tensorflow.analysis.find import main_source
from annc_opt.formats.tensorflow.analysis.graph import (
    DIRECT,
    PLAIN,
    Frame,
    GraphError,
    Node,
    Output,
    Role,
)
from annc_opt.formats.tensorflow.edit.builder import Builder, type_attr
from annc_opt.formats.tensorflow.edit.editor import Edit
from annc_opt.formats.tensorflow.edit.origin import Origin, view_steps
from annc_opt.formats.tensorflow.edit.rewrite import PACKED_SUFFIX
from annc_opt.formats.tensorflow.edit.supply import NewTensor, holders
from annc_opt.formats.tensorflow.ops.body import activation_nodes
from annc_opt.formats.tensorflow.ops.call import STEM, is_barrier
from kpgemm import _packing
from kpgemm._ops.matmul import Op


@dataclass(frozen=True)
class _Call:
    frame: Frame
    node: Node
    op: Op
    origin: Origin
    packed: Constant

    def plain(self) -> Array:
        return self.origin.restore(_packing.unpack(self.packed.evaluate(), self.op.format))


def unpack(edit: Edit, frames: Sequence[Frame]) -> None:
    by_weight = defaultdict(list)
    for call in _calls(frames):
        origin = call.origin
        key = call.packed, call.op.format, repr((origin.shape, origin.dtype, origin.views))
        by_weight[key].append(call)
    tensors, nested = _Tensors(), _under_control_flow(frames)
    for calls in sorted(by_weight.values(), key=lambda calls: calls[0].origin.copy):
        tensor = tensors.plain(calls)
        for call in calls:
            _replace(edit, call, tensor, _stock_op(call, call.frame in nested))
    edit.finish()


def _calls(frames: Sequence[Frame]) -> Iterator[_Call]:
    for frame in frames:
        for node in frame.nodes:
            if node.role is Role.SERVING and (op := tagged_op(node)):
                packed = node.inputs[1].constant
                if packed is None or not packed.sources:
                    raise GraphError(f"the packed weight of {node.name!r} is no longer a constant")
                if packed.shape != (op.format.size,) or packed.dtype.name != op.format.element:
                    raise GraphError(f"the packed weight of {node.name!r} does not match its tag")
                yield _Call(frame, node, op, Origin.read(node, op), packed)


def _under_control_flow(frames: Sequence[Frame]) -> set[Frame]:
    nodes = (node for frame in frames for node in frame.nodes if node.kind not in (PLAIN, DIRECT))
    return set(reachable(callee for node in nodes for callee in node.callees.values()))


def _stock_op(call: _Call, under_control_flow: bool) -> str:
    """With oneDNN, TensorFlow fuses what follows a MatMul, and can then fail or drop axes.

    The original may have escaped that by a scale that is now folded, or by its spelling.
    """
    op = call.op
    is_at_risk = op.residual or (under_control_flow and op.activation not in (None, "relu"))
    return "BatchMatMulV2" if call.origin.op == "MatMul" and is_at_risk else call.origin.op


class _Tensors:
    """A packed copy goes back to being the tensor that it was a copy of.

    That one is found by its content, since names do not survive saving a model again.
    """

    def __init__(self) -> None:
        self._restored: dict[object, list[NewTensor]] = defaultdict(list)
        self._holders = functools.cache(holders)
        self._digest = functools.cache(_digest)

    def plain(self, calls: Sequence[_Call]) -> NewTensor:
        first = calls[0]
        anchor = main_source(first.packed)
        tensor = NewTensor(
            name=anchor.name.removesuffix(PACKED_SUFFIX),
            shape=tuple(first.origin.shape),
            dtype=first.origin.stored_type,
            compute=first.plain,
            anchors=[anchor],
            made_from=first.packed.sources,
        )
        alike = self._restored[tensor.shape, tensor.dtype, tensor.is_variable]
        if first.origin.copy:
            digest = self._digest(tensor.compute)
            for other in alike:
                if self._digest(other.compute) == digest:
                    other.anchors.append(anchor)
                    other.made_from = (*other.made_from, *tensor.made_from)
                    return other
            tensor.twin = self._twin(tensor, calls)
        if not tensor.twin:
            alike.append(tensor)
        return tensor

    def _twin(self, tensor: NewTensor, calls: Sequence[_Call]) -> Source | None:
        for source in self._holders(calls[0].frame):
            if (
                (source.shape, source.dtype, source.obstacle) == (tensor.shape, tensor.dtype, None)
                and all(source in self._holders(call.frame) for call in calls)
                and self._digest(source.read) == self._digest(tensor.compute)
            ):
                return source
        return None


def _digest(read: Callable[[], Array]) -> bytes:
    return hashlib.sha256(read().reshape(-1).view(np.uint8).data).digest()


def _replace(edit: Edit, call: _Call, tensor: NewTensor, stock_op: str) -> None:
    node, op = call.node, call.op
    barriers = [each.node for each in node.inputs if _is_barrier(each.node)]
    x, via, *rest = (e.node.inputs[0] if _is_barrier(e.node) else e for e in node.inputs)
    barriers += [pivot for pivot in node.controls if _is_barrier(pivot) and pivot.inputs[0] == x]
    builder = Builder(call.frame, node.name.removesuffix(f"/{STEM}"), node.proto.device, x.node)
    y = _product(builder, call, stock_op, x, edit.request(call.frame, via, tensor))
    y.node.controls = [c for each in (*barriers, node) for c in each.controls if c not in barriers]
    if op.bias and op.format.is_left:
        y = builder.add("AddV2", y, builder.reshape(rest[0], (op.format.n, 1)))
    elif op.bias:
        y = builder.add("AddV2" if stock_op == "Einsum" else "BiasAdd", y, rest[0])
    if op.residual:
        y = builder.add("AddV2", y, rest[-1])
    if op.activation:
        y = builder.adopt(activation_nodes(op.activation, "y"), {"y": y})
    edit.replace(call.frame, [node], y)
    edit.discard(call.frame, barriers)


def _is_barrier(node: Node) -> bool:
    return is_barrier(node.proto) and bool(node.inputs)


def _product(builder: Builder, call: _Call, stock_op: str, x: Output, weight: Output) -> Output:
    steps = view_steps(call.origin.operand())
    swap = last_axes_swapped(len(call.op.format.shape))
    is_swapped = bool(steps) and (steps[-1].op, steps[-1].parameters) == ("Transpose", (swap,))
    for step in steps[:-1] if is_swapped else steps:
        if step.op == "Cast":
            narrow = type_attr(step.inputs[0].dtype)
            weight = builder.add("Cast", weight, SrcT=narrow, DstT=type_attr(tf.float32))
        elif step.op == "Reshape":
            weight = builder.reshape(weight, step.shape)
        else:
            weight = builder.transpose(weight, step.parameters[0])
    if stock_op == "Einsum":
        equation = b"...k,nk->...n" if is_swapped else b"...k,kn->...n"
        return builder.add("Einsum", x, weight, equation=AttrValue(s=equation), N=AttrValue(i=2))
    operands = [(x, call.op.transposed), (weight, is_swapped)]
    (a, flag_a), (b, flag_b) = operands[::-1] if call.op.format.is_left else operands
    names = ("transpose_a", "transpose_b") if stock_op == "MatMul" else ("adj_x", "adj_y")
    flags = {names[0]: AttrValue(b=flag_a), names[1]: AttrValue(b=flag_b)}
    return builder.add(stock_op, a, b, **flags)
