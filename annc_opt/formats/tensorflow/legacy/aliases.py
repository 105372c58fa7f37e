"""Moves all the nodes that replace a product into an alias: a function that equal groups share.

TensorFlow inlines an alias, so the graph that runs stays the same.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import tensorflow as tf
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.python.framework import op_def_registry

from annc_opt.formats.tensorflow.analysis.dataflow import MAX_STEPS
from annc_opt.formats.tensorflow.analysis.graph import GraphError, attr
from annc_opt.formats.tensorflow.io.model_files import MAX_PROTO_BYTES
from annc_opt.formats.tensorflow.io.protos import (
    Scope,
    add_functions,
    library_of,
    producer,
    scopes,
    split_inputs,
)
from annc_opt.formats.tensorflow.ops.call import STEM, is_selected
from annc_opt.formats.tensorflow.ops.definition import DIGEST_NAME, Body, call_attrs

# From this many uses on, an alias of their own takes less room than one more input on each.
MANY_USES = 128

_SIDE_OPS = frozenset(
    {"ConcatV2", "Const", "Identity", "Reshape", "Shape", "StridedSlice", "Transpose"}
)
_ADDED_NAME = re.compile(rf"/{STEM}(_\w+)?$")
_MAX_GROUP = 64
# These describe one place in the graph, and stay with the group's last node.
_LOCAL_ATTRS = ("_output_shapes", "_class")
_EMPTY_ATTRS = ("config", "executor_type")


def share(graph: GraphDef) -> None:
    """Groups that differ only in their constants share an alias too, and pass those in."""
    editors = [_Editor(scope) for scope in scopes(graph) if not _is_ours(scope.function)]
    alike: dict[object, dict[object, list[_Group]]] = defaultdict(lambda: defaultdict(list))
    for group in (group for editor in editors for group in editor.groups()):
        alike[group.structure][*group.constants.values()].append(group)
    aliases = []
    for equal in alike.values():
        rare = [group for groups in equal.values() if len(groups) < MANY_USES for group in groups]
        common = [groups for groups in equal.values() if len(groups) >= MANY_USES]
        for first, *others in filter(None, (rare, *common)):
            passed = [
                at
                for at, value in first.constants.items()
                if any(other.constants[at] != value for other in others)
            ]
            aliases.append(alias := first.alias(passed))
            for group in (first, *others):
                group.editor.replace(group, alias, passed)
    for editor in editors:
        editor.finish()
    add_functions(graph, aliases)


def call_as_ops(graph: GraphDef) -> None:
    """The shortest call there is, for a main graph."""
    aliases = _aliases(graph)
    for node in graph.node:
        if (name := _callee(node)) in aliases:
            node.op = name
            for key in call_attrs(aliases[name]):
                node.attr.pop(key, None)


def inline(graph: GraphDef) -> None:
    """Undo `share` and `call_as_ops`, also in a model that TensorFlow has saved again."""
    aliases = _aliases(graph)
    calls = [
        (
            scope,
            [(node, aliases[name]) for node in scope.nodes if (name := _callee(node)) in aliases],
        )
        for scope in (scopes(graph) if aliases else ())
    ]
    uses = Counter(alias.signature.name for _, found in calls for _, alias in found)
    if (
        sum(count * len(aliases[name].node_def) for name, count in uses.items()) > MAX_STEPS
        or sum(count * aliases[name].ByteSize() for name, count in uses.items()) > MAX_PROTO_BYTES
    ):
        raise GraphError(f"its packed products expand to over {MAX_STEPS:,} nodes or 2 GB")
    for scope, found in calls:
        for node, alias in found:
            scope.nodes.extend(_spell_out(scope, node, alias))
        if found:
            scope.respell(node for node, _ in found)


class _Group:
    """A tagged call with the nodes around it. Only the last one has readers outside."""

    def __init__(self, editor: _Editor, nodes: Sequence[NodeDef]) -> None:
        self.editor = editor
        self.nodes = nodes
        self.inputs: dict[str, int] = {}  # each with its type
        self.controls: list[str] = []
        self.constants: dict[int, bytes] = {}  # by position
        self._positions = {node.name: at for at, node in enumerate(nodes)}
        self.structure = tuple(self._describe(at, node) for at, node in enumerate(nodes))

    def _describe(self, at: int, node: NodeDef) -> tuple[object, ...]:
        data, controls = split_inputs(node)
        self.controls += [text for text in controls if text[1:] not in self._positions]
        content = _bare(node).SerializeToString(deterministic=True)
        if node.op == "Const":
            self.constants[at] = content
            return (attr(node, "dtype").type,)
        for text, code in zip(data, _input_types(node), strict=True):
            if producer(text) not in self._positions:
                self.inputs.setdefault(text, code)
        arguments = {text: f"a{number}" for number, text in enumerate(self.inputs)}
        return content, *(arguments.get(t, self._positions.get(producer(t))) for t in node.input)

    def alias(self, passed: Sequence[int]) -> FunctionDef:
        """Its arguments are the group's inputs, then the constants at the positions `passed`."""
        outside = {text: f"a{number}" for number, text in enumerate(self.inputs)}
        types = dict(zip(outside.values(), self.inputs.values(), strict=True))
        inside, body = dict[str, str](), Body(terse=True)
        for at, node in enumerate(self.nodes):
            if at in passed:
                inside[node.name], types[f"c{at}"] = f"c{at}", attr(node, "dtype").type
                continue
            data, controls = ([], []) if node.op == "Const" else split_inputs(node)
            inputs = [outside.get(text) or inside[producer(text)] for text in data]
            inputs += [f"^{producer(inside[text[1:]])}" for text in controls if text[1:] in inside]
            inside[node.name] = body.add(node.op, *inputs, **_bare(node).attr)
            body.nodes[-1].device = node.device
        return body.define(types, inside[self.nodes[-1].name])


