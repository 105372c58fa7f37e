"""Writes the expressions of a change as TensorFlow nodes and stored tensors."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import cast

from tensorflow.python.framework import op_def_registry

from annc_opt.findings import Stored
from annc_opt.formats.tensorflow.analysis.constants import Handle
from annc_opt.formats.tensorflow.analysis.graph import Linked, Output
from annc_opt.formats.tensorflow.analysis.view import Graph, Node, Value, output_types
from annc_opt.formats.tensorflow.edit.builder import Builder, numpy_dtype
from annc_opt.formats.tensorflow.edit.editor import Edit
from annc_opt.formats.tensorflow.edit.origin import Origin
from annc_opt.formats.tensorflow.edit.supply import NewTensor
from annc_opt.formats.tensorflow.ops import body
from annc_opt.formats.tensorflow.ops.algebra import TensorFlowAlgebra
from annc_opt.formats.tensorflow.ops.call import STEM, call_nodes, function_name
from annc_opt.ir import Call, Constant, Copy, Packed, Part, Replacement, Stock, Term, ops
from annc_opt.ir.change import Change, Liveness, Weight
from annc_opt.ir.constant import Source
from annc_opt.ir.recipe import operands_of
from annc_opt.ir.walks import ordered, reached
from kpgemm.shared import packing

PACKED_SUFFIX = "/packed"


def rewrite(edit: Edit, change: Change) -> list[Stored]:
    live = change.liveness(lambda node: _is_pure(cast(Node, node)))
    writer = _Writer(edit, change, live)
    for replacement in change.replacements:
        for value in filter(live.results.__contains__, replacement.results):
            writer.write(cast(Value, value), replacement)
    for node in cast(set[Node], live.dead):
        edit.remove(node.graph.frame, [node.linked, *node.barriers])
    edit.finish()

    def needed_by(source: Source) -> str | None:
        if not (use := edit.kept.get(source)):
            return None
        return (
            f"{use.node.name} ({use.node.op}) also reads it" if use.node else "it is also an output"
        )

    stored = change.account(live.terms, needed_by)
    for call, layer, key, ranks in writer.products:
        Origin.of(key[0], ranks, copy=stored[key].copy_reason is not None).write(call, layer)
    return list(stored.values())


class _Writer:
    def __init__(self, edit: Edit, change: Change, live: Liveness) -> None:
        self._edit = edit
        self._change = change
        self._live = live
        self._tensors: dict[Weight | Constant, NewTensor] = {}
        self._written: dict[tuple[Graph, Term], Sequence[Output]] = {}
        # For each packed operand: its call, its number there, and the ranks of the call's x.
        self.products: list[tuple[Linked, int, Weight, range]] = []

    def write(self, old: Value, replacement: Replacement) -> None:
        """Write what is still missing of the old value's expression."""
        graph, new, nodes = old.graph, self._live.results[old], cast(list[Node], replacement.nodes)
        assert old.producer
        terms = ordered([new], lambda t: () if (graph, t) in self._written else operands_of(t))
        given = (each for each in reached([new], operands_of) if isinstance(each, Value))
        beside = next((each.output.node for each in given if not each.is_fixed), None)
        scope = (*replacement.findings, *nodes)[0].name
        builder = TensorFlowAlgebra(graph.frame, scope, _device(nodes[0]), beside, mark=f"{STEM}_")
        # In a TensorFlow 1 graph a constant belongs to one loop, so each expression has its own.
        local: dict[Term, Sequence[Output]] = {}

        def outputs(term: Term) -> Sequence[Output]:
            return local.get(term) or self._written[graph, term]

        is_new = (graph, new) not in self._written
        for term in terms:
            if isinstance(term, Value | Constant | Packed):
                local[term] = [self._leaf(term, builder, graph, nodes)]
            elif isinstance(term, Part):
                self._written[graph, term] = [outputs(term.whole)[term.position]]
            elif (graph, term) not in self._written:
                operands = [outputs(each)[0] for each in operands_of(term)]
                self._written[graph, term] = self._node(term, builder, operands)

        result = outputs(new)[0]
        if not (
            is_new and isinstance(new, Stock | Call | Copy) and result.node in graph.frame.added
        ):
            result = builder.add("Identity", result)
        result.node.controls += self._awaited(old.producer)
        takes_name = old.producer in self._live.dead and old is old.producer.outputs[0]
        self._edit.replace(graph.frame, old.output, result, takes_name)

    def _leaf(
        self, term: Value | Constant | Packed, builder: Builder, graph: Graph, nodes: Sequence[Node]
    ) -> Output:
        if isinstance(term, Value):
            return term.output
        if isinstance(term, Constant) and not term.sources:
            return builder.constant(term.evaluate(), term.dtype)
        key = self._change.weight_of(term) if isinstance(term, Packed) else term
        if key not in self._tensors:
            self._tensors[key] = _folded(key) if isinstance(key, Constant) else _packed(key)
        tensor = self._tensors[key]
        nearby = (value.output for node in nodes for value in node.inputs)
        via = next(filter(tensor.comes_by, nearby), None)
        return self._edit.request(
            graph.frame, via or next(filter(tensor.comes_by, graph.values)), tensor
        )

    def _node(
        self, term: Term, builder: TensorFlowAlgebra, operands: Sequence[Output]
    ) -> Sequence[Output]:
        if isinstance(term, Stock):
            return [builder.stock(term.kind, operands, term.attrs)]
        if isinstance(term, Copy):
            return _copy(term, builder, operands)
        assert isinstance(term, Call)
        op = self._change.op_of(term)
        if function_name(op) not in self._edit.functions:
            self._edit.functions.update(body.functions(op))
        inputs = dict(zip(op.inputs, operands, strict=True))
        protos = call_nodes(STEM, op, list(inputs), device=builder.device)
        result = builder.adopt(protos, inputs, term.name)
        for layer, each in enumerate(e for e in term.operands if isinstance(e, Packed)):
            self.products.append((result.node, layer, self._change.weight_of(each), term.ranks))
        return [result]

    def _awaited(self, last: Node) -> Iterator[Linked]:
        """The control inputs of the nodes that are removed on the way to this one."""

        def removed_makers(node: Node) -> Iterator[Node]:
            values = (each for each in node.inputs if each not in self._live.results)
            return (e.producer for e in values if e.producer and e.producer in self._live.dead)

        for node in reached([last], removed_makers):
            for each in (node.linked, *node.barriers):
                yield from (control for control in each.controls if control not in node.barriers)


