"""Inlines the local functions that hold products, as ONNX Runtime does when it loads a model.

Each call then has products of its own, whatever weights, shapes and attributes it passes. This
also reads the aliases of release 0.1, which are functions that hold a tagged call.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import onnx.defs
from onnx import AttributeProto, FunctionProto, ModelProto, NodeProto, helper

from annc_opt.formats.onnx.analysis.meanings import WORTH_INLINING
from annc_opt.formats.onnx.analysis.views import VIEWS
from annc_opt.formats.onnx.io.protos import (
    Damage,
    all_nodes,
    assign,
    defined_names,
    domain_of,
    last_change,
    node_names,
    op_of,
    remove,
    subgraphs,
    value_names,
    versions,
)
from annc_opt.formats.onnx.ops.form import DOMAIN
from annc_opt.ir.walks import reached

MAX_CALL_DEPTH = 32
MAX_INLINED_NODES = 1_000_000
MAX_INLINED_BYTES = 1 << 29
_VIEWS = {"Constant", *VIEWS}

Key = tuple[str, str, str]


@dataclass(frozen=True)
class _Summary:
    """The size and the ops of a function, counting everything that it calls."""

    depth: int
    nodes: int
    size: int
    ops: frozenset[str]


def inline(model: ModelProto, every: bool = False) -> list[tuple[FunctionProto, str]]:
    """Inline each function that has an op that we may take, or nothing but constants and views.

    With `every`, inline the others too. Returns those that had to stay, each with the reason.
    """
    functions = {_key(function): function for function in model.functions}
    summaries = _summaries(model)
    chosen, kept = {}, []
    for key, function in functions.items():
        ops = summaries[key].ops
        is_wanted = every or ops.intersection(WORTH_INLINING) or ops.issubset(_VIEWS)
        if function.domain != DOMAIN and is_wanted:
            if reason := _obstacle(function, model):
                kept.append((function, reason))
            else:
                chosen[key] = function
    if chosen:
        assign(model.graph.node, _Inliner(model, chosen).expand(model.graph.node))
        needed = _reachable(functions.keys() - chosen.keys(), functions)
        remove(model.functions, lambda function: _key(function) not in needed)
    return kept


def _summaries(model: ModelProto) -> dict[Key, _Summary]:
    """Measure each function, and refuse a model whose functions would expand too far."""
    functions = {_key(function): function for function in model.functions}
    summaries: dict[Key, _Summary] = {}
    for key in functions:
        _summarize(key, functions, summaries, 0)

    # Those that stay count too, since shape inference expands them.
    calls = [
        summaries[key] for key in _calls(model.graph.node) if key in summaries and key[0] != DOMAIN
    ]
    if (
        sum(call.nodes for call in calls) > MAX_INLINED_NODES
        or sum(call.size for call in calls) > MAX_INLINED_BYTES
    ):
        raise Damage(f"its functions expand to over {MAX_INLINED_NODES:,} nodes or 512 MiB")
    return summaries


def _key(function: FunctionProto) -> Key:
    return function.domain, function.name, function.overload


def _callee(node: NodeProto) -> Key:
    return node.domain, node.op_type, node.overload


def _calls(nodes: Iterable[NodeProto]) -> Iterator[Key]:
    return map(_callee, all_nodes(nodes))


def _reachable(roots: Iterable[Key], functions: Mapping[Key, FunctionProto]) -> set[Key]:
    return set(
        reached(roots, lambda key: filter(functions.__contains__, _calls(functions[key].node)))
    )


def _summarize(
    key: Key, functions: Mapping[Key, FunctionProto], known: dict[Key, _Summary], depth: int
) -> _Summary:
    if key not in known and depth < MAX_CALL_DEPTH:
        nodes = list(all_nodes(functions[key].node))
        callees, ops = [], set()
        for node in nodes:
            if _callee(node) in functions:
                callees.append(_summarize(_callee(node), functions, known, depth + 1))
            else:
                ops.add(op_of(node))
        known[key] = _Summary(
            1 + max((callee.depth for callee in callees), default=0),
            len(nodes) + sum(callee.nodes for callee in callees),
            functions[key].ByteSize() + sum(callee.size for callee in callees),
            frozenset(ops.union(*(callee.ops for callee in callees))),
        )
    if key not in known or known[key].depth > MAX_CALL_DEPTH:
        raise Damage(f"its functions call themselves, or nest more than {MAX_CALL_DEPTH} deep")
    return known[key]


def _obstacle(function: FunctionProto, model: ModelProto) -> str | None:
    if function.domain == "com.microsoft" or onnx.defs.has(function.name, function.domain):
        return "the host may have its own kernel for it"
    own, outer = versions(function.opset_import), versions(model.opset_import)
    for node in all_nodes(function.node):
        domain = domain_of(node)
        if any(a.ref_attr_name and a.type == AttributeProto.GRAPH for a in node.attribute):
            return "it takes a graph as an attribute"
        opsets = (own[domain], outer.get(domain, own[domain])) if domain in own else ()
        if len({last_change(node, opset) for opset in opsets}) > 1:
            return "it needs another opset than the model"
    return None


class _Inliner:
    def __init__(self, model: ModelProto, functions: Mapping[Key, FunctionProto]) -> None:
        self._model = model
        self._functions = functions
        self._value_names = value_names(model)
        self._node_names = node_names(model)

    def expand(self, nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
        for node in nodes:
            if function := self._functions.get(_callee(node)):
                yield from self.expand(self._body(node, function))
            else:
                for graph in subgraphs(node):
                    assign(graph.node, self.expand(graph.node))
                yield node

    def _body(self, call: NodeProto, function: FunctionProto) -> list[NodeProto]:
        if len(call.input) > len(function.input) or len(call.output) > len(function.output):
            raise Damage(f"a call of the function {function.name!r} has too many arguments")
        imported = versions(self._model.opset_import)
        self._model.opset_import.extend(
            entry for entry in function.opset_import if domain_of(entry) not in imported
        )
        prefix = call.name or self._node_names.fresh(function.name)
        names = dict.fromkeys(function.input, "")
        names.update(zip(function.input, call.input, strict=False))
        forwarded = []
        for formal, actual in zip(function.output, call.output, strict=False):
            if actual and names.setdefault(formal, actual) != actual:
                forwarded.append(helper.make_node("Identity", [names[formal]], [actual]))
        for formal in (name for node in function.node for name in node.output):
            if formal and formal not in names:
                names[formal] = self._value_names.fresh(f"{prefix}/{formal}")

        body = FunctionProto(node=function.node).node
        arguments = {found.name: found for found in (*function.attribute_proto, *call.attribute)}
        self._rename(body, ChainMap(names, {"": ""}), prefix)
        for node in all_nodes(body):
            _bind_attributes(node, arguments)
            if node.domain == DOMAIN:  # an alias has the name of its product
                node.name = call.name or next(iter(call.output), node.name)
        return [*body, *forwarded]

    def _rename(self, nodes: Iterable[NodeProto], names: ChainMap[str, str], prefix: str) -> None:
        def renamed(name: str) -> str:
            if name not in names:
                raise Damage(f"a function reads {name!r}, which it does not define")
            return names[name]

        for node in nodes:
            node.name = self._node_names.fresh(f"{prefix}/{node.name or node.op_type}")
            assign(node.input, map(renamed, node.input))
            assign(node.output, map(renamed, node.output))
            for graph in subgraphs(node):
                local = {n: self._value_names.fresh(f"{prefix}/{n}") for n in defined_names(graph)}
                inner = names.new_child(local)
                del graph.value_info[:]
                for declared in (*graph.input, *graph.output):
                    declared.name = inner.get(declared.name, "")
                for tensor in (*graph.initializer, *(s.values for s in graph.sparse_initializer)):
                    tensor.name = inner[tensor.name]
                self._rename(graph.node, inner, prefix)


def _bind_attributes(node: NodeProto, arguments: Mapping[str, AttributeProto]) -> None:
    remove(node.attribute, lambda a: bool(a.ref_attr_name) and a.ref_attr_name not in arguments)
    for found in node.attribute:
        if found.ref_attr_name:
            name = found.name
            found.CopyFrom(arguments[found.ref_attr_name])
            found.name = name
