"""One graph with its functions and entry points, analysed."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence

from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef

from annc_opt.formats.tensorflow.analysis import metagraph, objects
from annc_opt.formats.tensorflow.analysis.constants import Blocked, Handle, Value, sources_of
from annc_opt.formats.tensorflow.analysis.dataflow import Analysis, reachable, uses
from annc_opt.formats.tensorflow.analysis.graph import (
    ASSIGN_OPS,
    CALL_KINDS,
    VARIABLE_OPS,
    Frame,
    GraphError,
    Linked,
    Output,
    Role,
    ancestors,
    descendants,
    parse_function,
    parse_graph,
    tensor_name,
)
from annc_opt.formats.tensorflow.analysis.operations import numeric_dtype
from annc_opt.formats.tensorflow.io.checkpoint import Checkpoint
from annc_opt.ir.constant import Shape, Slot, Source

_MAX_RESTORE_NESTING = 8


class Variables:
    """The checkpoint's tensors as sources. All of a model's graphs share them."""

    def __init__(self, checkpoint: Checkpoint | None) -> None:
        self.checkpoint = checkpoint
        self.sources: dict[Slot, Source] = {}

    def source(self, slot: Slot, name: str) -> Source | None:
        if self.checkpoint is None:
            return None
        dtype = numeric_dtype(self.checkpoint.dtype(slot).as_datatype_enum)
        if dtype is None:
            return None
        if self.checkpoint.shape(slot) == self.checkpoint.shape(Slot(slot.key)):
            slot = Slot(slot.key)  # TensorFlow 2 restores a sharded variable as one whole part
        if slot not in self.sources:
            read = functools.partial(self.checkpoint.read, slot)
            self.sources[slot] = Source(name, self.checkpoint.shape(slot), dtype, read, slot)
        return self.sources[slot]


class Program:
    """One analysed MetaGraphDef. A frozen graph is held as one with no signatures and no saver."""

    def __init__(self, meta: MetaGraphDef, variables: Variables) -> None:
        self.meta = meta
        self.library = {each.signature.name: each for each in meta.graph_def.library.function}
        self.main = parse_graph(meta.graph_def.node)
        self.named = {node.name: node for node in self.main.nodes}
        self._variables = variables
        self._slots = self._restored_slots()
        fed = self._assign_roles()
        self._fetched = [(each.node.name, each.position) for each in self.main.exit.inputs]
        analysis = Analysis(self.library, self._stored, fed)
        analysis.run(self.main)
        # What each object that a function captures holds, and the functions that callers reach.
        self.captures = self._captures()
        self.entries = {
            name: analysis.frame(name, [self.captures.get(number) for number in bound])
            for name, bound in objects.entry_points(meta).items()
        }
        for frame in self.entries.values():
            frame.is_entry = True
        self.find_frames()
        for source, reason in self._obstacles(fed):
            source.obstacle = source.obstacle or reason

    def find_frames(self) -> None:
        """List the frames that can run. An edit that removes a loop leaves fewer of them."""
        self.frames = reachable([self.main, *self.entries.values()])

    def nodes(self, names: Iterable[str]) -> list[Linked]:
        """The main graph's nodes for these names of nodes or tensors, where they exist."""
        return [each.node for each in self._outputs(names)]

    def taken_names(self) -> Iterator[str]:
        """The names that nodes and variables already have."""
        yield from self.named
        yield from (name.decode(errors="replace") for _, name in self._slots)

    def moved_tensors(self) -> dict[tuple[str, int], str]:
        """The new name of each tensor of a signature that an edit has moved."""
        return {
            before: f"{now.node.name}:{now.position}"
            for before, now in zip(self._fetched, self.main.exit.inputs, strict=True)
            if before != (now.node.name, now.position)
        }

    def _outputs(self, names: Iterable[str]) -> list[Output]:
        parsed = map(tensor_name, names)
        return [Output(self.named[name], at) for name, at in parsed if name in self.named]

    def _assign_roles(self) -> set[Linked]:
        """Mark each node as serving, saver or idle, and return those that callers feed."""
        meta, main = self.meta, self.main
        inputs = self._outputs(metagraph.signature_names(meta, "inputs"))
        outputs = self._outputs(metagraph.signature_names(meta, "outputs"))
        saver = ancestors(self.nodes(metagraph.saver_names(meta)))
        if not outputs:
            outputs = self._sinks(saver)
        main.exit.inputs = outputs + inputs
        main.exit.controls = self.nodes(metagraph.startup_names(meta))
        serving = ancestors([main.exit])
        for node in main.nodes:
            if node not in serving and meta.HasField("saver_def"):
                node.role = Role.SAVER if node in saver else Role.IDLE
        return {each.node for each in inputs}

    def _sinks(self, saver: set[Linked]) -> list[Output]:
        """The outputs that nothing reads, which callers fetch by name if there is no signature."""
        consumers = self.main.consumers()
        initializers = [each.initializer_name for each in metagraph.variable_defs(self.meta)]
        upkeep = self.nodes(initializers)
        upkeep += [n for n in saver if n.op in ("RestoreV2", "SaveV2", "VarIsInitializedOp")]
        ignored = descendants(upkeep, consumers) | saver
        # Freezing leaves an Exit for each weight that a loop carries.
        return [
            Output(node, position)
            for node in self.main.nodes
            if node not in ignored and node.op != "Exit" and not consumers[node]
            for position in range(len(node.attr("T").list.type) if node.op == "IdentityN" else 1)
        ]

    def _restored_slots(self) -> dict[tuple[bytes, bytes], Slot]:
        """The place in the checkpoint from which the restore op reads each variable."""
        slots: dict[tuple[bytes, bytes], Slot] = {}
        needed = ancestors(self.nodes([self.meta.saver_def.restore_op_name]))
        nodes = [node for node in self.main.nodes if node in needed]
        for variable, slot in _restores(nodes, {}, self.library, _MAX_RESTORE_NESTING):
            slots.setdefault(_resource(variable), slot)
        return slots

    def _stored(self, frame: Frame, node: Linked) -> Sequence[Value]:
        if node.op == "RestoreV2":
            slots = listed_slots(node) if node.role is Role.SAVER else []
            sources = map(self._source, slots)
            return [source.value if source else None for source in sources]
        slot = None if frame.function else self._slots.get(_resource(node))
        source = slot and self._variables.source(slot, node.name)
        if not source:
            return [Blocked(f"its variable {node.name} has no saved value; freeze or export it")]
        if source.dtype != numeric_dtype(node.attr("dtype").type):
            raise GraphError(f"the variable {node.name!r} has another type in the checkpoint")
        if not _may_hold(node, source.shape):
            raise GraphError(f"the variable {node.name!r} has another shape in the checkpoint")
        return [Handle(source, is_reference=node.op != "VarHandleOp")]

    def _source(self, slot: Slot) -> Source | None:
        return self._variables.source(slot, self._names.get(slot, slot.key))

    @functools.cached_property
    def _names(self) -> dict[Slot, str]:
        return {slot: name.decode(errors="replace") for (_, name), slot in self._slots.items()}

    def _captures(self) -> dict[int, Value]:
        captures: dict[int, Value] = {}
        nodes = self.meta.object_graph_def.nodes
        for number, slot in objects.variable_slots(self.meta, self._variables.checkpoint).items():
            source = self._variables.source(slot, nodes[number].variable.name or slot.key)
            captures[number] = Handle(source) if source else None
        for number, saved in enumerate(nodes):
            if saved.HasField("constant") and saved.constant.operation in self.named:
                captures[number] = self.named[saved.constant.operation].values.get(0)
        return captures

    def _obstacles(self, fed: set[Linked]) -> Iterator[tuple[Source, str]]:
        for use in uses(self.frames):
            who = f"{use.node.name} ({use.node.op})" if use.node else "a caller"
            for source in use.value.sources if use.may_write else ():
                yield source, f"its weight {source.name} can be assigned by {who}"

        # These reach a variable by its name, behind the back of the analysis.
        inner = (proto for function in self.library.values() for proto in function.node_def)
        named = [node for node in self.main.nodes if node in fed and node.op in VARIABLE_OPS]
        named += [Linked(proto) for proto in inner if proto.op in VARIABLE_OPS]
        restored = {name: self._source(slot) for name, slot in self._slots.items()}
        for node in named:
            if variable := restored.get(_resource(node)):
                yield variable, f"its weight {variable.name} can be reached through {node.name}"

        if self.meta.object_graph_def.nodes:
            captured = {each for value in self.captures.values() for each in sources_of(value)}
            for variable in restored.values():
                if variable and variable not in captured:
                    yield (
                        variable,
                        f"its weight {variable.name} is restored by code of the model's own",
                    )

        nodes = [node for frame in self.frames for node in frame.nodes]
        if any(node.op == "SymbolicGradient" and node.callees for node in nodes):
            for value in (value for node in nodes for value in node.values.values()):
                for source in sources_of(value):
                    yield source, "the graph takes gradients of its functions while it runs"