class _Editor:
    """Of one scope."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._constants: dict[tuple[object, ...], NodeDef] = {}
        self._calls: list[NodeDef] = []
        self._gone: set[str] = set()

    def groups(self) -> Iterator[_Group]:
        scope = self._scope
        added = {n.name: n for n in scope.nodes if _ADDED_NAME.search(n.name) and _can_move(n)}
        uses = Counter(scope.references()) if added else Counter()

        def visit(node: NodeDef, found: dict[str, NodeDef], depth: int) -> None:
            for name in map(producer, node.input if depth < _MAX_GROUP else ()):
                if name in added and name not in found:
                    visit(added[name], found, depth + 1)
            found[node.name] = node

        for last in scope.nodes if added else ():
            if last.name not in added and _can_move(last) and _gives_floats(last):
                visit(last, found := dict[str, NodeDef](), 0)
                nodes = list(found.values())
                inner = Counter(producer(text) for node in nodes for text in node.input)
                if _is_group(nodes) and all(uses[n.name] == inner[n.name] for n in nodes[:-1]):
                    yield _Group(self, nodes)

    def replace(self, group: _Group, alias: FunctionDef, passed: Sequence[int]) -> None:
        *inner, last = group.nodes
        # It takes the pivot's place, until Grappler has inlined the alias.
        anchor = [f"^{producer(next(iter(group.inputs)))}"] if self._scope.has_loops else []
        constants = [self._constant(group, at, anchor) for at in passed]
        inputs = [*group.inputs, *constants, *dict.fromkeys((*group.controls, *anchor))]
        attrs = call_attrs(alias) | {
            key: last.attr[key] for key in _LOCAL_ATTRS if key in last.attr
        }
        last.CopyFrom(NodeDef(name=last.name, op="PartitionedCall", input=inputs, attr=attrs))
        self._calls.append(last)
        self._gone.update(node.name for node in inner)

    def finish(self) -> None:
        if self._calls:
            self._scope.respell(self._calls)
            self._scope.remove(self._gone)
            self._scope.nodes.extend(self._constants.values())

    def _constant(self, group: _Group, at: int, anchor: Sequence[str]) -> str:
        key = group.constants[at], *anchor
        if key not in self._constants:
            node = _bare(group.nodes[at])
            node.name = self._scope.names.fresh(f"k{len(self._constants)}")
            node.input.extend(anchor)
            self._constants[key] = node
        return self._scope.output(self._constants[key])


def _spell_out(scope: Scope, call: NodeDef, alias: FunctionDef) -> list[NodeDef]:
    """Turn `call` into the alias's last node, and return the others."""
    data, controls = split_inputs(call)
    if len(data) != len(alias.signature.input_arg):
        raise GraphError(f"the packed product {call.name!r} has the wrong number of inputs")
    texts = {arg.name: text for arg, text in zip(alias.signature.input_arg, data, strict=True)}
    [result] = map(producer, alias.ret.values())
    nodes = {}
    for at, inner in enumerate(alias.node_def):
        node = nodes[inner.name] = _bare(inner)
        hint = f"{call.name}/{STEM}" if is_selected(inner) else f"{call.name}/{STEM}_{at}"
        node.name = call.name if inner.name == result else scope.names.fresh(hint)
        texts[inner.name] = scope.output(node)
    for inner in alias.node_def:
        sources, waited_for = (list(map(producer, part)) for part in split_inputs(inner))
        nodes[inner.name].input.extend(texts[name] for name in sources)
        nodes[inner.name].input.extend(f"^{producer(texts[name])}" for name in waited_for)
        if not nodes.keys() & sources:
            nodes[inner.name].input.extend(controls)
    last = nodes.pop(result)
    for key in () if is_selected(last) else call.attr.keys() & _LOCAL_ATTRS:
        last.attr[key].CopyFrom(call.attr[key])
    call.CopyFrom(last)
    return list(nodes.values())


