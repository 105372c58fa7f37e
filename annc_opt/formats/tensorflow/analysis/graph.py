"""Graphs as linked nodes. A function has one Frame for each set of constants it is called with."""

from __future__ import annotations

import enum
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from graphlib import CycleError
from typing import NamedTuple

from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.framework.node_def_pb2 import NodeDef

from annc_opt.formats.tensorflow.analysis.constants import Handle, Value
from annc_opt.ir.constant import Constant
from annc_opt.ir.walks import ordered, reached

# TensorFlow 1's loops and branches. Each also has a form whose name starts with "Ref".
FLOW_OPS = frozenset({"Enter", "Exit", "Merge", "NextIteration", "Switch", "_SwitchN"})
VARIABLE_OPS = frozenset({"VarHandleOp", "Variable", "VariableV2"})
ASSIGN_OPS = frozenset({"Assign", "AssignVariableOp"})
PERMUTED = "ANNC's own tool has already permuted its weights; start from the original model"

_ABSENT = AttrValue()


class GraphError(Exception):
    """A graph that cannot be used. The model adds its file's name to the message."""


class Role(enum.Enum):
    SERVING = enum.auto()
    SAVER = enum.auto()  # runs only to save or restore variables
    IDLE = enum.auto()  # no signature needs it, like the training ops of a TensorFlow 1 graph


class CallKind(NamedTuple):
    """How an op hands its inputs to its functions, and the attributes that list their types."""

    functions: tuple[str, ...]
    first_argument: int = 0
    input_types: str = "Tin"
    output_types: str = "Tout"


PLAIN = CallKind(("f",))
_IF = CallKind(("then_branch", "else_branch"), 1)
_CASE = CallKind(("branches",), 1)
LOOP = CallKind(("body", "cond"), 0, "T", "T")
DIRECT = CallKind((), 0, "", "")  # the op's name is the function's
CALL_KINDS = {
    **dict.fromkeys(("PartitionedCall", "StatefulPartitionedCall"), PLAIN),
    **dict.fromkeys(("If", "StatelessIf"), _IF),
    **dict.fromkeys(("Case", "StatelessCase"), _CASE),
    **dict.fromkeys(("While", "StatelessWhile"), LOOP),
}


class Output(NamedTuple):
    node: Linked
    position: int = 0
    port: str = ""  # inside a function, the name of the op's output that `position` counts within

    @property
    def value(self) -> Value:
        return self.node.values.get(self.position)

    @property
    def operand(self) -> Value:
        """The value that an ordinary op reads here: a reference variable gives its content."""
        value = self.value
        return value.source.value if isinstance(value, Handle) and value.is_reference else value

    @property
    def constant(self) -> Constant | None:
        """The value, if nothing can change it."""
        value = self.operand
        return value if isinstance(value, Constant) and not value.obstacle else None


class Linked:
    """An op, linked to its inputs.

    Frames share `proto`, so call `edit` to change it. The name and inputs in it are ignored.
    """

    __slots__ = ("callees", "controls", "inputs", "kind", "name", "op", "proto", "role", "values")

    def __init__(self, proto: NodeDef, inputs: Iterable[Output] = ()) -> None:
        self.proto = proto
        self.name: str = proto.name
        self.op: str = proto.op
        self.inputs = list(inputs)
        self.controls: list[Linked] = []
        self.role = Role.SERVING
        self.values: dict[int, Value] = {}
        self.callees: dict[str, Frame] = {}  # by the function's name
        self.kind: CallKind | None = None  # None where the callees' arguments are not understood

    def __repr__(self) -> str:
        return f"<{self.op} {self.name}>"

    @property
    def flow_op(self) -> str | None:
        op = self.op.removeprefix("Ref")
        return op if op in FLOW_OPS else None

    @property
    def predecessors(self) -> list[Linked]:
        return [each.node for each in self.inputs] + self.controls

    def attr(self, name: str) -> AttrValue:
        return attr(self.proto, name)

    def edit(self) -> NodeDef:
        shared, self.proto = self.proto, NodeDef()
        self.proto.CopyFrom(shared)
        return self.proto


@dataclass(eq=False)
class Frame:
    # None for the main graph. It has the signature and attributes, but neither body nor results.
    function: FunctionDef | None
    nodes: list[Linked]
    # Its inputs are the results, or the tensors that signatures name; its controls must run.
    exit: Linked
    parameters: list[Linked] = field(default_factory=list)
    device: str = ""  # an accelerator that a caller placed the whole frame on
    is_entry: bool = False  # called from outside the model
    height: int = 0  # of the calls below it
    added: set[Linked] = field(default_factory=set)  # their names yield to those already there

    @property
    def name(self) -> str:
        """The function's name, or an empty one for the main graph."""
        return self.function.signature.name if self.function else ""

    @cached_property
    def has_flow_ops(self) -> bool:
        return any(node.flow_op for node in self.nodes)

    def consumers(self) -> defaultdict[Linked, list[Linked]]:
        """For each node, the nodes that read it or wait for it, once for each edge."""
        consumers = defaultdict(list)
        for node in (*self.nodes, self.exit):
            for predecessor in node.predecessors:
                consumers[predecessor].append(node)
        return consumers

    def substitute(self, replacements: Mapping[Output, Output]) -> None:
        """Whoever reads one of these outputs, or waits for its node, gets the replacement."""
        moved = {old.node: new.node for old, new in replacements.items()}
        for node in (*self.nodes, self.exit):
            node.inputs = [replacements.get(each, each) for each in node.inputs]
            node.controls = [moved.get(each, each) for each in node.controls]


