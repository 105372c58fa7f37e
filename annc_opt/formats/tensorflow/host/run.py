"""Runs a TensorFlow model through the loader that its users would choose."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf import meta_graph_pb2
from tensorflow.python.saved_model import loader_impl

from annc_opt.formats.tensorflow.io import model_files
from annc_opt.sessions import Arrays, Session, TensorSpec

GRAPH_SIGNATURE = "main"
_NOT_ENTRY_POINTS = ("__saved_model_init_op", "__saved_model_train_op")
_TABLE_INITIALIZERS = ("InitializeTable", "LookupTableImport")


@dataclass(frozen=True)
class _Signature:
    specs: Mapping[str, TensorSpec]
    call: Callable[[Arrays], Mapping[str, Any]]


@dataclass(frozen=True)
class _Session:
    entries: Mapping[str, _Signature]
    owner: object = None  # a loaded model's variables live only as long as its root

    @property
    def signatures(self) -> Mapping[str, Mapping[str, TensorSpec]]:
        return {name: entry.specs for name, entry in self.entries.items()}

    def run(self, signature: str, inputs: Arrays) -> Arrays:
        outputs = self.entries[signature].call(inputs)
        return {name: np.asarray(value) for name, value in outputs.items()}


def open_session(path: Path, threads: int | None) -> Session:
    if path.is_file():
        session = tf.compat.v1.Session(graph=tf.Graph(), config=session_config(threads))
        signature = import_frozen(session, model_files.read_graph_def(path))
        return _Session({GRAPH_SIGNATURE: _session_entry(session, signature)})
    meta_graphs = loader_impl.parse_saved_model(str(path)).meta_graphs
    if len(meta_graphs) == 1 and meta_graphs[0].HasField("object_graph_def"):
        del meta_graphs
        tf.config.threading.set_intra_op_parallelism_threads(threads or 0)
        tf.config.threading.set_inter_op_parallelism_threads(1 if threads else 0)
        root = tf.saved_model.load(str(path))
        return _Session({name: _function_entry(f) for name, f in _functions(root)}, root)
    return _Session(dict(_v1_entries(path, meta_graphs, threads)))


def session_config(threads: int | None) -> Any:
    return tf.compat.v1.ConfigProto(
        intra_op_parallelism_threads=threads or 0,
        inter_op_parallelism_threads=1 if threads else 0,
        allow_soft_placement=True,
    )


def _functions(root: Any) -> list[tuple[str, Any]]:
    """List the signatures or, in a model saved without any, the functions of its root object."""
    return sorted(root.signatures.items()) or [
        (f"{name}.{index}" if index else name, function)
        for name, member in sorted(vars(root).items())
        for index, function in enumerate(getattr(member, "concrete_functions", ()))
    ]


def _function_entry(function: Any) -> _Signature:
    structure = function.structured_input_signature
    leaves = tf.nest.flatten(structure, expand_composites=True)
    names: dict[int, str] = {}
    for index, leaf in enumerate(leaves):
        if isinstance(leaf, tf.TensorSpec):
            names[index] = leaf.name if leaf.name not in (None, *names.values()) else f"arg_{index}"

    def call(inputs: Arrays) -> Mapping[str, Any]:
        flat = list(leaves)
        for index, name in names.items():
            flat[index] = tf.constant(inputs[name], leaves[index].dtype)
        args, kwargs = tf.nest.pack_sequence_as(structure, flat, expand_composites=True)
        return dict(_named_outputs(function(*args, **kwargs)))

    return _Signature({name: _spec(leaves[index]) for index, name in names.items()}, call)


def _named_outputs(result: Any) -> Iterator[tuple[str, Any]]:
    for name, value in result.items() if isinstance(result, Mapping) else [("output", result)]:
        parts = [p for p in tf.nest.flatten(value, expand_composites=True) if p is not None]
        for index, part in enumerate(parts):
            yield (f"{name}_{index}" if len(parts) > 1 else name), part


def _v1_entries(
    path: Path, meta_graphs: Any, threads: int | None
) -> Iterator[tuple[str, _Signature]]:
    """Load a TensorFlow 1 SavedModel, with one session for each of its tag sets."""

    @functools.cache
    def loaded(*tags: str) -> Any:
        session = tf.compat.v1.Session(graph=tf.Graph(), config=session_config(threads))
        tf.compat.v1.saved_model.load(session, tags, str(path), clear_devices=True)
        return session

    for name, (meta_graph, signature) in signature_defs(meta_graphs).items():
        yield name, _session_entry(loaded(*meta_graph.meta_info_def.tags), signature)


def signature_defs(meta_graphs: Any) -> dict[str, tuple[Any, Any]]:
    """Map each signature's name to its graph and definition.

    Where the model has several tag sets, the name starts with the tags, as in "serve:score".
    """
    found = {}
    for meta_graph in meta_graphs:
        tags = ",".join(sorted(meta_graph.meta_info_def.tags)) + ":" if len(meta_graphs) > 1 else ""
        for name, signature in sorted(meta_graph.signature_def.items()):
            if name not in _NOT_ENTRY_POINTS:
                found[tags + name] = meta_graph, signature
    return found


def import_frozen(session: Any, graph_def: Any) -> Any:
    """Import a GraphDef into the session, fill its lookup tables, and return its signature."""
    with session.graph.as_default():
        tf.import_graph_def(graph_def, name="")
    operations = session.graph.get_operations()
    session.run([op for op in operations if op.type.startswith(_TABLE_INITIALIZERS)])
    return _infer_signature(session.graph)


def _infer_signature(graph: Any) -> Any:
    """Make a signature for a GraphDef: its placeholders go in, and what nothing reads comes out."""
    operations = graph.get_operations()
    controlling = {control for op in operations for control in op.control_inputs}
    signature = meta_graph_pb2.SignatureDef()
    for op in operations:
        if op.type == "Placeholder":
            signature.inputs[op.name].name = op.outputs[0].name
        elif op not in controlling and _is_result(op):
            for tensor in op.outputs:
                if tensor.dtype.is_numpy_compatible:
                    signature.outputs[tensor.name.removesuffix(":0")].name = tensor.name
    return signature


def _is_result(op: Any) -> bool:
    if not op.inputs or any(tensor.consumers() for tensor in op.outputs):
        return False
    # tf.cond leaves unread copies of its predicate, one of which is dead in each run.
    is_pivot = op.type == "Identity" and op.inputs[0].op.type == "Switch"
    return not (is_pivot or op.type.startswith(("Switch", "Exit", "Assign", "Restore")))


def tensor_names(infos: Mapping[str, Any]) -> dict[str, str]:
    """Name the tensor behind each key of a signature. A sparse or composite one has several."""
    names = {}
    for key, info in sorted(infos.items()):
        if info.HasField("coo_sparse"):
            for part in ("indices", "values", "dense_shape"):
                names[f"{key}/{part}"] = getattr(info.coo_sparse, f"{part}_tensor_name")
        elif info.HasField("composite_tensor"):
            parts = enumerate(info.composite_tensor.components)
            names.update(tensor_names({f"{key}/{index}": part for index, part in parts}))
        else:
            names[key] = info.name
    return names


def _session_entry(session: Any, signature: Any) -> _Signature:
    element = session.graph.as_graph_element
    feeds = {key: element(name) for key, name in tensor_names(signature.inputs).items()}
    fetches = {key: element(name) for key, name in tensor_names(signature.outputs).items()}

    def call(inputs: Arrays) -> Mapping[str, Any]:
        outputs = session.run(fetches, {tensor: inputs[key] for key, tensor in feeds.items()})
        return {name: value for name, value in outputs.items() if value is not None}

    return _Signature({key: _spec(tensor) for key, tensor in feeds.items()}, call)


def _spec(tensor: Any) -> TensorSpec:
    shape = None if tensor.shape.rank is None else tuple(tensor.shape.as_list())
    return TensorSpec(np.dtype(tensor.dtype.as_numpy_dtype), shape)
