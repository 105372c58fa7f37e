"""Turns tagged calls back into stock ops on plain weights."""

from __future__ import annotations

import functools
import hashlib
import math
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from annc_opt.formats.tensorflow.analysis.dataflow import reachable
from annc_opt.formats.tensorflow.analysis.graph import DIRECT, PLAIN, Frame, GraphError, Output
from annc_opt.formats.tensorflow.analysis.view import Node
from annc_opt.formats.tensorflow.edit.editor import Edit
from annc_opt.formats.tensorflow.edit.origin import Origin, view_steps
from annc_opt.formats.tensorflow.edit.rewrite import PACKED_SUFFIX
from annc_opt.formats.tensorflow.edit.supply import NewTensor, holders
from annc_opt.formats.tensorflow.ops import loop
from annc_opt.formats.tensorflow.ops.algebra import TensorFlowAlgebra
from annc_opt.formats.tensorflow.ops.call import STEM
from annc_opt.ir import ops
from annc_opt.ir.constant import Array, Constant, Shape, Source, last_axes_swapped
from kpgemm.shared import packing
from kpgemm.shared.format import Format
from kpgemm.shared.ops.chain import layers_of
from kpgemm.shared.ops.matmul import Op
from kpgemm.shared.ops.recurrent import GateProduct, Recurrent


@dataclass(frozen=True, eq=False)
class _PackedOp:
    """An op with a packed weight: a whole tagged call, or one layer of a chain."""

    node: Node
    op: Any
    origin: Origin
    packed: Constant
    inputs: Sequence[Output]  # the weight, and those after it

    @classmethod
    def of(cls, node: Node, layer: int, op: Any, own: slice) -> _PackedOp:
        packed, inputs = node.inputs[own][0].constant, [e.output for e in node.inputs[own]]
        if packed is None or not packed.sources:
            raise GraphError(f"the packed weight of {node.name!r} is no longer a constant")
        if packed.shape != (op.format.size,) or packed.dtype.name != op.format.element:
            raise GraphError(f"the packed weight of {node.name!r} does not match its tag")
        origin = Origin.read(node.linked, op, layer)
        if isinstance(op, GateProduct):  # a loop takes one matrix, with the gates side by side
            parts, k, n = math.prod(op.format.stack), op.format.k, op.format.n
            views = (("Reshape", [k, parts, n]), ("Transpose", [1, 0, 2])) if parts > 1 else ()
            origin = replace(origin, shape=[k, parts * n], dtype="float32", views=views)
        return cls(node, op, origin, packed, inputs)

    @property
    def frame(self) -> Frame:
        return self.node.graph.frame

    def plain(self) -> Array:
        return self.origin.restore(packing.unpack(self.packed.evaluate(), self.op.format))


def unpack(edit: Edit, frames: Sequence[Frame], nodes: Sequence[Node]) -> None:
    """Replace these tagged calls with stock ops, and their packed weights with plain ones."""
    by_node = {
        node: [
            _PackedOp.of(node, layer, op, own)
            for layer, (op, own) in enumerate(layers_of(node.expect(ops.TaggedCall).op))
            if hasattr(op, "format")
        ]
        for node in nodes
    }
    tensors = _plain_tensors([call for calls in by_node.values() for call in calls])
    nested = _under_control_flow(frames)
    for node, calls in by_node.items():
        op = node.expect(ops.TaggedCall).op
        y, *others = (each.output for each in node.inputs)
        weights = [edit.request(call.frame, call.inputs[0], tensors[call]) for call in calls]
        if isinstance(op, Recurrent):
            y = _plain_loop(edit, node, op, [y, *weights, *others[len(weights) :]])
        elif calls:
            for call, weight in zip(calls, weights, strict=True):
                layer = _PlainLayer(call, call.frame in nested)
                y = call.op.body(layer, [y, weight, *call.inputs[1:]])
        else:
            y = op.body(_InPlace(node), [y, *others])
        _replace(edit, node, y)
    edit.finish()


def _plain_loop(edit: Edit, node: Node, op: Recurrent, inputs: Sequence[Output]) -> Output:
    """Each loop gets functions of its own, since a later run may rewrite one loop alone."""
    if not op.keras:
        raise GraphError(f"{node.name!r}: only an ONNX model can hold this recurrent layer")
    hint = re.sub(r"\W", "_", f"loop_{node.name.removesuffix(f'/{STEM}')}", flags=re.ASCII)
    names = [edit.function_names.fresh(each) for each in loop.function_names(hint)]
    edit.functions.update(loop.functions(op, names))
    return loop.write(_InPlace(node), op, dict(zip(op.inputs, inputs, strict=True)), names)


