"""Keeps a graph's save and restore ops in step with its variables."""

from __future__ import annotations

from collections.abc import Sequence

import tensorflow as tf
from tensorflow.core.framework.variable_pb2 import VariableDef

from annc_opt.formats.tensorflow.analysis.constants import Handle
from annc_opt.formats.tensorflow.analysis.graph import (
    ASSIGN_OPS,
    Frame,
    GraphError,
    Linked,
    Output,
    Role,
    attr,
)
from annc_opt.formats.tensorflow.analysis.program import listed_slots
from annc_opt.formats.tensorflow.edit import signatures
from annc_opt.formats.tensorflow.edit.builder import Builder, shape_proto, type_attr, type_code
from annc_opt.formats.tensorflow.edit.supply import NewTensor, Supplier
from annc_opt.ir.constant import Slot

_FIRST_SAVED = 3  # SaveV2's tensors follow the file's name and the two lists


def add_variables(frame: Frame, supplier: Supplier) -> None:
    """Save and restore each new variable where its anchor is."""
    nodes = [node for node in frame.nodes if node.role is Role.SAVER]
    saved: set[NewTensor] = set()
    restored: set[NewTensor] = set()

    def fresh(output: Output, done: set[NewTensor]) -> list[NewTensor]:
        tensors = [t for t in supplier.heirs_of(output) if t.is_variable and t not in done]
        done.update(tensors)
        return tensors

    assigns: dict[Linked, list[Linked]] = {}
    appended: dict[Linked, list[NewTensor]] = {}
    for node in nodes:
        if node.op == "SaveV2":
            pairs = [(each, t) for each in node.inputs[_FIRST_SAVED:] for t in fresh(each, saved)]
            node.inputs += [supplier.carry(frame, each, tensor) for each, tensor in pairs]
            appended[node] = [tensor for _, tensor in pairs]
        elif node.op in ASSIGN_OPS and isinstance(node.inputs[0].value, Handle):
            for tensor in fresh(node.inputs[0], restored):
                restore = _restore_op(node)
                appended.setdefault(restore, []).append(tensor)
                position = len(restore.attr("dtypes").list.type) + len(appended[restore]) - 1
                assign = Builder(frame, node.name, node.proto.device).add(
                    "AssignVariableOp",
                    supplier.carry(frame, node.inputs[0], tensor, handle=True),
                    Output(restore, position, "tensors"),
                    dtype=type_attr(tensor.dtype),
                )
                assigns.setdefault(node, []).append(assign.node)
    for node, tensors in appended.items():
        if tensors:
            _append(frame, node, tensors)
    for node in nodes:
        node.controls += [new for old in node.controls for new in assigns.get(old, ())]
    frame.exit.controls += [new for each in assigns.values() for new in each if frame.function]


def keep_restored(frame: Frame, restore: Linked, outputs: Sequence[int]) -> None:
    slots = _slots(restore)
    signatures.keep_outputs(restore, outputs, "dtypes")
    _set_slots(frame, restore, [slots[at] for at in outputs])


def keep_saved(frame: Frame, save: Linked, inputs: Sequence[int]) -> None:
    listed = _slots(save)
    slots = [listed[at - _FIRST_SAVED] for at in inputs[_FIRST_SAVED:]]
    signatures.keep_inputs(save, inputs, "dtypes", _FIRST_SAVED)
    if not slots:  # its file is still merged with the other shards, and cannot be empty
        slots = [Slot(f"_unused/{save.name}")]
        save.inputs.append(Builder(frame, save.name).constant(0, tf.int32))
        save.proto.attr["dtypes"].list.type.append(type_code(tf.int32))
    _set_slots(frame, save, slots)


def describe(frame: Frame, variable: Linked, tensor: NewTensor) -> tuple[Linked, Linked]:
    """The snapshot and the initializer that TensorFlow 1's collections need for a variable."""
    builder = Builder(frame, variable.name)
    snapshot = builder.add("ReadVariableOp", Output(variable), dtype=type_attr(tensor.dtype))
    return snapshot.node, builder.add("NoOp").node


def variable_def(variable: Linked, snapshot: Linked, initializer: Linked) -> VariableDef:
    return VariableDef(
        variable_name=f"{variable.name}:0",
        snapshot_name=f"{snapshot.name}:0",
        initializer_name=initializer.name,
        is_resource=True,
    )


def _restore_op(assign: Linked) -> Linked:
    node = assign.inputs[1].node
    while node.op == "Identity":
        node = node.inputs[0].node
    if node.op != "RestoreV2":
        raise GraphError(f"{assign.name!r} restores a variable in a way that is not supported")
    return node


def _slots(node: Linked) -> list[Slot]:
    slots = listed_slots(node)
    if not slots:
        raise GraphError(f"{node.name!r} does not list the variables that it saves")
    return slots


def _append(frame: Frame, node: Linked, tensors: Sequence[NewTensor]) -> None:
    slots = _slots(node) + [tensor.slot for tensor in tensors if tensor.slot]
    proto = node.edit()
    proto.attr["dtypes"].list.type.extend(type_code(tensor.dtype) for tensor in tensors)
    if attr(proto, "_output_shapes").list.shape:
        proto.attr["_output_shapes"].list.shape.extend(shape_proto(each.shape) for each in tensors)
    _set_slots(frame, node, slots)


def _set_slots(frame: Frame, node: Linked, slots: Sequence[Slot]) -> None:
    builder = Builder(frame, node.name, node.proto.device)
    lists = [slot.key for slot in slots], [slot.part for slot in slots]
    node.inputs[1:_FIRST_SAVED] = [builder.constant(each, tf.string) for each in lists]
