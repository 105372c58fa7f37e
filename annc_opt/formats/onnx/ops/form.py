"""The graph form of a tagged op. Released models depend on the op types and the tags.

A tagged node calls a local function, whose body computes the op with stock nodes. With our library
registered, a kernel of the same name takes its place. Each body needs an op type of its own:
format version 1 names it after what it does, and later ops are numbered within their model.
"""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence

from onnx import AttributeProto, ModelProto, NodeProto, helper

from annc_opt.formats.onnx.io.protos import Damage, all_nodes, attribute, remove, versions
from annc_opt.formats.onnx.ops import matmul, sharing
from annc_opt.formats.onnx.ops.algebra import OnnxAlgebra
from annc_opt.formats.onnx.ops.builder import Builder
from annc_opt.formats.onnx.ops.pauses import LEAST_WEIGHT_SIZE
from annc_opt.names import Names
from kpgemm import _ops
from kpgemm._ops import TAG_NAMES, TaggedOp
from kpgemm._ops.chain import layers_of
from kpgemm._ops.matmul import Op
from kpgemm._ops.weights import Panels

DOMAIN = "kpgemm"
MIN_OPSET = 7
MIN_IR_VERSION = 8  # for local functions
FORMAT_TAGS = ("rhs_format", "lhs_format")
_NUMBERED = "Call"

# A body, and the attributes that each op which calls it must pass.
_Shared = tuple[list[NodeProto], dict[TaggedOp, list[AttributeProto]]]


def add_call(builder: Builder, op: TaggedOp, name: str, *inputs: str) -> str:
    """`define_functions` completes the node."""
    return builder.add(_named_type(op) or _NUMBERED, *inputs, domain=DOMAIN, name=name, **op.tags)


def read_tags(node: NodeProto) -> TaggedOp:
    try:
        op = _ops.parse({tag: text for tag in TAG_NAMES if (text := attribute(node, tag, ""))})
    except ValueError as error:
        raise Damage(f"the packed op {node.name!r} cannot be read: {error}") from None
    if not (
        re.fullmatch(_named_type(op) or _NUMBERED + r"\d*", node.op_type)
        and (len(node.input), len(node.output)) == (len(op.inputs), 1)
        and all((*node.input, *node.output))
    ):
        raise Damage(f"the packed op {node.name!r} does not match its tags")
    return op


def define_functions(model: ModelProto) -> None:
    """Give the model the bodies that its tagged nodes call, and no others."""
    calls = defaultdict(list)
    bodies = (node for function in model.functions for node in function.node)
    for node in all_nodes((*model.graph.node, *bodies)):
        if node.domain == DOMAIN:
            calls[read_tags(node)].append(node)
    opset = versions(model.opset_import).get("", MIN_OPSET)
    remove(model.functions, lambda function: function.domain == DOMAIN)
    remove(model.opset_import, lambda entry: entry.domain == DOMAIN)
    if calls:
        model.opset_import.add(domain=DOMAIN, version=1)

    numbers = itertools.count()
    for nodes, arguments in _bodies(calls, opset, _has_large_weights(calls)):
        first, passed = next(iter(arguments.items()))
        op_type = _named_type(first) or f"{_NUMBERED}{next(numbers)}"
        for op, attributes in arguments.items():
            for call in calls[op]:
                call.op_type = op_type
                remove(call.attribute, lambda found: found.name not in TAG_NAMES)
                call.attribute.extend(attributes)
        parameters = [*first.tags, *(each.name for each in passed)]
        opsets = [helper.make_opsetid("", opset)]
        model.functions.append(
            helper.make_function(DOMAIN, op_type, [*first.inputs], ["y"], nodes, opsets, parameters)
        )


def _named_type(op: TaggedOp) -> str | None:
    return matmul.named_type(op) if isinstance(op, Op) and op.version == 1 else None


def _has_large_weights(calls: Mapping[TaggedOp, Sequence[NodeProto]]) -> bool:
    """One answer for the whole model, so that ops which differ only in size still share a body."""
    layers = (layer for op, nodes in calls.items() for _ in nodes for layer, _ in layers_of(op))
    sizes = [layer.format.size for layer in layers if hasattr(layer, "format")]
    return sum(sizes) > LEAST_WEIGHT_SIZE * len(sizes)


def _bodies(ops: Collection[TaggedOp], opset: int, has_large_weights: bool) -> Iterator[_Shared]:
    # All products of a named type call one body, which must unpack each of their formats.
    named = defaultdict(list)
    for op in ops:
        if isinstance(op, Op) and (name := _named_type(op)):
            named[name].append(op.format)
    panels: dict[str | None, Panels] = {name: Panels(formats) for name, formats in named.items()}

    alike: dict[Hashable, dict[TaggedOp, list[NodeProto]]] = defaultdict(dict)
    for op in ops:
        body = OnnxAlgebra(opset, Names().fresh)
        body.has_large_weights = has_large_weights
        body.panels = panels.get(name := _named_type(op))
        op.body(body, list(op.inputs))
        nodes = body.finish("y")
        # ONNX Runtime 1.18 names some fusions after their nodes, and refuses namesakes.
        for node in () if name else nodes:
            node.name = node.output[0]
        alike[name or (sharing.outline(nodes), *op.tags, *op.inputs.items())][op] = nodes
    return map(sharing.merge, alike.values())