def _is_pure(viewed: Node) -> bool:
    """Whether the node can go once nothing reads it. Constants are left to the sweep."""
    if loop := viewed.means(ops.Scan):
        return not loop.obstacle
    node, is_known = viewed.linked, not viewed.is_a(ops.Unknown)
    is_fixed = any(isinstance(value, Constant | Handle) for value in node.values.values())
    if is_fixed and not (is_known and node.op == "IdentityN"):  # which passes some to its gradient
        return False
    op = op_def_registry.get(node.op)
    has_effects = op is None or op.is_stateful or node.callees or node.flow_op
    return is_known or (bool(node.inputs) and not has_effects and "Placeholder" not in node.op)


def _device(node: Node) -> str:
    """A call's barriers keep the device that its product had."""
    return str((*node.barriers, node.linked)[0].proto.device)


def _packed(key: Weight) -> NewTensor:
    weight, stored = key
    dtype = numpy_dtype(stored.element)
    return NewTensor(
        name=_base_name(weight.main_source).removesuffix(PACKED_SUFFIX) + PACKED_SUFFIX,
        shape=(stored.size,),
        dtype=dtype,
        compute=lambda: packing.pack(weight.evaluate(), stored).view(dtype),
        anchors=[weight.main_source],
        made_from=weight.sources,
        is_packed=True,
    )


def _folded(value: Constant) -> NewTensor:
    anchor = value.main_source
    name = f"{_base_name(anchor)}/folded"
    return NewTensor(name, value.shape, value.dtype, value.evaluate, [anchor], value.sources)


def _base_name(source: Source) -> str:
    """A name that is valid for a node. A variable that only the object graph knows may have any."""
    name = source.slot.key if source.slot and source.slot.part else source.name
    return re.sub(r"^[^A-Za-z0-9.]|[^\w./-]", "w", name, flags=re.ASCII)


def _copy(term: Copy, builder: Builder, operands: Sequence[Output]) -> list[Output]:
    old = cast(Node, term.node).linked
    attrs = {name: value for name, value in old.proto.attr.items() if name != "_output_shapes"}
    node = builder.add(old.op, *operands, **{**attrs, **term.attrs}).node
    ports = [port for port, _ in output_types(node, op_def_registry.get(old.op))]
    return [Output(node, at - ports.index(port), port) for at, port in enumerate(ports)]
