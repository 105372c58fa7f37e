"""Turns tagged calls back into stock ops on plain weights."""

from __future__ import annotations

import functools
import hashlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.attr_value_pb2 import AttrValue

from annc_opt.formats.tensorflow.analysis.dataflow import reachable
from annc_opt.formats.tensorflow.analysis.graph import (
    DIRECT,
    PLAIN,
    Frame,
    GraphError,
    Output,
)
from annc_opt.formats.tensorflow.analysis.view import Node
from annc_opt.formats.tensorflow.edit.builder import Builder, type_attr
from annc_opt.formats.tensorflow.edit.editor import Edit
from annc_opt.formats.tensorflow.edit.origin import Origin, view_steps
from annc_opt.formats.tensorflow.edit.rewrite import PACKED_SUFFIX
from annc_opt.formats.tensorflow.edit.supply import NewTensor, holders
from annc_opt.formats.tensorflow.ops import conv
from annc_opt.formats.tensorflow.ops.body import WRITERS, activation_nodes
from annc_opt.formats.tensorflow.ops.call import STEM
from annc_opt.formats.tensorflow.ops.definition import Body
from annc_opt.ir import ops
from annc_opt.ir.constant import Array, Constant, Source, last_axes_swapped
from kpgemm import _packing
from kpgemm._ops.chain import layers_of

# For each kind of op with a packed weight, its second input, other than the product: a writer like
# its body's, but given the weight as a plain matrix. A kind that has no row becomes its stock body.
PLAIN_WRITERS: dict[str, Callable[..., str]] = {"conv": conv.convolve}


@dataclass(frozen=True, eq=False)
class _Call:
    """An op with a packed weight: a whole tagged call, or one layer of a chain."""

    node: Node
    op: Any
    origin: Origin
    packed: Constant
    inputs: Sequence[Output]  # the weight, and those after it

    @classmethod
    def of(cls, node: Node, layer: int, op: Any, own: slice) -> _Call:
        packed, inputs = node.inputs[own][0].constant, [e.output for e in node.inputs[own]]
        if packed is None or not packed.sources:
            raise GraphError(f"the packed weight of {node.name!r} is no longer a constant")
        if packed.shape != (op.format.size,) or packed.dtype.name != op.format.element:
            raise GraphError(f"the packed weight of {node.name!r} does not match its tag")
        return cls(node, op, Origin.read(node.linked, op, layer), packed, inputs)

    @property
    def frame(self) -> Frame:
        return self.node.graph.frame

    def plain(self) -> Array:
        return self.origin.restore(_packing.unpack(self.packed.evaluate(), self.op.format))


def unpack(edit: Edit, frames: Sequence[Frame], nodes: Sequence[Node]) -> None:
    """Replace these tagged calls with stock ops, and their packed weights with plain ones."""
    by_node = {
        node: [
            _Call.of(node, layer, op, own)
            for layer, (op, own) in enumerate(layers_of(node.expect(ops.TaggedCall).op))
            if op.kind == "matmul" or op.kind in PLAIN_WRITERS
        ]
        for node in nodes
    }
    tensors = _plain_tensors([call for calls in by_node.values() for call in calls])
    nested = _under_control_flow(frames)
    for node, calls in by_node.items():
        builder, op, y = _builder(node), node.expect(ops.TaggedCall).op, node.inputs[0].output
        for call in calls:
            via, *addends = call.inputs
            weight = edit.request(call.frame, via, tensors[call])
            if call.op.kind == "matmul":
                y = _product(
                    builder, call, _stock_op(call, call.frame in nested), y, weight, addends
                )
            else:
                inputs = [y, _viewed(builder, weight, view_steps(call.origin.operand())), *addends]
                y = _inlined(builder, PLAIN_WRITERS[op.kind], op, inputs)
        if not calls:
            y = _inlined(builder, WRITERS[op.kind], op, [each.output for each in node.inputs])
        _replace(edit, node, y)
    edit.finish()


def _plain_tensors(calls: Sequence[_Call]) -> dict[_Call, NewTensor]:
    by_weight = defaultdict(list)
    for call in calls:
        origin = call.origin
        key = call.packed, call.op.format, repr((origin.shape, origin.dtype, origin.views))
        by_weight[key].append(call)
    tensors, found = _Tensors(), dict[_Call, NewTensor]()
    for sharing in sorted(by_weight.values(), key=lambda sharing: sharing[0].origin.copy):
        found.update(dict.fromkeys(sharing, tensors.plain(sharing)))
    return found


