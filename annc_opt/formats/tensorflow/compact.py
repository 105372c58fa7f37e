"""A smaller spelling of tagged calls, for a model whose tags would outweigh its weights.

TensorFlow inlines the functions that this adds, so the graph that runs stays the same.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef

from annc_opt.formats.tensorflow import body
from annc_opt.formats.tensorflow.call import (
    call_nodes,
    function_name,
    input_types,
    is_barrier,
    read_call,
)
from annc_opt.formats.tensorflow.definition import DIGEST_NAME, Body, call_attrs
from annc_opt.formats.tensorflow.graph import attr, function_names, tensor_name
from annc_opt.formats.tensorflow.origin import ORIGIN_ATTR
from annc_opt.names import Names
from kpgemm._op import Op

# What a call holds beyond its op.
_OWN_ATTRS = ("f", ORIGIN_ATTR)
_EMPTY_ATTRS = ("config", "executor_type")


def share_bodies(graph: GraphDef) -> None:
    """Let ops that differ only in their sizes share their stock ops, if that takes less room."""
    calls = [
        (node, op)
        for nodes, _ in _node_lists(graph)
        for node in nodes
        if (op := _op_of(node)) and attr(node, "f").func.name == function_name(op)
    ]
    general = functools.cache(body.general_functions)
    thin = {
        op: body.thin_function(op, general(body.sizeless(op))[0]) for op in {o for _, o in calls}
    }
    added = _by_name([*thin.values(), *(f for op in thin for f in general(body.sizeless(op)))])
    library = _by_name(graph.library.function)
    outdated = {function_name(op) for op in thin} & library.keys()
    if _size(added[name] for name in added.keys() - library) >= _size(map(library.get, outdated)):
        return
    for node, op in calls:
        node.attr["f"].func.name = thin[op].signature.name
    for nodes, _ in _node_lists(graph):
        outdated -= {name for node in nodes for name in (node.op, *function_names(node))}
    _remove(graph.library.function, outdated, lambda function: function.signature.name)
    _add(graph, added)


def share_calls(graph: GraphDef) -> None:
    """Replace each call and its barriers with one node, which calls an alias of them all."""
    aliases: dict[tuple[object, ...], FunctionDef] = {}
    for nodes, function in _node_lists(graph):
        if function and DIGEST_NAME.search(function.signature.name):
            continue  # or an alias that `expand` could not take away would come to call itself
        spare, gone = _spare_barriers(nodes, function), set[str]()
        has_loops = any(node.op.endswith("Enter") for node in nodes)
        for node in nodes:
            if not (op := _op_of(node)):
                continue
            data = list(map(_producer, _data_inputs(node)))
            if not all(name in spare for name in data):
                continue
            key = op, node.device, attr(node, "f").func.name, attr(node, ORIGIN_ATTR).s
            if key not in aliases:
                aliases[key] = _alias(node, op)
            inputs = [spare[name].input[0] for name in data]
            controls = list(map(_producer, node.input[len(data) :]))
            pivots = [
                name for name in controls if name in spare and spare[name].input == inputs[:1]
            ]
            gone.update(data, pivots)
            if has_loops:  # in the pivot's place, until Grappler has inlined the alias
                controls.append(_producer(inputs[0]))
            inputs += dict.fromkeys(f"^{name}" for name in controls if name not in pivots)
            attrs = call_attrs(aliases[key])
            node.CopyFrom(NodeDef(name=node.name, op=node.op, input=inputs, attr=attrs))
        _remove(nodes, gone, lambda node: node.name)
    _add(graph, _by_name(aliases.values()))


def expand(graph: GraphDef) -> None:
    """Undo `share_calls`, also in a model that TensorFlow has saved again."""
    aliases = {
        function.signature.name: found
        for function in graph.library.function
        if DIGEST_NAME.search(function.signature.name) and (found := _aliased_call(function))
    }
    for nodes, function in _node_lists(graph) if aliases else ():
        names = Names(node.name for node in nodes)
        for node in list(nodes):
            if _is_plain_call(node) and (found := aliases.get(attr(node, "f").func.name)):
                nodes.extend(_spell_out(node, *found, names, in_function=bool(function)))


def _alias(original: NodeDef, op: Op) -> FunctionDef:
    """A function that does what this call and its barriers do."""
    types = {role[0]: code for role, code in input_types(op).items()}
    *barriers, call = call_nodes("call", op, list(types), in_function=True)
    alias = Body(terse=True)
    *inputs, pivot = (alias.add(each.op, *each.input, **each.attr) for each in barriers)
    _copy_own_attrs(original, call)
    attrs = {key: value for key, value in call.attr.items() if key not in _EMPTY_ATTRS}
    y = alias.add(call.op, *inputs, f"^{_producer(pivot)}", **attrs)
    alias.nodes[-1].device = original.device
    return alias.define(types, y)


def _aliased_call(function: FunctionDef) -> tuple[NodeDef, Op] | None:
    """The tagged call to which the function hands its arguments, if that is all that it does."""
    copies = {n.name: _producer(n.input[0]) for n in function.node_def if is_barrier(n) and n.input}
    calls = [node for node in function.node_def if node.name not in copies]
    if len(calls) != 1 or not (op := _op_of(call := calls[0])):
        return None
    passed = [copies.get(name) for name in map(_producer, _data_inputs(call))]
    arguments = [arg.name for arg in function.signature.input_arg]
    results = list(map(_producer, function.ret.values()))
    return (call, op) if (passed, results) == (arguments, [call.name]) else None


def _spell_out(
    node: NodeDef, inner: NodeDef, op: Op, names: Names, in_function: bool
) -> list[NodeDef]:
    """Turn the call of an alias into the tagged call `inner`, and return its barriers."""
    data = _data_inputs(node)
    if len(data) != len(input_types(op)):
        return []
    *barriers, call = call_nodes(node.name, op, data, in_function=in_function, device=inner.device)
    for at, barrier in enumerate(barriers):
        wanted, barrier.name = barrier.name, names.fresh(barrier.name)
        call.input[at] = call.input[at].replace(wanted, barrier.name, 1)
    call.input.extend(text for text in node.input[len(data) :] if text != f"^{_producer(data[0])}")
    _copy_own_attrs(inner, call)
    node.CopyFrom(call)
    return barriers


def _is_plain_call(node: NodeDef) -> bool:
    """Taking a gradient gives a call more outputs."""
    return node.op == "PartitionedCall" and len(attr(node, "Tout").list.type) == 1


def _op_of(node: NodeDef) -> Op | None:
    """Of a sound tagged call; the analysis reports the others."""
    with suppress(ValueError):
        return read_call(node) if _is_plain_call(node) else None
    return None


def _spare_barriers(nodes: Iterable[NodeDef], function: FunctionDef | None) -> dict[str, NodeDef]:
    """Those that wait for nothing, and that only one node uses."""
    texts = [text for node in nodes for text in node.input]
    if function:
        texts += [*function.ret.values(), *function.control_ret.values()]
    uses = Counter(map(_producer, texts))
    return {n.name: n for n in nodes if is_barrier(n) and len(n.input) == uses[n.name] == 1}


def _copy_own_attrs(source: NodeDef, target: NodeDef) -> None:
    for key in _OWN_ATTRS:
        if key in source.attr:
            target.attr[key].CopyFrom(source.attr[key])


def _data_inputs(node: NodeDef) -> list[str]:
    return [text for text in node.input if not text.startswith("^")]


def _producer(text: str) -> str:
    return tensor_name(text)[0]


def _node_lists(graph: GraphDef) -> Iterator[tuple[Any, FunctionDef | None]]:
    yield graph.node, None
    for function in graph.library.function:
        yield function.node_def, function


def _by_name(functions: Iterable[FunctionDef]) -> dict[str, FunctionDef]:
    return {function.signature.name: function for function in functions}


def _size(functions: Iterable[Any]) -> int:
    return sum(function.ByteSize() for function in functions)


def _add(graph: GraphDef, functions: Mapping[str, FunctionDef]) -> None:
    missing = functions.keys() - _by_name(graph.library.function)
    graph.library.function.extend(functions[name] for name in sorted(missing))


def _remove(field: Any, names: Collection[str], name_of: Callable[[Any], str]) -> None:
    """In place, since building the field anew would copy the weights in it."""
    if names:
        field.sort(key=lambda item: name_of(item) in names)
        del field[-len(names) :]


STEPS = (share_bodies, share_calls)
