"""A smaller spelling of tagged nodes, for a model whose tags would outweigh its weights.

Nodes with equal tags call an alias: a local function that holds one such node. A host inlines it.
"""

from __future__ import annotations

from collections import defaultdict

from onnx import FunctionProto, ModelProto, NodeProto, helper

from annc_opt.formats.onnx.form import DOMAIN
from annc_opt.formats.onnx.protos import all_nodes, assign, remove, versions
from annc_opt.names import Names

_ALIAS_DOMAIN = "kp"


def share_calls(model: ModelProto) -> None:
    alike = defaultdict(list)
    for node in all_nodes(model.graph.node):
        if node.domain == DOMAIN:
            tags = (found.SerializeToString(deterministic=True) for found in node.attribute)
            alike[node.op_type, *tags].append(node)
            if [node.name] == node.output:  # which is what a node without a name is called
                node.ClearField("name")
    repeated = sorted((nodes for nodes in alike.values() if len(nodes) > 1), key=len, reverse=True)
    if not repeated:
        return
    taken = [*versions(model.opset_import), *(function.domain for function in model.functions)]
    domain = Names(taken).fresh(_ALIAS_DOMAIN)
    model.opset_import.add(domain=domain, version=1)
    for number, nodes in enumerate(repeated):
        model.functions.append(_alias(domain, f"p{number}", nodes[0]))
        for node in nodes:
            node.domain, node.op_type = domain, f"p{number}"
            del node.attribute[:]


def expand(model: ModelProto) -> None:
    """Undo `share_calls`."""
    aliases = {(f.domain, f.name): f.node[0] for f in model.functions if _is_alias(f)}
    if not aliases:
        return
    remove(model.functions, _is_alias)
    nodes = [*model.graph.node, *(node for function in model.functions for node in function.node)]
    unused = {domain for domain, _ in aliases}
    for node in all_nodes(nodes):
        if tagged := aliases.get((node.domain, node.op_type)):
            node.domain, node.op_type = tagged.domain, tagged.op_type
            assign(node.attribute, tagged.attribute)
        unused.discard(node.domain)
    remove(model.opset_import, lambda entry: entry.domain in unused)


def _alias(domain: str, name: str, tagged: NodeProto) -> FunctionProto:
    inputs = list("xwab"[: len(tagged.input)])
    inner = NodeProto(
        domain=DOMAIN,
        op_type=tagged.op_type,
        input=inputs,
        output=["y"],
        attribute=tagged.attribute,
    )
    return helper.make_function(
        domain, name, inputs, ["y"], [inner], [helper.make_opsetid(DOMAIN, 1)]
    )


def _is_alias(function: FunctionProto) -> bool:
    return (
        function.domain.startswith(_ALIAS_DOMAIN)
        and len(function.node) == 1
        and function == _alias(function.domain, function.name, function.node[0])
    )
