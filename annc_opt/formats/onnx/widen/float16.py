"""Makes a float16 model compute in float32, with its inputs, outputs and weights as they were.

before:  y = Add(x, w)                                         all float16
after:   y = Cast(Add(Cast(x), Cast(w)), to=float16)           the sum in float32

ONNX Runtime does the same as it loads a model for a CPU, so inner values may pass 65,504 there. For
that reason, the model's own Casts to float16 no longer round either, unless they read a constant.
"""

from __future__ import annotations

import math
from collections.abc import Container, Iterator

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from annc_opt.formats.onnx.analysis.index import Graph, Index, Node, Value
from annc_opt.formats.onnx.analysis.meanings import WORTH_INLINING
from annc_opt.formats.onnx.io.protos import all_graphs, all_nodes, domain_of, remove, value_names
from annc_opt.formats.onnx.ops import form
from annc_opt.formats.onnx.widen.splicing import splice

_HALF, _FLOAT = TensorProto.FLOAT16, TensorProto.FLOAT
_DOMAINS = ("", "com.microsoft", form.DOMAIN)
_NEED_THEIR_TYPE = ("BitCast", "Optional", "SequenceEmpty")
_LOOKUPS = ("Gather", "GatherND", "GatherElements")
_WORTH_WIDENING = WORTH_INLINING | {"QuantizeLinear", "DequantizeLinear"}
# The numbers in GELU and hard-swish, by what float16 makes of them.
_TANH_SLOPE, _TANH_CUBIC = math.sqrt(2 / math.pi), 0.044715
_NUMBERS = (2**0.5, 0.5**0.5, 1 / 6, math.pi, 2 / math.pi, _TANH_SLOPE, _TANH_CUBIC)
_MEANT = {float(np.float16(each)): each for each in (*_NUMBERS, _TANH_SLOPE * _TANH_CUBIC)}


def is_needed(index: Index) -> bool:
    """Whether an op that we could take has a float16 input."""
    # Types take long to infer, so first see whether anything starts out as float16.
    made = (_makes_float16(node.proto) or _casts_to(node) == _HALF for node in index.nodes)
    if not (any(made) or any(any(_given_halves(scope)) for scope in index.scopes)):
        return False
    nodes = (node for node in index.nodes if node.op in _WORTH_WIDENING)
    return any(value.dtype == "float16" for node in nodes for value in node.inputs if value)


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
        and not model.training_info
    )


def widen(index: Index) -> None:
    """Each value that stays float16 gets a float32 copy, which its readers then read."""
    fresh = value_names(index.model).fresh
    ends = zip(index.main.outputs, index.model.graph.output, strict=True)
    outputs = {value for value, declared in ends if declared.type.tensor_type.elem_type == _HALF}
    idle = {node for node in index.nodes if _casts_between_floats(node)}
    wide: dict[Value, str] = {}
    new: dict[Node | Graph, list[NodeProto]] = {}
    for scope in index.scopes:
        given = {value: fresh(f"{value.name}/float32") for value in _given_halves(scope)}
        new[scope] = [_widened(value, name) for value, name in given.items()]
        wide |= given
    for node in index.in_order:
        _widen_filling(node)
        stays_half = _stays_half(node, wide)
        if not stays_half and _casts_to(node) in (_HALF, _FLOAT):
            _widen_cast(node.proto, is_idle=node in idle)
        for at, value in enumerate(node.inputs):
            if value in wide and not _reads_float16(node, at):
                node.proto.input[at] = wide[value]
        new[node] = [node.proto]
        for at, value in enumerate(node.outputs):
            if value and stays_half:
                wide[value] = fresh(f"{value.name}/float32")
                new[node].append(_widened(value, wide[value]))
            elif value in outputs:
                node.proto.name = node.name  # which may have come from the output's
                node.proto.output[at] = wide[value] = fresh(f"{value.name}/float32")
                new[node].append(_cast(wide[value], value.name, _HALF))
    for scope in index.scopes:
        _declare_float32(scope, wide)
    splice(index, new)


def _given_halves(scope: Graph) -> Iterator[Value]:
    """Its stored float16 tensors, and the float16 inputs of the whole model."""
    graph = scope.proto
    stored = (*graph.initializer, *(each.values for each in graph.sparse_initializer))
    names = [tensor.name for tensor in stored if tensor.data_type == _HALF]
    if not scope.parent:
        names += [each.name for each in graph.input if each.type.tensor_type.elem_type == _HALF]
    return (scope.values[name] for name in dict.fromkeys(names))


def _stays_half(node: Node, halves: Container[Value]) -> bool:
    x = node.input(0)
    if _casts_to(node) == _HALF:
        return bool(x and x.constant and x.dtype == "float32")
    return _makes_float16(node.proto) or (x in halves and _looks_up_a_table(node))


def _reads_float16(node: Node, position: int) -> bool:
    """The float16 operand of a tagged call is its packed weight."""
    return node.proto.domain == form.DOMAIN or (position == 0 and _looks_up_a_table(node))


def _looks_up_a_table(node: Node) -> bool:
    """Widening the rows of an embedding takes less memory than widening all of it."""
    table = node.input(0) if node.op in _LOOKUPS else None
    is_stored = table and (not table.producer or table.producer.op == "Constant")
    return bool(is_stored and table and table.is_fixed)


def _makes_float16(node: NodeProto) -> bool:
    """Whether an attribute gives the node's result that type, as in a Constant. Casts aside."""
    return any(
        _HALF in (found.t.data_type, found.sparse_tensor.values.data_type)
        or (found.name in ("dtype", "output_dtype", "output_datatype") and found.i == _HALF)
        for found in node.attribute
    )


def _casts_to(node: Node) -> int | None:
    return node.attribute("to", 0) if node.op == "Cast" else None


def _casts_between_floats(node: Node) -> bool:
    x = node.input(0)
    return (
        _casts_to(node) in (_HALF, _FLOAT) and x is not None and x.dtype in ("float16", "float32")
    )


def _widen_cast(cast: NodeProto, is_idle: bool) -> None:
    del cast.attribute[:]
    if is_idle:
        cast.op_type = "Identity"
    else:
        cast.attribute.append(helper.make_attribute("to", _FLOAT))


def _widen_filling(node: Node) -> None:
    filling = node.attribute("value") if node.op == "ConstantOfShape" else None
    if isinstance(filling, np.ndarray) and filling.dtype == np.float16:
        node.proto.attribute[0].t.CopyFrom(numpy_helper.from_array(filling.astype(np.float32)))


def _declare_float32(scope: Graph, wide: dict[Value, str]) -> None:
    graph = scope.proto
    remove(graph.value_info, lambda each: each.type.tensor_type.elem_type in (_HALF, 0))
    if not scope.parent:
        return
    for declared, value in zip(graph.output, scope.outputs, strict=True):
        declared.name = wide.get(value, declared.name)
    given = (each for each in graph.input if scope.values[each.name] not in wide)
    for declared in (*given, *graph.output):
        if declared.type.tensor_type.elem_type == _HALF:
            declared.type.tensor_type.elem_type = _FLOAT


def _widened(half: Value, name: str) -> NodeProto:
    """A well-known number gets its digits back, so that the passes recognize its formula."""
    stored = half.constant
    if not (stored and stored.size == 1 and (meant := _MEANT.get(stored.evaluate().item()))):
        return _cast(half.name, name, _FLOAT)
    number = numpy_helper.from_array(np.full(stored.shape, meant, np.float32))
    return helper.make_node("Constant", [], [name], value=number)


def _cast(source: str, result: str, to: int) -> NodeProto:
    return helper.make_node("Cast", [source], [result], to=to)
