"""The parts of a MetaGraphDef that name nodes: signatures, the saver and collections."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from typing import Literal

from google.protobuf.message import DecodeError, Message
from tensorflow.core.framework.variable_pb2 import VariableDef
from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef
from tensorflow.core.protobuf.saver_pb2 import SaverDef

from annc_opt.formats.tensorflow.analysis.graph import GraphError, tensor_name

_STARTUP = ("saved_model_main_op", "legacy_init_op", "saved_model_train_op", "table_initializer")
_VARIABLES = (
    "variables",
    "trainable_variables",
    "local_variables",
    "model_variables",
    "moving_average_variables",
    "metric_variables",
    "global_step",
)
# They list the nodes of TensorFlow 1's loops and branches, to build gradients from.
_CONTEXTS = ("cond_context", "while_context", "queue_runners")


def signature_names(meta: MetaGraphDef, side: Literal["inputs", "outputs"]) -> list[str]:
    return [getattr(holder, field) for holder, field in _name_fields(meta, side)]


def rename_tensors(meta: MetaGraphDef, moved: Mapping[tuple[str, int], str]) -> None:
    for holder, field in (*_name_fields(meta, "inputs"), *_name_fields(meta, "outputs")):
        if name := moved.get(tensor_name(getattr(holder, field))):
            setattr(holder, field, name)


def startup_names(meta: MetaGraphDef) -> list[str]:
    """The names of the ops that a loader runs at start-up."""
    keys = [key for key in _STARTUP if key in meta.collection_def]
    return [name for key in keys for name in meta.collection_def[key].node_list.value]


def asset_names(meta: MetaGraphDef) -> list[str]:
    """The names of the tensors that a loader feeds with the paths of assets."""
    return [asset.tensor_info.name for asset in meta.asset_file_def]


def saver_names(meta: MetaGraphDef) -> list[str]:
    snapshots = [each.snapshot_name for each in variable_defs(meta)]
    return [meta.saver_def.restore_op_name, meta.saver_def.save_tensor_name, *snapshots]


def variable_defs(meta: MetaGraphDef) -> Iterator[VariableDef]:
    for key in _VARIABLES:
        yield from _variables_in(meta, key)


def update_collections(
    meta: MetaGraphDef, gone: Collection[str], heirs: Mapping[str, Collection[VariableDef]]
) -> None:
    """Remove the `gone` nodes from collections, and list each new variable beside its source."""

    def is_gone(name: str) -> bool:
        return tensor_name(name)[0] in gone

    for key in sorted(meta.collection_def):
        collection = meta.collection_def[key]
        if collection.HasField("node_list"):
            names = collection.node_list.value
            names[:] = [name for name in names if not is_gone(name)]
        elif key in _VARIABLES:
            listed = []
            for variable in _variables_in(meta, key):
                if is_gone(variable.initial_value_name):
                    variable.ClearField("initial_value_name")
                if not is_gone(variable.variable_name):
                    listed.append(variable)
                listed += heirs.get(tensor_name(variable.variable_name)[0], ())
            collection.bytes_list.value[:] = [each.SerializeToString() for each in listed]
        elif key == "savers":
            collection.bytes_list.value[:] = [
                data
                for data in collection.bytes_list.value
                if (saver := SaverDef.FromString(data))
                and not is_gone(saver.restore_op_name)
                and not is_gone(saver.save_tensor_name)
            ]
        if key in _CONTEXTS or not any(values.value for _, values in collection.ListFields()):
            del meta.collection_def[key]


def _variables_in(meta: MetaGraphDef, key: str) -> list[VariableDef]:
    if key not in meta.collection_def:
        return []
    try:
        return [VariableDef.FromString(data) for data in meta.collection_def[key].bytes_list.value]
    except DecodeError as error:
        raise GraphError(f"the collection {key!r} is damaged") from error


def _name_fields(meta: MetaGraphDef, side: str) -> Iterator[tuple[Message, str]]:
    """Each field that names a tensor, those of sparse and composite tensors included."""
    pending = [
        info
        for _, signature in sorted(meta.signature_def.items())
        for _, info in sorted(getattr(signature, side).items())
    ]
    for info in pending:
        pending += info.composite_tensor.components
        yield from ((info.coo_sparse, field.name) for field, _ in info.coo_sparse.ListFields())
        if info.name:
            yield info, "name"