def _under_control_flow(frames: Sequence[Frame]) -> set[Frame]:
    nodes = (node for frame in frames for node in frame.nodes if node.kind not in (PLAIN, DIRECT))
    return set(reachable(callee for node in nodes for callee in node.callees.values()))


def _stock_op(call: _Call, under_control_flow: bool) -> str:
    """Choose the product's op. oneDNN fuses what follows a MatMul, and can then drop axes.

    The original may have escaped that by a scale that is now folded, or by its spelling.
    """
    op = call.op
    is_at_risk = op.residual or (under_control_flow and op.activation not in (None, "relu"))
    return "BatchMatMulV2" if call.origin.op == "MatMul" and is_at_risk else call.origin.op


class _Tensors:
    """Makes the plain tensors. A packed copy is replaced by the tensor that it was made from.

    That one is found by its content, since names do not survive saving a model again.
    """

    def __init__(self) -> None:
        self._restored: dict[object, list[NewTensor]] = defaultdict(list)
        self._holders = functools.cache(holders)
        self._digest = functools.cache(_digest)

    def plain(self, calls: Sequence[_Call]) -> NewTensor:
        first = calls[0]
        anchor = first.packed.main_source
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


def _builder(node: Node) -> Builder:
    scope = node.name.removesuffix(f"/{STEM}")
    return Builder(node.graph.frame, scope, node.linked.proto.device, node.inputs[0].output.node)


def _replace(edit: Edit, node: Node, result: Output) -> None:
    old, frame = [node.linked, *node.barriers], node.graph.frame
    result.node.controls += [each for gone in old for each in gone.controls if each not in old]
    assert node.outputs[0]
    edit.replace(frame, node.outputs[0].output, result, takes_name=True)
    edit.remove(frame, old)


def _inlined(
    builder: Builder, write: Callable[..., str], op: Any, inputs: Sequence[Output]
) -> Output:
    body = Body()
    body.add("Identity", write(body, op, *op.inputs))
    return builder.adopt(body.nodes, dict(zip(op.inputs, inputs, strict=True)))


def _viewed(builder: Builder, weight: Output, steps: Sequence[Constant]) -> Output:
    for step in steps:
        if step.op == "cast":
            narrow = type_attr(step.inputs[0].dtype)
            weight = builder.add("Cast", weight, SrcT=narrow, DstT=type_attr(tf.float32))
        elif step.op == "reshape":
            weight = builder.reshape(weight, step.shape)
        else:
            weight = builder.transpose(weight, step.parameters[0])
    return weight


def _product(
    builder: Builder,
    call: _Call,
    stock_op: str,
    x: Output,
    weight: Output,
    addends: Sequence[Output],
) -> Output:
    op, steps = call.op, view_steps(call.origin.operand())
    swap = last_axes_swapped(len(op.format.shape))
    is_swapped = bool(steps) and (steps[-1].op, steps[-1].parameters) == ("transpose", (swap,))
    weight = _viewed(builder, weight, steps[:-1] if is_swapped else steps)
    if stock_op == "Einsum":
        equation = b"...k,nk->...n" if is_swapped else b"...k,kn->...n"
        y = builder.add("Einsum", x, weight, equation=AttrValue(s=equation), N=AttrValue(i=2))
    else:
        operands = [(x, op.transposed), (weight, is_swapped)]
        (a, flag_a), (b, flag_b) = operands[::-1] if op.format.is_left else operands
        names = ("transpose_a", "transpose_b") if stock_op == "MatMul" else ("adj_x", "adj_y")
        flags = {names[0]: AttrValue(b=flag_a), names[1]: AttrValue(b=flag_b)}
        y = builder.add(stock_op, a, b, **flags)
    if op.bias and op.format.is_left:
        y = builder.add("AddV2", y, builder.reshape(addends[0], (op.format.n, 1)))
    elif op.bias:
        y = builder.add("AddV2" if stock_op == "Einsum" else "BiasAdd", y, addends[0])
    if op.residual:
        y = builder.add("AddV2", y, addends[-1])
    return builder.adopt(activation_nodes(op.activation, "y"), {"y": y}) if op.activation else y
