"""One edited graph, and the changes to all that names its nodes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection

from google.protobuf.message import Message
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef

from annc_opt.formats.tensorflow.analysis import metagraph
from annc_opt.formats.tensorflow.analysis.constants import sources_of
from annc_opt.formats.tensorflow.analysis.graph import Linked, Output, Role
from annc_opt.formats.tensorflow.analysis.objects import Objects
from annc_opt.formats.tensorflow.analysis.program import Program
from annc_opt.formats.tensorflow.edit import saver
from annc_opt.formats.tensorflow.edit.emit import Emitter, called_functions
from annc_opt.formats.tensorflow.edit.supply import NewTensor, Supplier
from annc_opt.formats.tensorflow.edit.sweep import IdleRules
from annc_opt.formats.tensorflow.io.streaming import LargeConst
from annc_opt.ir.constant import Source


class FrameDraft:
    def __init__(self, program: Program, supplier: Supplier) -> None:
        self.program = program
        self.supplier = supplier
        self.objects: Objects | None = None
        self._constants: dict[int, Linked] = {}  # objects that stand for a new Const node
        self._described: list[tuple[Linked, Linked, Linked, Linked]] = []

    def bind_objects(self, objects: Objects, dropped: Collection[Source]) -> None:
        """Add an object for each new tensor, and make the entry points capture it."""
        self.objects = objects
        program = self.program
        objects.drop_custom_gradients()
        going = {
            number: source
            for number, value in program.captures.items()
            for source in sources_of(value)
            if source in dropped
        }
        vacant = {source: number for number, source in going.items()}
        numbers: dict[NewTensor, int] = {}

        def number_of(tensor: NewTensor, anchor: int) -> int:
            if tensor in numbers:
                return numbers[tensor]
            if tensor.slot:
                number = vacant.get(tensor.anchors[0]) if tensor.replaces else None
                number = objects.add_variable(tensor.name) if number is None else number
                objects.set_variable(number, tensor.slot, tensor.shape, tensor.dtype)
            else:
                number = objects.add_constant()
                origin = program.named[
                    program.meta.object_graph_def.nodes[anchor].constant.operation
                ]
                const = self.supplier.carry(program.main, Output(origin), tensor)
                self._constants[number] = const.node
            numbers[tensor] = number
            return number

        for number, value in program.captures.items():
            for source in sources_of(value):
                for tensor in self.supplier.heirs.get(source, ()):
                    if tensor.slot:
                        number_of(tensor, number)
        for name, frame in program.entries.items():
            bound = program.meta.object_graph_def.concrete_functions[name].bound_inputs
            added = self.supplier.parameters[frame]
            first = len(frame.parameters) - len(added) - len(bound)
            fresh = [number_of(tensor, bound[at - first]) for tensor, at, _ in added]
            bound[:] = [number for number in bound if number not in going] + fresh
        reused = going.keys() & numbers.values()
        objects.retire(going.keys() - reused, reused)

    def idle_rules(self, packed: Collection[Source]) -> IdleRules:
        program = self.program
        meta, main = program.meta, program.main
        listed = list(metagraph.variable_defs(meta))
        in_collections = set(program.nodes(each.variable_name for each in listed))
        for tensor, (variable, anchor) in self.supplier.variables.items():
            if anchor in in_collections:
                self._described.append((anchor, variable, *saver.describe(main, variable, tensor)))
        framed = {frame.name for frame in program.frames}
        stale = {
            node
            for node in main.nodes
            if node.role is Role.IDLE and framed & called_functions([node.proto], program.library)
        }
        named = [
            *metagraph.saver_names(meta),
            *metagraph.asset_names(meta),
            *(each.constant.operation for each in meta.object_graph_def.nodes),
        ]
        protected = {*program.nodes(named), *self._constants.values(), *main.exit.controls}
        initializers = program.nodes(each.initializer_name for each in listed)
        return IdleRules(packed, stale, {n for n in initializers if n.role is Role.IDLE}, protected)

    def write(
        self, meta: MetaGraphDef, functions: dict[str, FunctionDef], aside: list[LargeConst] | None
    ) -> None:
        program = self.program
        old = program.meta
        _copy_without(old, meta, "graph_def")
        _copy_without(old.graph_def, meta.graph_def, "node", "library", "debug_info")
        library = {**functions, **program.library}
        Emitter(self.supplier.contents, library, aside).write(program.frames, meta.graph_def)

        for number, node in self._constants.items():
            meta.object_graph_def.nodes[number].constant.operation = node.name
        written = {function.signature.name for function in meta.graph_def.library.function}
        for name in set(meta.meta_info_def.function_aliases) - written:
            del meta.meta_info_def.function_aliases[name]
        metagraph.rename_tensors(meta, program.moved_tensors())
        heirs = defaultdict(list)
        for anchor, *nodes in self._described:
            heirs[anchor.name].append(saver.variable_def(*nodes))
        present = set(program.main.nodes)
        replacing = {node.name for node in present - program.main.added}
        gone = {name for name, node in program.named.items() if node not in present} - replacing
        metagraph.update_collections(meta, gone, heirs)


def _copy_without(source: Message, target: Message, *names: str) -> None:
    """Copy all but the named fields, so that a graph's weights are never copied."""
    fields = {field.name: value for field, value in source.ListFields() if field.name not in names}
    target.MergeFrom(type(source)(**fields))
