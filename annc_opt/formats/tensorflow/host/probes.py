"""Looks inside a TensorFlow model for the check; see `formats.probes`.

A tap is a call back into Python, because that works inside functions, loops and branches alike.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.python.framework import op_def_registry
from tensorflow.python.saved_model import loader_impl

from annc_opt.formats import SAVED_MODEL_FILES
from annc_opt.formats.probes import SEED, Probe, Traits, tap_key, tap_number
from annc_opt.formats.tensorflow.analysis.graph import (
    DIRECT,
    PLAIN,
    Frame,
    Linked,
    Output,
    tensor_name,
)
from annc_opt.formats.tensorflow.analysis.view import Graph
from annc_opt.formats.tensorflow.host import run
from annc_opt.formats.tensorflow.io import model_files
from annc_opt.formats.tensorflow.legacy import compact
from annc_opt.ir import Array, View
from annc_opt.ir.walks import reached
from annc_opt.sessions import Arrays, Session, TensorSpec

# Their results are sizes or features, so what they read is no id.
_NOT_PASSING_IDS = ("Shape", "Size", "Range", "MatMul", "BatchMatMulV2", "Conv2D")
_LOOKUPS = ("Gather", "ResourceGather", "SparseSegment")  # the second input of each holds ids


def traits(path: Path, view: View) -> Traits:
    frames = [cast(Graph, graph).frame for graph in view.graphs]
    if path.is_file():
        fed = [(node.name, node.name) for node in frames[0].nodes if node.op == "Placeholder"]
    else:
        signatures = run.signature_defs(loader_impl.parse_saved_model(str(path)).meta_graphs)
        fed = [pair for _, s in signatures.values() for pair in run.tensor_names(s.inputs).items()]
    sources = _id_sources(frames)
    names = {node.name for f in frames if not f.function for node in f.nodes if node in sources}
    ids = {key for key, tensor in fed if tensor_name(tensor)[0] in names}
    return Traits(any(_is_random(node.op) for node in view.nodes), {key for key, _ in fed} - ids)


def open_probed(path: Path, folder: Path, probe: Probe) -> Session:
    return _Probed(path, folder, probe)


class _Probed:
    def __init__(self, path: Path, folder: Path, probe: Probe) -> None:
        self._probe = probe
        self._owner = tf.Graph()  # TensorFlow keeps a callback for as long as its graph lives
        self._given: dict[int | None, dict[str, Array]] = {}
        self._seen: dict[str, Array] = {}
        self._counts: dict[int, Iterator[int]] = {}
        self._session = run.open_session(self._write_copy(path, folder), None)

    @property
    def signatures(self) -> Mapping[str, Mapping[str, TensorSpec]]:
        return self._session.signatures

    def run(self, signature: str, inputs: Arrays) -> Arrays:
        self._given, self._seen = defaultdict(dict), {}
        self._counts = defaultdict(itertools.count)
        for key, array in inputs.items():
            self._given[tap_number(key)][key] = array
        outputs = self._session.run(signature, self._given[None])
        return {**self._seen, **outputs}

    def _pass_on(self, number: int, value: Array) -> Array:
        """Note a tapped value, and return the one that its readers get."""
        if not self._probe.replaces:
            self._seen[tap_key(number, next(self._counts[number]))] = np.array(value)
            tap = self._probe.taps[number]
            return np.asarray(value * np.float32(tap.scale) + np.float32(tap.shift))
        # Nodes of one name may run in any order, so the nearest value is taken as the counterpart.
        given = self._given[number]
        fitting = [key for key, array in given.items() if array.shape == value.shape]
        if not fitting:
            return value
        key = min(fitting, key=lambda key: np.nansum(np.abs(given[key] - value)))
        self._seen[key] = np.array(value)
        return given.pop(key)

    def _write_copy(self, path: Path, folder: Path) -> Path:
        if path.is_file():
            graph = model_files.read_graph_def(path)
            self._edit(graph)
            model_files.write_proto(folder / "model.pb", graph)
            return folder / "model.pb"
        saved = loader_impl.parse_saved_model(str(path))
        for meta_graph in saved.meta_graphs:
            self._edit(meta_graph.graph_def)
        model_files.write_proto(folder / SAVED_MODEL_FILES[0], saved)
        for part in path.iterdir():
            if part.name not in (*SAVED_MODEL_FILES, model_files.FINGERPRINT):
                (folder / part.name).symlink_to(part)
        return folder

    def _edit(self, graph: Any) -> None:
        if self._probe.taps:  # they are named as in the view
            compact.expand(graph)
        sites = {site: at for at, tap in enumerate(self._probe.taps) for site in tap.sites}
        for function in (None, *graph.library.function):
            nodes = function.node_def if function else graph.node
            for node in nodes:
                if _is_random(node.op):
                    node.attr["seed"].i = node.attr["seed2"].i = SEED
            scope = function.signature.name if function else ""
            tapped = {n.name: sites[scope, n.name] for n in nodes if (scope, n.name) in sites}
            if tapped:
                self._insert_taps(nodes, function, tapped)

    def _insert_taps(self, nodes: Any, function: Any, numbers: Mapping[str, int]) -> None:
        """Each callback takes the name of its node, and so that node's readers."""

        def redirected(edge: str) -> str:
            name = edge.partition(":")[0]
            return f"{name}:output:0" if function and name in numbers else edge

        for node in nodes:
            node.input[:] = map(redirected, node.input)
        for key in list(function.ret) if function else ():
            function.ret[key] = redirected(function.ret[key])
        if function:
            function.signature.is_stateful = True
        for node in [node for node in nodes if node.name in numbers]:
            callback = NodeDef()
            with self._owner.as_default():
                pass_on = partial(self._pass_on, numbers[node.name])
                made = tf.compat.v1.py_func(pass_on, [tf.constant(0.0)], tf.float32, name="tap")
            callback.CopyFrom(made.op.node_def)
            callback.name, node.name = node.name, f"{node.name}/tapped"
            port = f":{op_def_registry.get(node.op).output_arg[0].name}:0" if function else ""
            callback.input[:] = [node.name + port]
            nodes.append(callback)


def _is_random(op: str) -> bool:
    definition = op_def_registry.get(op)
    return definition is not None and any(each.name == "seed2" for each in definition.attr)


def _id_sources(frames: Sequence[Frame]) -> set[Linked]:
    """The nodes whose values may reach a lookup as its ids."""
    nodes = [node for frame in frames for node in frame.nodes]
    arguments: dict[Linked, list[Output]] = defaultdict(list)
    for call in nodes:
        for callee in call.callees.values():
            for at, parameter in enumerate(callee.parameters):
                # A loop can move any of its inputs to any argument of its body.
                is_plain = call.kind in (PLAIN, DIRECT)
                arguments[parameter] += call.inputs[at : at + 1] if is_plain else call.inputs

    def operands(node: Linked) -> Iterator[Linked]:
        given = () if node.op in _NOT_PASSING_IDS else arguments.get(node, node.inputs)
        return (each.node for each in given)

    ids = (each.node for node in nodes if node.op.startswith(_LOOKUPS) for each in node.inputs[1:2])
    return set(reached(ids, operands))
