"""Makes a float16 model compute in float32, with its inputs, outputs and weights as they were.

before:  y = Add(x, w)                                         all float16
after:   y = Cast(Add(Cast(x), Cast(w)), to=float16)           the sum in float32

ONNX Runtime does the same as it loads a model for a CPU, so inner values may pass 65,504 there. It
would keep a Cast to float16 after one of our calls, and such a value would become infinite.
"""

from __future__ import annotations

from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper

from annc_opt.formats.onnx.io.protos import (
    all_graphs,
    all_nodes,
    assign,
    domain_of,
    node_names,
    op_of,
    remove,
    rename_reads,
    subgraphs,
    value_names,
)
from annc_opt.formats.onnx.ops import form
from annc_opt.ir import Stock
from annc_opt.ir.change import Change
from annc_opt.ir.recipe import terms_of

_HALF = TensorProto.FLOAT16
_DOMAINS = ("", "com.microsoft", form.DOMAIN)
_NEED_THEIR_TYPE = ("BitCast", "Optional", "SequenceEmpty")
_LOOKUPS = ("Gather", "GatherND", "GatherElements")


def is_possible(model: ModelProto) -> bool:
    """Whether we know of every op that it takes float32 in place of float16."""
    graphs = all_graphs(model.graph)
    ends = [declared for graph in graphs for declared in (*graph.input, *graph.output)]
    has_only_tensors = all(each.type.WhichOneof("value") in ("tensor_type", None) for each in ends)
    return (
        has_only_tensors
        and all(output.type.tensor_type.elem_type for output in model.graph.output)
        and all(
            domain_of(node) in _DOMAINS and node.op_type not in _NEED_THEIR_TYPE
            for node in all_nodes(model.graph.node)
        )
        and all(function.domain == form.DOMAIN for function in model.functions)
    )


def is_needed(change: Change) -> bool:
    """Whether the change rounds the result of one of our calls to float16."""
    terms = terms_of(change.replacements)
    casts = (term for term in terms if isinstance(term, Stock) and term.kind == "cast")
    return any(cast.attrs["to"] == "float16" for cast in casts)


def widen(model: ModelProto) -> None:
    graph, widener = model.graph, _Widener(model)
    outputs = [each.name for each in graph.output if each.type.tensor_type.elem_type == _HALF]
    made = {name for node in graph.node for name in node.output}
    inner = {name: widener.fresh(f"{name}/inner") for name in outputs if name in made}
    rename_reads(graph, inner)
    for node in graph.node:
        node.output[:] = [inner.get(name, name) for name in node.output]
    graph.node.extend(widener.cast(new, name, _HALF) for name, new in inner.items())
    inputs = [each.name for each in graph.input if each.type.tensor_type.elem_type == _HALF]
    widener.widen(graph, inputs, set(outputs))


class _Widener:
    def __init__(self, model: ModelProto) -> None:
        self.fresh = value_names(model).fresh
        self._node_names = node_names(model)
        self._packed = {
            name
            for node in all_nodes(model.graph.node)
            if node.domain == form.DOMAIN
            for name in node.input
        }

    def cast(self, source: str, result: str, to: int) -> NodeProto:
        return helper.make_node("Cast", [source], [result], self._node_names.fresh(result), to=to)

    def widen(self, graph: GraphProto, inputs: list[str], outputs: set[str]) -> None:
        """Follow each value that starts out as float16 by a Cast, which its readers then read.

        `inputs` and `outputs` are the values that must stay float16.
        """
        sparse = (each.values for each in graph.sparse_initializer)
        stored = [each.name for each in (*graph.initializer, *sparse) if each.data_type == _HALF]
        tables = set(stored).intersection(_only_looked_up(graph))
        given = [name for name in dict.fromkeys((*inputs, *stored)) if name not in self._packed]
        given = [name for name in given if name not in tables]
        made = [
            node.output[0]
            for node in graph.node
            if _makes_float16(node) or (op_of(node) in _LOOKUPS and node.input[0] in tables)
        ]
        wide = {name: self.fresh(f"{name}/float32") for name in (*given, *made)}
        for node in graph.node:
            for inner in subgraphs(node):
                self._widen_inner(inner)
            if op_of(node) == "Cast" and node.output[0] not in outputs:
                for found in (each for each in node.attribute if each.name == "to"):
                    found.i = TensorProto.FLOAT if found.i == _HALF else found.i
        rename_reads(graph, wide)
        nodes = [self.cast(name, wide[name], TensorProto.FLOAT) for name in given]
        for node in graph.node:
            nodes.append(node)
            nodes += (self.cast(o, wide[o], TensorProto.FLOAT) for o in node.output if o in wide)
        assign(graph.node, nodes)
        for output in graph.output if not outputs else ():
            output.name = wide.get(output.name, output.name)
        remove(graph.value_info, lambda each: each.type.tensor_type.elem_type in (_HALF, 0))

    def _widen_inner(self, graph: GraphProto) -> None:
        for declared in (*graph.input, *graph.output):
            if declared.type.tensor_type.elem_type == _HALF:
                declared.type.tensor_type.elem_type = TensorProto.FLOAT
        self.widen(graph, [], set())


def _makes_float16(node: NodeProto) -> bool:
    """Whether an attribute gives the node's result that type, as in a Constant. Casts aside."""
    return any(
        _HALF in (found.t.data_type, found.sparse_tensor.values.data_type)
        or (found.name in ("dtype", "output_dtype", "output_datatype") and found.i == _HALF)
        for found in node.attribute
    )


def _only_looked_up(graph: GraphProto) -> set[str]:
    """Tables such as embeddings. Widening their rows takes less memory than widening them whole."""
    looked_up = {node.input[0] for node in graph.node if op_of(node) in _LOOKUPS}
    for node in graph.node:
        if op_of(node) not in _LOOKUPS:
            looked_up.difference_update(name for each in all_nodes([node]) for name in each.input)
    return looked_up.difference(each.name for inner in all_graphs(graph) for each in inner.output)
