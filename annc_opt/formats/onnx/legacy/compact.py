"""A smaller spelling of tagged nodes, for a model whose tags would outweigh its weights.

The nodes that replace a product move into an alias: a local function that equal groups share. A
host inlines it.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from onnx import AttributeProto, FunctionProto, ModelProto, NodeProto, helper

from annc_opt.formats.onnx.edit import functions, origins
from annc_opt.formats.onnx.io.protos import (
    Damage,
    all_graphs,
    all_nodes,
    assign,
    nested_graphs,
    remove,
    value_names,
    versions,
)
from annc_opt.formats.onnx.ops.form import DOMAIN
from annc_opt.names import Names

_ALIAS_DOMAIN = "kp"
_SIDE_OPS = ("Add", "Cast", "Constant", "Mul", "Reshape", "Squeeze", "Transpose")
_ADDED_VALUE = re.compile(rf"/({'|'.join(_SIDE_OPS)}|PackedMatMul[A-Za-z\d]*)(_\d+)?$")
# An alias takes about this much, apart from its nodes.
_ALIAS_BYTES = 48


def share_calls(model: ModelProto) -> None:
    """Groups that differ only in their attributes share an alias too, and pass those in."""
    _shorten_weight_names(model)
    graphs = all_graphs(model.graph)
    mentions = Counter(name for graph in graphs for node in graph.node for name in node.input)
    mentions.update(each.name for graph in graphs for each in (*graph.output, *graph.value_info))
    alike: dict[object, list[_Group]] = defaultdict(list)
    for group in (group for graph in graphs for group in _groups(graph.node, mentions)):
        alike[group.structure].append(group)
    sharing = [part for groups in alike.values() for part in _parts(groups) if len(part) > 1]
    if not sharing:
        return
    taken = [*versions(model.opset_import), *(function.domain for function in model.functions)]
    domain, opset = Names(taken).fresh(_ALIAS_DOMAIN), versions(model.opset_import).get("", 0)
    model.opset_import.add(domain=domain, version=1)
    for number, groups in enumerate(sorted(sharing, key=len, reverse=True)):
        passed = _varying(groups)
        model.functions.append(alias := groups[0].alias(domain, f"p{number}", passed, opset))
        for group in groups:
            group.call(alias, passed)
    for graph in reversed(graphs):
        remove(graph.node, lambda node: not node.op_type)


def expand(model: ModelProto) -> None:
    """Undo `share_calls`."""
    opset = versions(model.opset_import).get("", 0)
    aliases = {(f.domain, f.name): f for f in model.functions if _is_alias(f, opset)}
    if not aliases:
        return
    functions.require_bounded(model)
    remove(model.functions, lambda function: (function.domain, function.name) in aliases)
    names = value_names(model)

    def spelt_out(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
        for node in nodes:
            alias = aliases.get((node.domain, node.op_type))
            yield from _spell_out(node, alias, names) if alias else [node]

    unused = {domain for domain, _ in aliases}
    for outer in (model.graph.node, *(function.node for function in model.functions)):
        for nodes in reversed([outer, *(graph.node for graph in nested_graphs(outer))]):
            assign(nodes, spelt_out(nodes))
        unused -= {node.domain for node in all_nodes(outer)}
    remove(model.opset_import, lambda entry: entry.domain in unused)


class _Group:
    """A tagged node with the stock ones around it. Only the last one has readers outside."""

    def __init__(self, nodes: Sequence[NodeProto]) -> None:
        self._nodes = nodes
        results = {node.output[0]: f"v{at}" for at, node in enumerate(nodes)}
        outside = dict.fromkeys(n for node in nodes for n in node.input if n not in results)
        self._inputs = {name: f"x{at}" for at, name in enumerate(outside)}
        self._local = {**results, **self._inputs}
        self._attributes = [found for node in nodes for found in node.attribute]
        self.values = tuple(a.SerializeToString(deterministic=True) for a in self._attributes)
        self.structure = tuple(
            (
                node.op_type,
                tuple(self._local[name] for name in node.input),
                tuple((found.name, found.type) for found in node.attribute),
            )
            for node in nodes
        )

    @property
    def nbytes(self) -> int:
        return sum(node.ByteSize() for node in self._nodes)

    def alias(self, domain: str, name: str, passed: Sequence[int], opset: int) -> FunctionProto:
        """It takes the attributes at the positions `passed` from each call."""
        nodes = [
            NodeProto(
                op_type=node.op_type,
                domain=node.domain or None,
                input=[self._local[name] for name in node.input],
                output=[self._local[node.output[0]]],
                attribute=node.attribute,
            )
            for node in self._nodes
        ]
        attributes = [found for node in nodes for found in node.attribute]
        for at in passed:
            found = attributes[at]
            found.CopyFrom(AttributeProto(name=found.name, type=found.type, ref_attr_name=_key(at)))
        imports = [helper.make_opsetid(DOMAIN, 1), helper.make_opsetid("", opset)][: len(nodes)]
        inputs, keys = list(self._inputs.values()), list(map(_key, passed))
        return helper.make_function(domain, name, inputs, nodes[-1].output, nodes, imports, keys)

    def call(self, alias: FunctionProto, passed: Sequence[int]) -> None:
        """The last node becomes the call, and the others are left empty."""
        *inner, last = self._nodes
        call = NodeProto(
            op_type=alias.name, domain=alias.domain, input=self._inputs, output=last.output
        )
        [name] = (node.name for node in self._nodes if node.domain == DOMAIN)
        if name not in ("", *call.output):  # which is what a node without a name is called
            call.name = name
        for at in passed:
            call.attribute.append(self._attributes[at])
            call.attribute[-1].name = _key(at)
        last.CopyFrom(call)
        for node in inner:
            node.Clear()


def _groups(nodes: Iterable[NodeProto], mentions: Counter[str]) -> Iterator[_Group]:
    """A rewrite puts the nodes for one product in a row, and names the values between them."""
    run = []
    for node in nodes:
        run.append(node)
        if _can_move(node) and _ADDED_VALUE.search(node.output[0]):
            continue
        reads = Counter(name for each in run for name in each.input)
        if _is_group(run) and all(mentions[n.output[0]] == reads[n.output[0]] for n in run[:-1]):
            yield _Group(run)
        else:
            yield from (_Group([each]) for each in run if _is_group([each]))
        run = []


def _parts(alike: Sequence[_Group]) -> Iterator[list[_Group]]:
    """Equal groups get an alias of their own where that takes less room than their attributes."""
    passed, equal, rest = _varying(alike), defaultdict(list), []
    for group in alike:
        equal[group.values].append(group)
    for values, groups in equal.items():
        if len(groups) * sum(len(values[at]) for at in passed) > groups[0].nbytes + _ALIAS_BYTES:
            yield groups
        else:
            rest += groups
    yield rest


def _varying(groups: Sequence[_Group]) -> list[int]:
    columns = zip(*(group.values for group in groups), strict=True)
    return [at for at, column in enumerate(columns) if len(set(column)) > 1]


def _key(position: int) -> str:
    return f"a{position}"


def _shorten_weight_names(model: ModelProto) -> None:
    """Only those that tagged nodes alone mention."""
    graphs, names = all_graphs(model.graph), value_names(model)
    nodes = [node for graph in graphs for node in graph.node]
    tagged = [node for node in nodes if node.domain == DOMAIN]
    others = {
        name for node in nodes if node.domain != DOMAIN for name in (*node.input, *node.output)
    }
    for graph in graphs:
        others.update(each.name for each in (*graph.input, *graph.output, *graph.value_info))
        others.update(each.name for each in graph.initializer if graph is not graphs[0])
    weights, renamed = {name for node in tagged for name in node.input[1:2]} - others, {}
    for tensor in model.graph.initializer:
        short = origins.packed_name(origins.weight_name(tensor.name), "")
        if tensor.name in weights and len(short) < len(tensor.name):
            renamed[tensor.name] = tensor.name = names.fresh(short)
    for node in tagged:
        assign(node.input, (renamed.get(name, name) for name in node.input))


def _spell_out(call: NodeProto, alias: FunctionProto, names: Names) -> Iterable[NodeProto]:
    if (len(call.input), len(call.output)) != (len(alias.input), 1):
        raise Damage(f"the packed product {call.name!r} has the wrong number of arguments")
    name = call.name or call.output[0]
    actual = dict(zip((*alias.input, *alias.output), (*call.input, *call.output), strict=True))
    arguments = {found.name: found for found in (*alias.attribute_proto, *call.attribute)}
    nodes = FunctionProto(node=alias.node).node
    for node in nodes:
        if node.output[0] not in actual:
            actual[node.output[0]] = names.fresh(f"{name}/{node.op_type}")
        assign(node.input, (actual[each] for each in node.input))
        node.output[0] = actual[node.output[0]]
        functions.bind_attributes(node, arguments)
        if node.domain == DOMAIN and (call.name or node.output != call.output):
            node.name = name
    return nodes


def _is_alias(function: FunctionProto, opset: int) -> bool:
    if not (function.domain.startswith(_ALIAS_DOMAIN) and _is_group(function.node)):
        return False
    known = set(function.input)
    for node in function.node:
        if not known.issuperset(node.input) or node.output[0] in known:
            return False
        known.add(node.output[0])
    return (
        not function.overload
        and function.output == function.node[-1].output
        and versions(function.opset_import).get("", opset) == opset
    )


def _is_group(nodes: Sequence[NodeProto]) -> bool:
    return all(map(_can_move, nodes)) and sum(node.domain == DOMAIN for node in nodes) == 1


def _can_move(node: NodeProto) -> bool:
    is_side = not (node.domain or node.name) and node.op_type in _SIDE_OPS
    return len(node.output) == 1 and (is_side or node.domain == DOMAIN)
