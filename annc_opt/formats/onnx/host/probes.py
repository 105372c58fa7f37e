"""Looks inside an ONNX model for the check; see `formats.probes`."""

from __future__ import annotations

import gc
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper

from annc_opt.formats.onnx.analysis.index import Graph, Node, Value
from annc_opt.formats.onnx.edit import functions
from annc_opt.formats.onnx.host.run import open_session
from annc_opt.formats.onnx.io import reading, writing
from annc_opt.formats.onnx.io.protos import all_nodes, assign, op_of, remove
from annc_opt.formats.probes import SEED, Probe, Traits, tap_key, tap_number
from annc_opt.ir import View
from annc_opt.ir.walks import reached
from annc_opt.output.placement import Placement
from annc_opt.sessions import Arrays, Session, TensorSpec

_RANDOM_OPS = ("Bernoulli", "Multinomial", "Random")
# Their results are sizes or features, so what they read is no id.
_NOT_PASSING_IDS = ("Shape", "Size", "Range", "ConstantOfShape", "MatMul", "Gemm", "Conv")
_GIVEN = "given/"


def traits(path: Path, view: View) -> Traits:
    index = cast(Graph, view.graphs[0]).index
    owners = {scope: node for node in index.nodes for scope in node.inner}

    def operands(value: Value) -> Iterator[Value]:
        node = value.producer or owners.get(value.graph)
        if node and node.op not in _NOT_PASSING_IDS:
            yield from filter(None, node.inputs)
            yield from (result for scope in node.inner for result in scope.outputs)

    ids = set(reached((value for node in index.nodes for value in _ids_of(node)), operands))
    plain = {name for name, v in index.main.values.items() if v.is_input and v not in ids}
    return Traits(any(_random_nodes(index.model)), plain)


def open_probed(path: Path, folder: Path, probe: Probe) -> Session:
    copy = folder / "model.onnx"
    _write_probed(path, copy, probe)
    gc.collect()  # the weights that were read must go before the host loads its own
    return _Probed(open_session(copy, None))


@dataclass(frozen=True)
class _Probed:
    """In the graph, a tap's input needs another name than its output."""

    session: Session

    @property
    def signatures(self) -> Mapping[str, Mapping[str, TensorSpec]]:
        return self.session.signatures

    def run(self, signature: str, inputs: Arrays) -> Arrays:
        named = {k if tap_number(k) is None else _GIVEN + k: array for k, array in inputs.items()}
        return self.session.run(signature, named)


def _ids_of(node: Node) -> Iterator[Value]:
    """The inputs with which a node looks up rows of a stored tensor."""
    table = node.input(0)
    if "EmbedLayerNormalization" in node.op:
        yield from filter(None, node.inputs)
    elif "Gather" in node.op and table and table.origin:
        yield from filter(None, node.inputs[1:2])


def _random_nodes(model: ModelProto) -> Iterator[NodeProto]:
    bodies = (node for function in model.functions for node in function.node)
    for node in all_nodes((*model.graph.node, *bodies)):
        may_train = op_of(node) == "Dropout" and any(node.input[2:])
        if may_train or op_of(node).startswith(_RANDOM_OPS):
            yield node


def _write_probed(path: Path, copy: Path, probe: Probe) -> None:
    loaded = reading.read(path)
    # The taps are named as in the view, which has these functions inlined.
    functions.inline(loaded.proto)
    for node in _random_nodes(loaded.proto):
        remove(node.attribute, lambda found: found.name == "seed")
        seed = SEED if node.op_type == "Dropout" else float(SEED)
        node.attribute.append(helper.make_attribute("seed", seed))
    assign(loaded.proto.graph.node, _tapped_nodes(loaded.proto.graph, probe))
    writing.write(loaded, copy, lambda done, total: None, Placement(is_required=True))


def _tapped_nodes(graph: GraphProto, probe: Probe) -> Iterator[NodeProto]:
    """Yield the graph's nodes with the taps among them, and declare the taps in the graph."""
    numbers = {tap.name: number for number, tap in enumerate(probe.taps)}
    for node in graph.node:
        tapped = [name for name in node.output if name in numbers]
        assign(node.output, [tap_key(numbers[n]) if n in numbers else n for n in node.output])
        yield node
        for name in tapped:
            tap, key = probe.taps[numbers[name]], tap_key(numbers[name])
            graph.output.append(helper.make_tensor_value_info(key, TensorProto.FLOAT, None))
            if probe.replaces:
                key = _GIVEN + key
                graph.input.append(helper.make_tensor_value_info(key, TensorProto.FLOAT, None))
            for op, number, neutral in (("Mul", tap.scale, 1), ("Add", tap.shift, 0)):
                if number != neutral:
                    constant = helper.make_tensor("", TensorProto.FLOAT, (), [number])
                    yield helper.make_node("Constant", [], [f"{key}/{op}/by"], value=constant)
                    yield helper.make_node(op, [key, f"{key}/{op}/by"], [f"{key}/{op}"])
                    key = f"{key}/{op}"
            yield helper.make_node("Identity", [key], [name])
