"""Changes a model: replaces nodes, stores new tensors and drops those that nothing needs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef

from annc_opt.formats.tensorflow.analysis.dataflow import Use, uses
from annc_opt.formats.tensorflow.analysis.graph import Frame, Linked, Output
from annc_opt.formats.tensorflow.analysis.objects import Objects
from annc_opt.formats.tensorflow.analysis.program import Program, Variables
from annc_opt.formats.tensorflow.analysis.view import gradient_only_inputs
from annc_opt.formats.tensorflow.edit import saver, signatures
from annc_opt.formats.tensorflow.edit.builder import type_attr
from annc_opt.formats.tensorflow.edit.draft import FrameDraft
from annc_opt.formats.tensorflow.edit.emit import settle_names
from annc_opt.formats.tensorflow.edit.supply import NewTensor, Supplier, holders
from annc_opt.formats.tensorflow.edit.sweep import Sweeper
from annc_opt.formats.tensorflow.io.checkpoint import OBJECT_GRAPH, Entry
from annc_opt.formats.tensorflow.io.streaming import LargeConst
from annc_opt.ir.constant import Slot, Source
from annc_opt.names import Names


class _Wanted(NamedTuple):
    stand_in: Linked
    via: Output
    tensor: NewTensor


class Edit:
    """Collects the changes to a model's frames, until `finish` applies them.

    New tensors are computed only when the model is written.
    """

    def __init__(self, programs: Sequence[Program], variables: Variables) -> None:
        self._programs = programs
        self._variables = variables
        self._once_read = {
            each.node for frame in self._frames for node in frame.nodes for each in node.inputs
        }
        self._requests: dict[Frame, list[_Wanted]] = defaultdict(list)
        self._removed: dict[Frame, set[Linked]] = defaultdict(set)
        self._results: dict[Frame, dict[Output, Output]] = defaultdict(dict)
        self._drafts: list[FrameDraft] = []
        self._packed: set[Source] = set()
        self._dropped: set[Source] = set()
        self._tensors: list[NewTensor] = []
        self.functions: dict[str, FunctionDef] = {}  # for the new nodes to call
        self.function_names = Names(name for program in programs for name in program.library)
        self.kept: dict[Source, Use] = {}  # sources of new tensors, with what still needs each

    @property
    def _frames(self) -> list[Frame]:
        return [frame for program in self._programs for frame in program.frames]

    def request(self, frame: Frame, via: Output, tensor: NewTensor) -> Output:
        """Ask for a new tensor at the place in a frame where its anchor arrives, which is `via`."""
        stand_in = Linked(NodeDef(op="_Arg", attr={"T": type_attr(tensor.dtype)}))
        self._requests[frame].append(_Wanted(stand_in, via, tensor))
        return Output(stand_in)

    def replace(self, frame: Frame, old: Output, new: Output, takes_name: bool) -> None:
        """Give the consumers of an old output a new one, and perhaps the old node's name too."""
        if takes_name:
            new.node.name = old.node.name
            frame.added.remove(new.node)
        self._results[frame][old] = new

    def remove(self, frame: Frame, nodes: Iterable[Linked]) -> None:
        self._removed[frame].update(nodes)

    def finish(self) -> None:
        for frame, removed in self._removed.items():
            _drop_gradient_inputs(frame, removed)
            frame.nodes = [node for node in frame.nodes if node not in removed]
        for program in self._programs:
            program.find_frames()
        for frame, results in self._results.items():
            frame.substitute(results)
        requested = (each.tensor for requests in self._requests.values() for each in requests)
        self._tensors = list(dict.fromkeys(requested))
        self._decide_what_goes()
        heirs = defaultdict(list)
        for tensor in self._tensors:
            for anchor in () if tensor.twin else tensor.anchors:
                heirs[anchor].append(tensor)
        self._drafts = [self._apply(program, Supplier(dict(heirs))) for program in self._programs]

    def write_graphs(
        self, metas: Iterable[MetaGraphDef], aside: list[LargeConst] | None = None
    ) -> None:
        for draft, meta in zip(self._drafts, metas, strict=True):
            draft.write(meta, self.functions, aside)

    def checkpoint_entries(self) -> list[Entry] | None:
        """All that the new checkpoint holds; None if it is the old one."""
        checkpoint, sources = self._variables.checkpoint, self._variables.sources
        entries = [
            Entry(tensor.slot, tensor.nbytes, tensor.compute)
            for tensor in self._tensors
            if tensor.slot
        ]
        if checkpoint is None or not (entries or any(source.slot for source in self._dropped)):
            return None
        gone = self._dropped_keys()
        if objects := self._drafts[0].objects:
            tracked = objects.tracked.SerializeToString(deterministic=True)
            entries.append(Entry(OBJECT_GRAPH, 0, lambda: tracked))
            gone.add(OBJECT_GRAPH.key)
        entries += checkpoint.entries((k for k in checkpoint.keys if k not in gone), sources)
        return sorted(entries, key=lambda entry: entry.slot.key)

    def _decide_what_goes(self) -> None:
        self._packed = {source for tensor in self._tensors for source in tensor.made_from}
        for use in uses(self._frames):
            for source in self._packed.intersection(use.value.sources):
                self.kept.setdefault(source, use)
        twins = {tensor.twin for tensor in self._tensors}
        self._dropped = self._packed - self.kept.keys() - twins

        checkpoint = self._variables.checkpoint
        vacant = self._dropped_keys()
        keys = Names(checkpoint.keys if checkpoint else ())
        names = Names(name for program in self._programs for name in program.taken_names())
        for tensor in self._tensors:
            if tensor.twin or not tensor.is_variable:
                continue
            anchor = tensor.anchors[0]
            assert anchor.slot
            tensor.name = names.fresh(tensor.name)
            if anchor.slot.key in vacant:
                vacant.remove(anchor.slot.key)
                tensor.slot = Slot(anchor.slot.key)
                tensor.replaces = None if anchor.slot.part else anchor
            else:
                # The loader of object graphs parses keys, and wants this ending.
                _, *attribute = anchor.slot.key.partition("/.ATTRIBUTES/")
                tensor.slot = Slot(keys.fresh(tensor.name + "".join(attribute)))

    def _dropped_keys(self) -> set[str]:
        """The checkpoint keys to remove. A partitioned variable stays while a part is needed."""
        sources = self._variables.sources.items()
        needed = {slot.key for slot, source in sources if source not in self._dropped}
        return {slot.key for slot, _ in sources} - needed

    def _apply(self, program: Program, supplier: Supplier) -> FrameDraft:
        sweeper = Sweeper(self._dropped)
        supplier.thread(program.frames)
        for frame in program.frames:
            self._deliver(frame, supplier)
            saver.add_variables(frame, supplier)
            if frame.has_flow_ops:
                supplier.replace_gates(frame, sweeper.is_going)
        draft = FrameDraft(program, supplier)
        checkpoint = self._variables.checkpoint
        if checkpoint and program.meta.object_graph_def.nodes:
            draft.bind_objects(Objects(program.meta, checkpoint), self._dropped)
        idle_rules = draft.idle_rules(self._packed)
        for frame in program.frames:
            sweeper.sweep(frame, self._once_read, None if frame.function else idle_rules)
            settle_names(frame)
        return draft

    def _deliver(self, frame: Frame, supplier: Supplier) -> None:
        requests = self._requests.get(frame, [])
        if any(each.tensor.twin for each in requests):
            held = holders(frame)
            for _, _, tensor in requests:
                if tensor.twin:
                    supplier.lend(frame, tensor, held[tensor.twin])
        if requests:
            frame.substitute(
                {Output(node): supplier.carry(frame, via, tensor) for node, via, tensor in requests}
            )
            # The nodes just added may wait for ones that were replaced.
            frame.substitute(self._results[frame])


def _drop_gradient_inputs(frame: Frame, replaced: Collection[Linked]) -> None:
    consumers = frame.consumers()
    for node in frame.nodes:
        spare = gradient_only_inputs(node, consumers)
        if any(node.inputs[at].node in replaced for at in spare):
            signatures.keep_inputs(node, range(spare.start), "T")
            signatures.keep_outputs(node, range(spare.start), "")
            node.values = {at: each for at, each in node.values.items() if at < spare.start}