def listed_slots(node: Linked) -> list[Slot]:
    """The checkpoint slots that a SaveV2 writes or a RestoreV2 reads, if they are constants."""
    lists = [each.node for each in node.inputs[1:3] if each.node.op == "Const"]
    count = len(node.attr("dtypes").list.type)
    texts = [_strings(each, count) for each in lists]
    if len(texts) != 2 or any(len(each) != count for each in texts):
        return []
    return [Slot(key, part) for key, part in zip(*texts, strict=True)]


def _strings(const: Linked, count: int) -> list[str]:
    """Read `count` strings from a Const node, which repeats its last one if it lists too few."""
    texts = [each.decode(errors="replace") for each in const.attr("value").tensor.string_val] or [
        ""
    ]
    return texts + texts[-1:] * (count - len(texts))


def _may_hold(variable: Linked, shape: Shape) -> bool:
    """Whether a variable can have this shape. Old graphs declare an unknown shape as a scalar's."""
    declared = [dim.size for dim in variable.attr("shape").shape.dim]
    pairs = zip(declared, shape, strict=False)
    return not declared or (len(declared) == len(shape) and all(a in (-1, b) for a, b in pairs))


def _resource(variable: Linked) -> tuple[bytes, bytes]:
    """The container and the shared name, which together identify a variable."""
    return variable.attr("container").s, variable.attr("shared_name").s or variable.name.encode()


def _restores(
    nodes: Sequence[Linked],
    arguments: Mapping[Linked, Output],
    library: Mapping[str, FunctionDef],
    depth: int,
) -> Iterator[tuple[Linked, Slot]]:
    """Each variable that these nodes, or their callees, assign straight from the checkpoint."""

    def origin(output: Output) -> Output:
        while output.node.op == "Identity" and output.node.inputs:
            output = output.node.inputs[0]
        return arguments.get(output.node, output)

    slots = functools.cache(listed_slots)
    for node in nodes:
        if node.op in ASSIGN_OPS and len(node.inputs) == 2:
            variable, value = map(origin, node.inputs)
            listed = slots(value.node) if value.node.op == "RestoreV2" else []
            if variable.node.op in VARIABLE_OPS and value.position < len(listed):
                yield variable.node, listed[value.position]
        elif (
            node.op in CALL_KINDS and depth and (function := library.get(node.attr("f").func.name))
        ):
            callee = parse_function(function, library)
            passed = dict(zip(callee.parameters, map(origin, node.inputs), strict=False))
            yield from _restores(callee.nodes, passed, library, depth - 1)