def _plain_tensors(calls: Sequence[_PackedOp]) -> dict[_PackedOp, NewTensor]:
    by_weight = defaultdict(list)
    for call in calls:
        origin = call.origin
        key = call.packed, call.op.format, repr((origin.shape, origin.dtype, origin.views))
        by_weight[key].append(call)
    tensors, found = _Tensors(), dict[_PackedOp, NewTensor]()
    for sharing in sorted(by_weight.values(), key=lambda sharing: sharing[0].origin.copy):
        found.update(dict.fromkeys(sharing, tensors.plain(sharing)))
    return found


def _under_control_flow(frames: Sequence[Frame]) -> set[Frame]:
    nodes = (node for frame in frames for node in frame.nodes if node.kind not in (PLAIN, DIRECT))
    return set(reachable(callee for node in nodes for callee in node.callees.values()))


class _Tensors:
    """Makes the plain tensors. A packed copy is replaced by the tensor that it was made from.

    That one is found by its content, since names do not survive saving a model again.
    """

    def __init__(self) -> None:
        self._restored: dict[object, list[NewTensor]] = defaultdict(list)
        self._holders = functools.cache(holders)
        self._digest = functools.cache(_digest)

    def plain(self, calls: Sequence[_PackedOp]) -> NewTensor:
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

    def _twin(self, tensor: NewTensor, calls: Sequence[_PackedOp]) -> Source | None:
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


def _replace(edit: Edit, node: Node, result: Output) -> None:
    old, frame = [node.linked, *node.barriers], node.graph.frame
    result.node.controls += [each for gone in old for each in gone.controls if each not in old]
    assert node.outputs[0]
    edit.replace(frame, node.outputs[0].output, result, takes_name=True)
    edit.remove(frame, old)


class _InPlace(TensorFlowAlgebra):
    """Writes stock ops where a tagged call is."""

    def __init__(self, node: Node) -> None:
        scope, beside = node.name.removesuffix(f"/{STEM}"), node.inputs[0].output.node
        super().__init__(node.graph.frame, scope, node.linked.proto.device, beside)


class _PlainLayer(_InPlace):
    """Writes an op whose weight is the tensor from before packing, as the original spelt it."""

    def __init__(self, call: _PackedOp, under_control_flow: bool) -> None:
        super().__init__(call.node)
        op, self._steps = call.op, view_steps(call.origin.operand())
        # A product's own flag does a last transposition of its weight.
        swap = "transpose", (last_axes_swapped(len(op.format.shape)),)
        last = [(step.op, step.parameters) for step in self._steps[-1:]]
        self._is_swapped = isinstance(op, Op) and last == [swap]
        # oneDNN fuses what follows a MatMul, and can then drop axes. The original may have escaped
        # that by a scale that is now folded, or by its spelling.
        is_at_risk = op.residual or (under_control_flow and op.activation not in (None, "relu"))
        is_avoided = is_at_risk and call.origin.op == "MatMul"
        self._stock_op = "BatchMatMulV2" if is_avoided else call.origin.op

    def weight(self, packed: Output, stored: Format, shape: Shape = (), axes: Shape = ()) -> Output:
        weight = packed
        for step in self._steps[:-1] if self._is_swapped else self._steps:
            if step.op == "cast":
                weight = self.cast(weight, "float32")
            elif step.op == "reshape":
                weight = self.reshape_to(weight, step.shape)
            else:
                weight = self.transpose(weight, step.parameters[0])
        weight = self.reshape_to(weight, shape) if shape else weight
        return self.transpose(weight, axes) if axes else weight

    def product(self, op: Op, x: Output, weight: Output) -> Output:
        if self._stock_op == "Einsum":
            equation = "...k,nk->...n" if self._is_swapped else "...k,kn->...n"
            return self.add("Einsum", x, weight, equation=equation)
        operands = [(x, op.transposed), (weight, self._is_swapped)]
        (a, flag_a), (b, flag_b) = operands[::-1] if op.format.is_left else operands
        if self._stock_op == "MatMul":
            return self.add("MatMul", a, b, transpose_a=flag_a, transpose_b=flag_b)
        return self.add(self._stock_op, a, b, adj_x=flag_a, adj_y=flag_b)

    def add_bias(self, y: Output, bias: Output) -> Output:
        return self.add("AddV2" if self._stock_op == "Einsum" else "BiasAdd", y, bias)
