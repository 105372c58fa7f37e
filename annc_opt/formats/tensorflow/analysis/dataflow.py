"""The one analysis: where each value comes from, and who reads or may write each weight.

It runs a graph on what is known before the model runs, and follows every call. Whatever it does
not understand gives an unknown value and counts as a use of its inputs.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.python.framework import op_def_registry

from annc_opt.formats.tensorflow.analysis import operations
from annc_opt.formats.tensorflow.analysis.constants import Blocked, Handle, Value, sources_of
from annc_opt.formats.tensorflow.analysis.graph import (
    ASSIGN_OPS,
    CALL_KINDS,
    DIRECT,
    LOOP,
    VARIABLE_OPS,
    Frame,
    GraphError,
    Linked,
    Output,
    Role,
    function_names,
    is_back_edge,
    parse_function,
)
from annc_opt.formats.tensorflow.ops.call import read_call
from annc_opt.ir.constant import Constant
from annc_opt.ir.walks import reached
from kpgemm.shared.ops import TaggedOp

MAX_NESTING = 64
MAX_STEPS = 2_000_000

_ACCELERATOR = re.compile(r"(?:^|[/:_])(GPU|TPU)(?:$|[/:_])", re.IGNORECASE)
_HANDLE_READERS = frozenset(
    {
        "DisableCopyOnRead",
        "ReadVariableOp",
        "ResourceGather",
        "ResourceGatherNd",
        "VarIsInitializedOp",
        "VariableShape",
        "_ReadVariablesOp",
    }
)
_REFERENCE_READERS = frozenset({"IsVariableInitialized"})
_CHOSEN = Blocked("its weight is chosen while the model runs")


class Use(NamedTuple):
    """A place where a weight is needed as it is stored."""

    value: Constant | Handle
    node: Linked | None  # None where the model returns it

    @property
    def may_write(self) -> bool:
        op = self.node.op if self.node else ""
        if isinstance(self.value, Constant):
            return op.startswith("Inplace")
        if not self.value.is_reference:
            return op not in _HANDLE_READERS
        if self.node is None or self.node.callees or op in _REFERENCE_READERS:
            return False
        definition = op_def_registry.get(op)
        return definition is None or any(arg.is_ref for arg in definition.input_arg)


class Analysis:
    """Fills in the values and callees of one graph's nodes.

    `stored` gives the outputs of a variable's node or of a RestoreV2. Callers feed the nodes `fed`.
    """

    def __init__(
        self,
        library: Mapping[str, FunctionDef],
        stored: Callable[[Frame, Linked], Sequence[Value]],
        fed: Collection[Linked],
    ) -> None:
        self._library = library
        self._stored = stored
        self._fed = fed
        self._frames: dict[tuple[object, ...], Frame] = {}
        self._constants: dict[tuple[str, str], Value] = {}
        self._calling: list[str] = []
        self._steps = 0

    def run(self, frame: Frame) -> None:
        """Work out the value of each node in a frame.

        It assumes that loops change nothing, then repeats without the values that one does.
        """
        varying = {
            each.node
            for node in frame.nodes
            for each in node.inputs
            if each.node.flow_op == "Merge" and (each.position or each.port == "value_index")
        }
        merges = [node for node in frame.nodes if node.op == "Merge"]
        while True:
            self._steps += len(frame.nodes)
            if self._steps > MAX_STEPS:
                raise GraphError(
                    f"the graph has over {MAX_STEPS:,} nodes once its calls and loops are followed"
                )
            for node in frame.nodes:
                values = () if node in varying else self._outputs(frame, node)
                if node in self._fed:
                    reason = f"callers can override its weight through {node.name}"
                    values = [each and Blocked(reason) for each in values]
                node.values = {at: each for at, each in enumerate(values) if each}
            changing = {
                node
                for node in merges
                if isinstance(value := node.values.get(0), Constant | Handle)
                and any(each.operand != value for each in node.inputs)
            }
            if not changing:
                return
            varying |= changing

    def frame(
        self, name: str, arguments: Sequence[Value], caller: Linked | None = None, device: str = ""
    ) -> Frame:
        """Analyse a function whose last arguments have these values, or reuse an earlier frame."""
        role = caller.role if caller else Role.SERVING
        if name not in self._library:
            raise GraphError(f"the function {name!r} is missing from the graph's library")
        function = self._library[name]
        unknown = len(function.signature.input_arg) - len(arguments)
        if unknown < 0:
            raise GraphError(f"the function {name!r} is given too many arguments")
        arguments = [None] * unknown + list(arguments)
        # A loop's body returns what it is given, so it cannot share a frame with a plain call.
        key = (name, role, device, bool(caller and caller.kind is LOOP), *arguments)
        if key not in self._frames:
            if name in self._calling:
                raise GraphError(f"the graph has a cycle: the function {name!r} calls itself")
            self._limit_nesting(1)
            frame = parse_function(function, self._library)
            frame.device = device
            for parameter, argument in zip(frame.parameters, arguments, strict=True):
                parameter.values = {0: argument} if argument else {}
            for node in frame.nodes:
                node.role = role
            self._calling.append(name)
            self.run(frame)
            self._calling.pop()
            self._frames[key] = frame
        self._limit_nesting(self._frames[key].height + 1)
        return self._frames[key]

    def _limit_nesting(self, below: int) -> None:
        if len(self._calling) + below > MAX_NESTING:
            raise GraphError(f"functions are nested more than {MAX_NESTING} deep")

    def _outputs(self, frame: Frame, node: Linked) -> Sequence[Value]:
        if node.op == "Const":
            key = frame.name, node.name
            if key not in self._constants:
                self._constants[key] = operations.stored_constant(node)
            return [self._constants[key]]
        if node.op in VARIABLE_OPS or node.op == "RestoreV2":
            return self._stored(frame, node)
        if node.role is Role.IDLE or tagged_op(node):
            return ()
        if node.op == "Merge":
            entering = (each for each in node.inputs if not is_back_edge(each.node, node))
            return [_common([each.operand for each in entering])]
        names = [node.op] if node.op in self._library else list(function_names(node.proto))
        if not names:
            return operations.evaluate(node)
        results = self._call(frame, node, names)
        frame.height = max(frame.height, *(each.height + 1 for each in node.callees.values()))
        return results

    def _call(self, caller: Frame, node: Linked, names: Sequence[str]) -> Sequence[Value]:
        def enter(arguments: Sequence[Value]) -> None:
            device = accelerator(caller, node)
            node.callees = {name: self.frame(name, arguments, node, device) for name in names}

        node.kind = kind = (
            CALL_KINDS.get(node.op, DIRECT) if self._understands(node, names) else None
        )
        if kind is None:
            enter(())
            return ()
        arguments = [each.operand for each in node.inputs[kind.first_argument :]]
        while True:
            enter(arguments)
            results = [[each.operand for each in f.exit.inputs] for f in returning(node)]
            if kind is not LOOP:
                return [_common(choices) for choices in zip(*results, strict=True)]
            kept = [
                old if old == new else None for old, new in zip(arguments, *results, strict=True)
            ]
            if kept == arguments:
                return kept
            arguments = kept

    def _understands(self, node: Linked, names: Sequence[str]) -> bool:
        """Whether the op hands its inputs to functions one for one, and returns their results."""
        kind = DIRECT if node.op in self._library else CALL_KINDS.get(node.op)
        if kind is None or not all(name in self._library for name in names):
            return False
        signatures = [self._library[name].signature for name in names]
        count = len(node.inputs) - kind.first_argument
        if any(each.attr or len(each.input_arg) != count for each in signatures):
            return False
        if kind is not DIRECT and set(function_names(node.proto, kind.functions)) != set(names):
            return False
        if kind is LOOP:
            body = self._library.get(node.attr("body").func.name)
            return (
                len(set(names)) == 2
                and body is not None
                and len(body.signature.output_arg) == count
            )
        return len({len(each.output_arg) for each in signatures}) == 1


def tagged_op(node: Linked) -> TaggedOp | None:
    try:
        return read_call(node.proto) if node.op == "PartitionedCall" else None
    except ValueError as error:
        raise GraphError(f"{node.name!r}: {error}") from error


def accelerator(frame: Frame, node: Linked) -> str:
    """Return "GPU" or "TPU" if the node is placed on one, and otherwise ""."""
    if "_tpu_replicate" in node.proto.attr:
        return "TPU"
    if not node.proto.device:
        return frame.device
    match = _ACCELERATOR.search(node.proto.device)
    return match[1].upper() if match else frame.device


def returning(call: Linked) -> list[Frame]:
    """The callees whose results are the call's outputs."""
    if call.kind is LOOP:
        return [call.callees[call.attr("body").func.name]]
    return list(call.callees.values()) if call.kind else []