def _aliases(graph: GraphDef) -> dict[str, FunctionDef]:
    return {name: function for name, function in library_of(graph).items() if _is_alias(function)}


def _is_alias(function: FunctionDef) -> bool:
    nodes = function.node_def
    if not (_is_ours(function) and _is_group(nodes) and all(map(_can_move, nodes))):
        return False
    names = {node.name for node in nodes}
    known = names | {arg.name for arg in function.signature.input_arg}
    return (
        len(known) == len(nodes) + len(function.signature.input_arg)
        and known.issuperset(Scope(nodes, function).references())
        and [producer(text) in names for text in function.ret.values()] == [True]
    )


def _is_ours(function: FunctionDef | None) -> bool:
    return bool(function and DIGEST_NAME.search(function.signature.name))


def _is_group(nodes: Sequence[NodeDef]) -> bool:
    return len(nodes) <= _MAX_GROUP and sum(map(is_selected, nodes)) == 1


def _can_move(node: NodeDef) -> bool:
    if node.op not in _SIDE_OPS and not is_selected(node):
        return False
    return len(split_inputs(node)[0]) == len(_input_types(node))


def _gives_floats(node: NodeDef) -> bool:
    return is_selected(node) or (node.op != "Shape" and attr(node, "T").type == tf.float32)


def _callee(node: NodeDef) -> str:
    """Taking a gradient gives a call more outputs."""
    is_call = node.op == "PartitionedCall" and len(attr(node, "Tout").list.type) == 1
    return str(attr(node, "f").func.name if is_call else node.op)


def _input_types(node: NodeDef) -> list[int]:
    """Each type attribute of these ops that has a default has int32."""
    types = []
    for arg in op_def_registry.get(node.op).input_arg:
        if arg.type_list_attr:
            types += attr(node, arg.type_list_attr).list.type
        else:
            count = min(attr(node, arg.number_attr).i, _MAX_GROUP) if arg.number_attr else 1
            types += [attr(node, arg.type_attr).type or tf.int32.as_datatype_enum] * count
    return types


def _bare(node: NodeDef) -> NodeDef:
    """What the node does, wherever it stands."""
    bare = NodeDef(op=node.op, device=node.device)
    for key, value in node.attr.items():
        if key not in _LOCAL_ATTRS and (key not in _EMPTY_ATTRS or value.s):
            bare.attr[key].CopyFrom(value)
    return bare
