"""Brings new stored tensors to the nodes that need them.

A new tensor has an anchor, a source that it is made from, and goes wherever the anchor goes: into
the same functions as one more argument, through the same TensorFlow 1 loops and branches, and into
the same saver. So no function needs to be told apart from its siblings or callers.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.attr_value_pb2 import AttrValue

from annc_opt.formats.tensorflow.analysis.constants import Handle, sources_of
from annc_opt.formats.tensorflow.analysis.graph import LOOP, VARIABLE_OPS, Frame, Linked, Output
from annc_opt.formats.tensorflow.edit import signatures
from annc_opt.formats.tensorflow.edit.builder import (
    RESOURCE,
    Builder,
    shape_proto,
    type_attr,
    type_code,
)
from annc_opt.formats.tensorflow.ops.call import keep_out_of_clusters
from annc_opt.ir.constant import FLOAT32, Array, Shape, Slot, Source

_FLOW_ATTRS = ("frame_name", "is_constant", "parallel_iterations", "N", "num_outs")


@dataclass(eq=False)
class NewTensor:
    name: str
    shape: Shape
    dtype: np.dtype[Any]
    compute: Callable[[], Array]
    anchors: list[Source]  # all variables or all Const nodes; the new tensor is of the same kind
    made_from: Sequence[Source]  # each one goes, unless something else needs it
    is_packed: bool = False
    slot: Slot | None = None
    replaces: Source | None = None  # the variable whose name and place it takes
    twin: Source | None = None  # holds the same values, so nothing new need be stored

    @property
    def is_variable(self) -> bool:
        return any(anchor.slot for anchor in self.anchors)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def comes_by(self, output: Output) -> bool:
        return any(source in self.anchors for source in sources_of(output.value))


class Held(NamedTuple):
    output: Output
    is_handle: bool


class Parameter(NamedTuple):
    tensor: NewTensor
    position: int  # of the older parameter that its anchor comes by
    is_handle: bool


@dataclass
class Supplier:
    """Carries new tensors to the frames of one graph. `heirs` lists them by their anchors."""

    heirs: dict[Source, list[NewTensor]]
    parameters: dict[Frame, list[Parameter]] = field(default_factory=lambda: defaultdict(list))
    # In the main graph: each new variable's node, and its anchor's.
    variables: dict[NewTensor, tuple[Linked, Linked]] = field(default_factory=dict)
    contents: dict[Linked, NewTensor] = field(default_factory=dict)  # Const nodes, still empty
    _held: dict[tuple[Frame, NewTensor], Held] = field(default_factory=dict)
    _reads: dict[tuple[Frame, NewTensor], Output] = field(default_factory=dict)
    _clones: dict[Linked, dict[tuple[NewTensor, bool], Linked]] = field(
        default_factory=lambda: defaultdict(dict)
    )

    def heirs_of(self, output: Output) -> list[NewTensor]:
        return [each for source in sources_of(output.value) for each in self.heirs.get(source, ())]

    def lend(self, frame: Frame, tensor: NewTensor, held: Held) -> None:
        self._held[frame, tensor] = held

    def thread(self, frames: Sequence[Frame]) -> None:
        """Give each function a parameter for each new tensor, and pass it at every call."""
        for frame in frames:
            self._add_parameters(frame)
        bodies: set[Frame] = set()
        for frame in frames:
            for node in [node for node in frame.nodes if node.kind]:
                self._pass_arguments(frame, node, bodies)

    def carry(self, frame: Frame, via: Output, tensor: NewTensor, handle: bool = False) -> Output:
        """The tensor, or its handle, at the place in the frame where `via` is."""
        unfinished: list[tuple[Linked, Linked]] = []
        result = self._trace(frame, via, tensor, handle, unfinished)
        for original, clone in unfinished:
            data = original.inputs if original.flow_op == "Merge" else original.inputs[:1]
            clone.inputs = [self._trace(frame, each, tensor, handle, unfinished) for each in data]
            clone.inputs += original.inputs[len(data) :]
        return result

    def replace_gates(self, frame: Frame, is_going: Callable[[Linked], bool]) -> None:
        """Give a new control input to each node that waits for a weight that is being removed.

        That edge can be all that places the node in a TensorFlow 1 loop or branch.
        """
        gates: dict[Linked, Linked] = {}
        for node in frame.nodes:  # which grows: the nodes added for a gate may wait for one too
            for at, control in enumerate(node.controls):
                is_weight = control.values and control.op != "RestoreV2"
                if is_weight and is_going(control) and not is_going(node):
                    if control not in gates:
                        gates[control] = self._gate(frame, control)
                    node.controls[at] = gates[control]

    def _gate(self, frame: Frame, control: Linked) -> Linked:
        anchors = list(sources_of(next(iter(control.values.values()))))
        token = NewTensor("kpgemm_gate", (), FLOAT32, lambda: np.zeros((), FLOAT32), anchors, ())
        end, _ = _walk_back(Output(control), token)
        if not end.node.flow_op:
            return control
        # Any tensor that already comes this way will do.
        tensor, handle = next(iter(self._clones[end.node]), (token, False))
        if tensor is token and (frame.function or token.is_variable):
            self.lend(frame, token, Held(Builder(frame, token.name).constant(0, FLOAT32), False))
        carried = self.carry(frame, Output(control), tensor, handle)
        if control is end.node:
            return self._clones[control][tensor, handle]
        return _identity(frame, carried, tensor, handle).node

    def _add_parameters(self, frame: Frame) -> None:
        wanted: dict[NewTensor, Parameter] = {}
        for position, node in enumerate(frame.parameters):
            is_handle = isinstance(node.values.get(0), Handle)
            for tensor in self.heirs_of(Output(node)):
                if tensor not in wanted or is_handle:
                    wanted[tensor] = Parameter(tensor, position, is_handle)
        for tensor, _, is_handle in wanted.values():
            node = signatures.add_parameter(frame, tensor.dtype, tensor.shape, is_handle)
            self.lend(frame, tensor, Held(Output(node), is_handle))
        self.parameters[frame] = list(wanted.values())

    def _pass_arguments(self, frame: Frame, call: Linked, bodies: set[Frame]) -> None:
        assert call.kind
        added = self.parameters[next(iter(call.callees.values()))]
        if not added:
            return
        arguments = call.inputs[call.kind.first_argument :]
        inputs = [self.carry(frame, arguments[at], tensor, handle) for tensor, at, handle in added]
        types = [RESOURCE if handle else type_code(tensor.dtype) for tensor, _, handle in added]
        shapes = [() if handle else tensor.shape for tensor, _, handle in added]
        signatures.add_inputs(call, inputs, types, shapes)
        if call.kind is LOOP and (body := call.callees[call.attr("body").func.name]) not in bodies:
            bodies.add(body)
            signatures.return_last_parameters(body, len(added))

    def _trace(
        self,
        frame: Frame,
        via: Output,
        tensor: NewTensor,
        handle: bool,
        unfinished: list[tuple[Linked, Linked]],
    ) -> Output:
        end, controls = _walk_back(via, tensor)
        if flow_op := end.node.flow_op:
            clones = self._clones[end.node]
            if (tensor, handle) not in clones:
                attrs = {
                    key: end.node.attr(key) for key in _FLOW_ATTRS if key in end.node.proto.attr
                }
                kind = type_attr(tf.resource if handle else tensor.dtype)
                clone = Builder(frame, end.node.name).add(flow_op, T=kind, **attrs).node
                clone.controls = list(end.node.controls)
                clones[tensor, handle] = clone
                unfinished.append((end.node, clone))
            result = end._replace(node=clones[tensor, handle])
        else:
            result = self._start(frame, end.node, tensor, handle)
        if controls:
            result = _identity(frame, result, tensor, handle)
            result.node.controls = controls
        return result

    def _start(self, frame: Frame, origin: Linked, tensor: NewTensor, handle: bool) -> Output:
        """The new tensor at the parameter, node or call by which its anchor enters the frame."""
        key = frame, tensor
        if key not in self._held:
            if origin.op in VARIABLE_OPS:
                self.lend(frame, tensor, Held(self._variable(frame, origin, tensor), True))
            else:
                const = self._constant(frame, origin, tensor)
                if const.node.controls:
                    return const
                self.lend(frame, tensor, Held(const, False))
        output, is_handle = self._held[key]
        if handle or not is_handle:
            return output
        if key not in self._reads:
            builder = Builder(frame, output.node.name)
            self._reads[key] = builder.add("ReadVariableOp", output, dtype=type_attr(tensor.dtype))
            if tensor.is_packed:
                keep_out_of_clusters(self._reads[key].node.proto)
        return self._reads[key]

    def _variable(self, frame: Frame, anchor: Linked, tensor: NewTensor) -> Output:
        takes_name = tensor.replaces in sources_of(anchor.values.get(0))
        name = anchor.name if takes_name else tensor.name
        handle = Builder(frame, name, anchor.proto.device).add(
            "VarHandleOp",
            dtype=type_attr(tensor.dtype),
            shape=AttrValue(shape=shape_proto(tensor.shape)),
            shared_name=AttrValue(s=name.encode()),
        )
        handle.node.name = name
        self.variables[tensor] = handle.node, anchor
        return handle

    def _constant(self, frame: Frame, origin: Linked, tensor: NewTensor) -> Output:
        const = Builder(frame, tensor.name).add("Const", dtype=type_attr(tensor.dtype))
        const.node.name = tensor.name
        if frame.has_flow_ops:
            const.node.controls = list(origin.controls) if origin.op == "Const" else [origin]
        self.contents[const.node] = tensor
        return const


def holders(frame: Frame) -> dict[Source, Held]:
    """Where a frame has each source just as it is stored, outside any TensorFlow 1 loop."""
    found = {}
    for node in (*frame.parameters, *frame.nodes):
        value = node.values.get(0)
        if node.op in ("_Arg", "Const", *VARIABLE_OPS) and not node.controls:
            for source in sources_of(value):
                if isinstance(value, Handle) or value == source.value:
                    is_handle = isinstance(value, Handle) and not value.is_reference
                    port = "output" if node.op == "Const" else ""
                    found[source] = Held(Output(node, 0, port), is_handle)
    return found


def _walk_back(output: Output, tensor: NewTensor) -> tuple[Output, list[Linked]]:
    """Follow a tensor's anchor back to a control-flow op or to its start.

    Also returns the control inputs that were met on the way.
    """
    controls: list[Linked] = []
    while not (node := output.node).flow_op:
        is_junction = bool(node.callees) or node.op == "IdentityN"
        controls += [node] if is_junction else node.controls
        earlier = next(filter(tensor.comes_by, node.inputs), None)
        if earlier is None:
            break
        output = earlier
    return output, controls


def _identity(frame: Frame, output: Output, tensor: NewTensor, handle: bool) -> Output:
    kind = type_attr(tf.resource if handle else tensor.dtype)
    return Builder(frame, output.node.name).add("Identity", output, T=kind)