def reachable(entries: Iterable[Frame]) -> list[Frame]:
    """These frames and all that they call, callers first."""
    return reached(entries, lambda frame: (f for n in frame.nodes for f in n.callees.values()))


def uses(frames: Iterable[Frame]) -> Iterator[Use]:
    """Every place where a weight goes that the analysis does not follow."""
    for frame in frames:
        ends: list[tuple[Output, Linked | None]] = [
            (each, node)
            for node in frame.nodes
            if node.role is not Role.IDLE
            for each in _ends(node)
        ]
        if frame.is_entry:
            ends += [(each, None) for each in frame.exit.inputs]
        for end, node in ends:
            value = end.value
            if isinstance(value, Constant | Handle) and value.sources:
                yield Use(value, node)


def _ends(node: Linked) -> list[Output]:
    """The node's inputs, and its callees' results, that it does not simply pass on."""
    if node.callees:
        return _ends_at_call(node)
    if node.role is Role.SAVER and _only_saves_or_restores(node):
        return []
    if node.op == "IdentityN":
        return [each for at, each in enumerate(node.inputs) if not sources_of(node.values.get(at))]
    if not sources_of(node.values.get(0)):
        return node.inputs
    return node.inputs[1:] if node.flow_op in ("Switch", "_SwitchN") else []


def _ends_at_call(node: Linked) -> list[Output]:
    first = node.kind.first_argument if node.kind else len(node.inputs)
    ends = node.inputs[:first]
    for callee in node.callees.values():
        passed = zip(node.inputs[first:], callee.parameters, strict=False)
        ends += [each for each, parameter in passed if each.operand != parameter.values.get(0)]
        outputs = node.values if callee in returning(node) else {}
        results = enumerate(callee.exit.inputs)
        ends += [each for at, each in results if each.operand != outputs.get(at)]
    return ends


def _only_saves_or_restores(node: Linked) -> bool:
    values = [each.value for each in node.inputs]
    if node.op in ASSIGN_OPS and len(values) == 2:
        return isinstance(values[0], Handle) and values[0].source.value == values[1]
    return node.op in ("SaveV2", "DisableCopyOnRead")


def _common(choices: Sequence[Value]) -> Value:
    if choices and all(each == choices[0] for each in choices):
        return choices[0]
    return _CHOSEN if choices and all(map(sources_of, choices)) else None
