"""Ties a drafted SavedModel's variables and assets to its graph.

TensorFlow fixes the names of a checkpoint's files, so the stamp goes on the names inside them. The
index holds a checksum of each tensor, which already ties it to the data files.

- The C++ loader, and Python's for TensorFlow 1, run the graph's RestoreV2 ops, which list keys.
  Each key gets the stamp, so another version's ops find nothing.
- Python's loader for TensorFlow 2 takes the keys from the checkpoint, whose objects it matches with
  the graph's by the names that lead to them. The checkpoint's objects move under one child of the
  root that is named after the stamp, so another version's objects match nothing.
"""

from __future__ import annotations

import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import tensorflow as tf
from google.protobuf.message import DecodeError
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.core.protobuf.meta_graph_pb2 import AssetFileDef, MetaGraphDef
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel
from tensorflow.core.protobuf.trackable_object_graph_pb2 import TrackableObjectGraph

from annc_opt.errors import ModelError
from annc_opt.formats import SAVED_MODEL_FILES
from annc_opt.formats.tensorflow.io import checkpoint, model_files
from annc_opt.formats.tensorflow.io.checkpoint import OBJECT_GRAPH, Checkpoint, Entry
from annc_opt.ir.constant import Slot
from annc_opt.ir.walks import reached
from annc_opt.output.versions import DraftFiles

_ASSETS_COLLECTION = "saved_model_assets"
_ATTRIBUTES = "/.ATTRIBUTES/"


def tie_to_its_data(entry: Path, drafted: DraftFiles) -> None:
    folder = entry.parent
    graphs = {
        file: model_files.read_proto(file, SavedModel(), "SavedModel")
        for name in SAVED_MODEL_FILES
        if (file := folder / name).is_file()
    }
    metas = [meta for saved in graphs.values() for meta in saved.meta_graphs]
    try:
        stamped = _stamp_assets(folder, metas, drafted), _stamp_checkpoint(folder, metas, drafted)
    except (DecodeError, IndexError) as error:
        raise ModelError("the model is damaged") from error
    if not any(stamped):
        return
    for file, saved in graphs.items():
        file.unlink()  # a copy may be read-only, as its original was
        model_files.write_proto(file, saved)
    fingerprint = folder / model_files.FINGERPRINT
    if fingerprint.exists():
        fingerprint.unlink()
        if not model_files.is_text(entry):
            model_files.write_fingerprint(folder)
    drafted.forget(*graphs, fingerprint)


def _stamp_assets(folder: Path, metas: Sequence[MetaGraphDef], drafted: DraftFiles) -> bool:
    """They move to a subfolder together, since an op may find one from the name of another."""
    assets = folder / "assets"
    legacy = [
        (packed, AssetFileDef.FromString(packed.value))
        for meta in metas
        if _ASSETS_COLLECTION in meta.collection_def
        for packed in meta.collection_def[_ASSETS_COLLECTION].any_list.value
    ]
    listed = [*(each for meta in metas for each in meta.asset_file_def), *(a for _, a in legacy)]
    named = {assets / each.filename for each in listed}
    contents = list(assets.rglob("*"))
    files = [f for f in contents if f.is_file() and not named.isdisjoint((f, *f.parents))]
    if all(map(drafted.may_keep_name, files)):
        return False
    stamp = drafted.stamp(files)
    for file in files:
        drafted.move(file, assets / stamp / file.relative_to(assets))
    moved = {path for file in files for path in (file, *file.parents)}
    for each in listed:
        if assets / each.filename in moved:
            each.filename = f"{stamp}/{each.filename}"
    for packed, each in legacy:
        packed.value = each.SerializeToString()
    return True


