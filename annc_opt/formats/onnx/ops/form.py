"""The graph form of a tagged op. Released models depend on the op types and the tags.

A tagged node calls a local function, whose body computes the op with stock nodes. With our library
registered, a kernel of the same name takes its place. Each body needs an op type of its own, so a
model numbers its distinct bodies: Call0, Call1 and so on.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator

from onnx import AttributeProto, ModelProto, NodeProto, helper

from annc_opt.formats.onnx.io.protos import Damage, all_nodes, attribute, remove, versions
from annc_opt.formats.onnx.legacy.named_types import named_type
from annc_opt.formats.onnx.ops import sharing
from annc_opt.formats.onnx.ops.builder import Builder
from annc_opt.formats.onnx.ops.pauses import PausingAlgebra, Turn, turns
from annc_opt.names import Names
from kpgemm.shared import ops as tagged
from kpgemm.shared.ops import TAG_NAMES, TaggedOp
from kpgemm.shared.ops.chain import layers_of
from kpgemm.shared.ops.matmul import Op

DOMAIN = "kpgemm"
MIN_OPSET = 7
MIN_IR_VERSION = 8  # for local functions
FORMAT_TAGS = ("rhs_format", "lhs_format")
_NUMBERED = "Call"
_FIRST_NUMBERED_VERSION = 3  # runtimes refuse an older tag on a numbered type

_Use = tuple[TaggedOp, Turn]
# A body, and the attributes that each use of it must pass.
_Shared = tuple[list[NodeProto], dict[_Use, list[AttributeProto]]]


def add_call(builder: Builder, op: TaggedOp, name: str, *inputs: str) -> str:
    """Returns the first output. `define_functions` completes the node."""
    call = builder.add_node(
        _NUMBERED, inputs, len(op.outputs), domain=DOMAIN, name=name, **_tags_of(op)
    )
    return call.output[0]


def read_tags(node: NodeProto) -> TaggedOp:
    try:
        op = tagged.parse({tag: text for tag in TAG_NAMES if (text := attribute(node, tag, ""))})
    except ValueError as error:
        raise Damage(f"the packed op {node.name!r} cannot be read: {error}") from None
    op_type = _NUMBERED + r"\d*"
    if isinstance(op, Op) and _version_of(node) < _FIRST_NUMBERED_VERSION:
        op_type = named_type(op)
    if not (
        re.fullmatch(op_type, node.op_type)
        and (len(node.input), len(node.output)) == (len(op.inputs), len(op.outputs))
        and all((*node.input, *node.output))
    ):
        raise Damage(f"the packed op {node.name!r} does not match its tags")
    return op


def format_version(model: ModelProto) -> int:
    """The newest version among the model's tags."""
    return max(map(_version_of, _calls(model)), default=1)


def define_functions(model: ModelProto) -> None:
    """Give the model the bodies that its tagged nodes call, and no others."""
    imported = versions(model.opset_import)
    opset = imported.get("", MIN_OPSET)
    ops = [read_tags(node) for node in _calls(model)]
    uses = zip(ops, turns([*map(_weight_sizes, ops)]), strict=True)
    calls = defaultdict(list)
    for use, node in zip(uses, _calls(model), strict=True):
        calls[use].append(node)
    remove(model.functions, lambda function: function.domain == DOMAIN)
    remove(model.opset_import, lambda entry: entry.domain == DOMAIN)
    if calls:
        model.opset_import.add(domain=DOMAIN, version=1)

    for number, (nodes, arguments) in enumerate(_bodies(calls, opset)):
        (first, _), passed = next(iter(arguments.items()))
        op_type = f"{_NUMBERED}{number}"
        for (op, turn), attributes in arguments.items():
            spec = _tags_of(op)["spec"].encode()
            for call in calls[op, turn]:
                call.op_type = op_type
                remove(call.attribute, lambda found: found.name not in TAG_NAMES)
                for tag in call.attribute:
                    if tag.name == "spec" and tag.s != spec:  # a call that an older release wrote
                        tag.s = spec
                call.attribute.extend(attributes)
        parameters = [*first.tags, *(each.name for each in passed)]
        opsets = [helper.make_opsetid("", opset)]
        for domain in sorted({node.domain for node in nodes} - {""}):
            opsets.append(helper.make_opsetid(domain, imported.get(domain, 1)))
        model.functions.append(
            helper.make_function(
                DOMAIN, op_type, [*first.inputs], first.outputs, nodes, opsets, parameters
            )
        )


def _calls(model: ModelProto) -> Iterator[NodeProto]:
    bodies = (node for function in model.functions for node in function.node)
    return (node for node in all_nodes((*model.graph.node, *bodies)) if node.domain == DOMAIN)


def _tags_of(op: TaggedOp) -> dict[str, str]:
    return {**op.tags, "spec": op.spec_in(max(op.version, _FIRST_NUMBERED_VERSION))}


def _version_of(call: NodeProto) -> int:
    found = re.match(r"v(\d),", attribute(call, "spec", ""))
    return int(found[1]) if found else 1


def _weight_sizes(op: TaggedOp) -> list[int]:
    return [layer.format.size for layer, _ in layers_of(op) if hasattr(layer, "format")]


def _bodies(uses: Collection[_Use], opset: int) -> Iterator[_Shared]:
    alike: dict[Hashable, dict[_Use, list[NodeProto]]] = defaultdict(dict)
    for op, turn in uses:
        body = PausingAlgebra(opset, Names().fresh, turn)
        op.body(body, list(op.inputs))
        nodes = body.finish(*op.outputs)
        # ONNX Runtime 1.18 names some fusions after their nodes, and refuses namesakes.
        for node in nodes:
            node.name = node.output[0]
        alike[sharing.outline(nodes), *op.tags, *op.inputs.items()][op, turn] = nodes
    return map(sharing.merge, alike.values())