def attr(proto: NodeDef | FunctionDef, name: str) -> AttrValue:
    """Read an attribute, or an empty one. Indexing the proto would add it."""
    return proto.attr.get(name, _ABSENT)


def function_names(proto: NodeDef, keys: Iterable[str] | None = None) -> Iterator[str]:
    """The functions that a node names in these attributes, or in any if `keys` is None."""
    for key in sorted(proto.attr) if keys is None else keys:
        value = attr(proto, key)
        if value.HasField("func"):
            yield value.func.name
        for function in value.list.func:
            yield function.name


def tensor_name(text: str) -> tuple[str, int]:
    """The node and the output that a name such as "dense/MatMul:0" means."""
    name, _, position = text.removeprefix("^").partition(":")
    return name, int(position) if position.isdecimal() else 0


def parse_graph(protos: Sequence[NodeDef]) -> Frame:
    nodes = [Linked(proto) for proto in protos]
    _link(nodes, _by_name(nodes), {})
    return Frame(None, _in_order(nodes), Linked(NodeDef()), is_entry=True)


def parse_function(function: FunctionDef, library: Mapping[str, FunctionDef]) -> Frame:
    signature = function.signature
    parameters = [_parameter(function, at) for at in range(len(signature.input_arg))]
    nodes = [Linked(proto) for proto in function.node_def]
    results = [function.ret.get(arg.name, "") for arg in signature.output_arg]
    effects = [f"^{function.control_ret.get(name, '')}" for name in signature.control_output]
    end = Linked(NodeDef(name=signature.name, input=results + effects))
    _link([*nodes, end], _by_name(parameters + nodes), library)
    header = FunctionDef(
        signature=signature,
        attr=function.attr,
        arg_attr=function.arg_attr,
        resource_arg_unique_id=function.resource_arg_unique_id,
    )
    return Frame(header, _in_order(nodes), end, parameters)


def ancestors(roots: Iterable[Linked]) -> set[Linked]:
    """These nodes and all that they need."""
    return set(reached(roots, lambda node: node.predecessors))


def descendants(
    roots: Iterable[Linked], consumers: Mapping[Linked, Sequence[Linked]]
) -> set[Linked]:
    """These nodes and all that need them."""
    return set(reached(roots, lambda node: consumers.get(node, ())))


def is_back_edge(predecessor: Linked, node: Linked) -> bool:
    return predecessor.op.endswith("NextIteration") and node.flow_op == "Merge"


def _parameter(function: FunctionDef, position: int) -> Linked:
    arg = function.signature.input_arg[position]
    noted = function.arg_attr[position].attr if position in function.arg_attr else {}
    return Linked(NodeDef(name=arg.name, op="_Arg", attr={**noted, "T": AttrValue(type=arg.type)}))


def _by_name(nodes: Sequence[Linked]) -> dict[str, Linked]:
    named: dict[str, Linked] = {}
    for node in nodes:
        if named.setdefault(node.name, node) is not node:
            raise GraphError(f"two nodes are named {node.name!r}")
    return named


def _link(
    nodes: Sequence[Linked], named: Mapping[str, Linked], library: Mapping[str, FunctionDef]
) -> None:
    for node in nodes:
        for text in node.proto.input:
            name, *rest = text.removeprefix("^").split(":")
            if name not in named:
                raise GraphError(f"{node.name!r} needs the node {name!r}, which does not exist")
            producer = named[name]
            if text.startswith("^"):
                node.controls.append(producer)
                continue
            position = int(rest.pop()) if rest and rest[-1].isdecimal() else 0
            port = "".join(rest)
            if producer.op in library:
                ports = [arg.name for arg in library[producer.op].signature.output_arg]
                position += ports.index(port) if port in ports else 0
            node.inputs.append(Output(producer, position, port))


def _in_order(nodes: Sequence[Linked]) -> list[Linked]:
    """Each node after its predecessors, and otherwise in the given order."""

    def needs(node: Linked) -> list[Linked]:
        return [e for e in node.predecessors if e.op != "_Arg" and not is_back_edge(e, node)]

    try:
        return ordered(nodes, needs)
    except CycleError as error:
        raise GraphError(f"the graph has a cycle through {error.args[0].name!r}") from None