def _stamp_checkpoint(folder: Path, metas: Sequence[MetaGraphDef], drafted: DraftFiles) -> bool:
    old = Checkpoint(folder)
    files = old.files
    if all(map(drafted.may_keep_name, files)):
        return False
    stamp = f"_annc_{drafted.stamp(files)}"
    keys = [key for key in old.keys if key != OBJECT_GRAPH.key]
    # A registered saver makes up its own keys, and would not find them under other names.
    has_objects = OBJECT_GRAPH in old and any(meta.object_graph_def.nodes for meta in metas)
    renamed = {key: f"{stamp}/{key}" for key in keys if _ATTRIBUTES in key or not has_objects}
    for meta in metas:
        _rename_keys(meta, renamed)
    entries = [
        each._replace(slot=Slot(renamed.get(each.slot.key, each.slot.key)))
        for each in old.entries(keys, ())
    ]
    if OBJECT_GRAPH in old:
        tracked = TrackableObjectGraph.FromString(old.read_bytes(OBJECT_GRAPH))
        for attribute in (each for node in tracked.nodes for each in node.attributes):
            attribute.checkpoint_key = f"{stamp}/{attribute.checkpoint_key}"
        if has_objects:
            _move_objects_under(stamp, tracked, metas)
        entries.append(Entry(OBJECT_GRAPH, 0, lambda: tracked.SerializeToString()))

    (scratch := folder / stamp).mkdir()
    checkpoint.write(scratch, entries, lambda _: None)
    for file in files:
        file.unlink()
    for file in Checkpoint(scratch).files:
        file.rename(folder / file.relative_to(scratch))
    shutil.rmtree(scratch)
    drafted.forget(*files)
    return True


def _move_objects_under(
    name: str, tracked: TrackableObjectGraph, metas: Sequence[MetaGraphDef]
) -> None:
    """The graph's root keeps its children too, since programs reach them as its attributes."""
    root = tracked.nodes[0]
    names = {child.local_name for child in root.children}
    tracked.nodes.add(children=root.children, has_checkpoint_values={"value": True})
    del root.children[:]
    root.children.add(node_id=len(tracked.nodes) - 1, local_name=name)
    for objects in filter(None, (meta.object_graph_def.nodes for meta in metas)):
        objects.add(
            children=[child for child in objects[0].children if child.local_name in names],
            user_object=checkpoint.PLAIN_OBJECT.user_object,
        )
        objects[0].children.add(node_id=len(objects) - 1, local_name=name)


def _rename_keys(meta: MetaGraphDef, renamed: Mapping[str, str]) -> None:
    encoded = {key.encode(): new.encode() for key, new in renamed.items()}
    for node in _key_lists(meta):
        keys = tf.make_ndarray(node.attr["value"].tensor)
        new = [encoded.get(key, key) for key in keys.flat]
        node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(new, tf.string, keys.shape))


def _key_lists(meta: MetaGraphDef) -> Iterator[NodeDef]:
    """The constants that list keys for the model's saver, and not for some other checkpoint."""
    library = meta.graph_def.library
    bodies = {"": meta.graph_def.node} | {f.signature.name: f.node_def for f in library.function}
    nodes = {(body, node.name): node for body, listed in bodies.items() for node in listed}

    def maker(body: str, tensor: str) -> tuple[str, str]:
        return body, tensor.lstrip("^").partition(":")[0]

    def needs(place: tuple[str, str]) -> Iterator[tuple[str, str]]:
        if node := nodes.get(place):
            yield from (maker(place[0], tensor) for tensor in node.input)
            for called in filter(None, (value.func.name for value in node.attr.values())):
                yield from ((called, inner.name) for inner in bodies.get(called, ()))

    saver = meta.saver_def
    ends = [maker("", saver.restore_op_name), maker("", saver.save_tensor_name)]
    lists = {
        maker(place[0], nodes[place].input[1])
        for place in reached(ends, needs)
        if place in nodes and nodes[place].op in ("RestoreV2", "SaveV2")
    }
    for place in lists:
        if place not in nodes or nodes[place].op != "Const":
            raise ModelError("its saver computes the names of its variables")
        yield nodes[place]
