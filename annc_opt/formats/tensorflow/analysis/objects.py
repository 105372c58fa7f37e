"""The object graphs that tf.saved_model.load follows: the model's, and the checkpoint's."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError
from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef
from tensorflow.core.protobuf.trackable_object_graph_pb2 import TrackableObjectGraph

from annc_opt.formats.tensorflow.analysis.graph import GraphError
from annc_opt.formats.tensorflow.io.checkpoint import OBJECT_GRAPH, PLAIN_OBJECT, Checkpoint
from annc_opt.ir.constant import Shape, Slot

_VALUE = "VARIABLE_VALUE"
# Stands where an object was, so that the others keep their numbers.
_VACANT = PLAIN_OBJECT


def entry_points(meta: MetaGraphDef) -> dict[str, Sequence[int]]:
    """The functions that callers can reach, with the objects that each one captures."""
    gradients = {each.gradient_func for each in meta.graph_def.library.registered_gradients}
    functions = sorted(meta.object_graph_def.concrete_functions.items())
    return {name: saved.bound_inputs for name, saved in functions if name not in gradients}


def variable_slots(meta: MetaGraphDef, checkpoint: Checkpoint | None) -> dict[int, Slot]:
    """The place in the checkpoint from which the loader restores each variable object."""
    return Objects(meta, checkpoint).slots() if checkpoint and meta.object_graph_def.nodes else {}


class Objects:
    """Edits the model's object graph together with `tracked`, a copy of the checkpoint's."""

    def __init__(self, meta: MetaGraphDef, checkpoint: Checkpoint) -> None:
        self._meta = meta
        self._saved = meta.object_graph_def.nodes
        self.tracked = TrackableObjectGraph()
        checkpoint.dtype(OBJECT_GRAPH)
        try:
            self.tracked.ParseFromString(checkpoint.read_bytes(OBJECT_GRAPH))
            self._twins = self._match()
        except (DecodeError, IndexError) as error:
            raise GraphError("the object graph is damaged") from error
        taken = {child.local_name for child in self._saved[0].children}
        names = (f"_annc_weight_{number}" for number in itertools.count())
        self._free_names = (name for name in names if name not in taken)

    def slots(self) -> dict[int, Slot]:
        return {
            number: Slot(attribute.checkpoint_key)
            for number, twin in self._twins.items()
            if self._saved[number].HasField("variable")
            for attribute in self.tracked.nodes[twin].attributes
            if attribute.name == _VALUE
        }

    def add_constant(self) -> int:
        """Add an object for a new Const node, which has no final name yet."""
        self._saved.add(constant={"operation": ""})
        return len(self._saved) - 1

    def add_variable(self, name: str) -> int:
        """Add an object under the root for a new variable, which `set_variable` then describes."""
        number, twin = len(self._saved), len(self.tracked.nodes)
        self._saved.add(variable={"name": name})
        self.tracked.nodes.add(attributes=[{"name": _VALUE, "full_name": name}])
        self.tracked.nodes[twin].has_checkpoint_values.value = True
        self._twins[number] = twin
        self._adopt(number)
        return number

    def set_variable(self, number: int, slot: Slot, shape: Shape, dtype: np.dtype[Any]) -> None:
        variable = self._saved[number].variable
        variable.dtype = tf.as_dtype(dtype).as_datatype_enum
        variable.shape.CopyFrom(tf.TensorShape(shape).as_proto())
        variable.ClearField("experimental_distributed_variable_components")
        for attribute in self.tracked.nodes[self._twins[number]].attributes:
            if attribute.name == _VALUE:
                attribute.checkpoint_key = slot.key

    def retire(self, removed: Collection[int], reshaped: Collection[int]) -> None:
        """Remove objects, and detach optimizer slots, which must have their variable's shape."""
        changed = {*removed, *reshaped}
        for saved in self._saved:
            for slot in _delete(saved.slot_variables, "original_variable_node_id", changed):
                if slot.slot_variable_node_id in self._twins:
                    self._adopt(slot.slot_variable_node_id)
        twins = self._twins_of(changed)
        for tracked in self.tracked.nodes:
            _delete(tracked.slot_variables, "original_variable_node_id", twins)
        for number in removed:
            self._saved[number].CopyFrom(_VACANT)
        for twin in self._twins_of(removed):
            self.tracked.nodes[twin].Clear()
        _unlink(self._saved, set(removed))
        _unlink(self.tracked.nodes, self._twins_of(removed))

    def drop_custom_gradients(self) -> None:
        """Remove custom gradients, which capture tensors by name from functions that change."""
        for gradient in self._meta.graph_def.library.registered_gradients:
            self._meta.object_graph_def.concrete_functions.pop(gradient.gradient_func, None)
        for saved in self._saved:
            if saved.HasField("captured_tensor"):
                saved.CopyFrom(_VACANT)

    def _twins_of(self, numbers: Iterable[int]) -> set[int]:
        return {self._twins[number] for number in numbers if number in self._twins}

    def _adopt(self, number: int) -> None:
        name = next(self._free_names)
        self._saved[0].children.add(node_id=number, local_name=name)
        self.tracked.nodes[0].children.add(node_id=self._twins[number], local_name=name)

    def _match(self) -> dict[int, int]:
        """Like the loader, walk both graphs from their roots by the names of the children."""
        twins = {0: 0}
        pending = [0]
        for number in pending:
            theirs = {c.local_name: c.node_id for c in self.tracked.nodes[twins[number]].children}
            for child in self._saved[number].children:
                if child.local_name in theirs and child.node_id not in twins:
                    twins[child.node_id] = theirs[child.local_name]
                    pending.append(child.node_id)
        for number in pending:
            slots = {
                (each.original_variable_node_id, each.slot_name): each.slot_variable_node_id
                for each in self.tracked.nodes[twins[number]].slot_variables
            }
            for each in self._saved[number].slot_variables:
                key = twins.get(each.original_variable_node_id), each.slot_name
                if key in slots and each.slot_variable_node_id < len(self._saved):
                    twins[each.slot_variable_node_id] = slots[key]
        return twins


def _unlink(nodes: Sequence[Any], removed: set[int]) -> None:
    for node in nodes:
        is_list = all(child.local_name.isdecimal() for child in node.children)
        if _delete(node.children, "node_id", removed) and is_list:
            for position, child in enumerate(node.children):
                child.local_name = str(position)


def _delete(references: Any, field: str, numbers: set[int]) -> list[Any]:
    """Delete the matching items of a repeated field, and return them."""
    found = [at for at, each in enumerate(references) if getattr(each, field) in numbers]
    return [references.pop(at) for at in reversed(found)]
