"""Takes out of a frame what a rewrite has left with no purpose."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from tensorflow.core.framework.node_def_pb2 import NodeDef

from annc_opt.formats.tensorflow.analysis.constants import Handle, Value, sources_of
from annc_opt.formats.tensorflow.analysis.graph import (
    DIRECT,
    VARIABLE_OPS,
    Frame,
    Linked,
    Output,
    Role,
    descendants,
)
from annc_opt.formats.tensorflow.edit import saver, signatures
from annc_opt.ir.constant import Constant, Source


class Sweeper:
    """Removes stored tensors that nothing needs any more, and every node computed from them."""

    def __init__(self, dropped: Collection[Source]) -> None:
        self._dropped = dropped

    def is_dropped(self, value: Value) -> bool:
        return any(source in self._dropped for source in sources_of(value))

    def is_going(self, node: Linked) -> bool:
        """Whether to remove the node. A call, an IdentityN or a saver op may just be narrowed."""
        if node.role is Role.IDLE and not node.values:
            return False
        if node.op in ("IdentityN", "RestoreV2") and not node.callees:
            return all(self.is_dropped(node.values.get(at)) for at in range(_output_count(node)))
        if node.callees or node.op == "SaveV2":
            return False
        return any(map(self.is_dropped, (*node.values.values(), *(e.value for e in node.inputs))))

    def sweep(self, frame: Frame, once_read: set[Linked], idle_rules: IdleRules | None) -> None:
        """Clean one frame. Constants in `once_read` had consumers, and go if they now have none."""
        going = {node for node in (*frame.parameters, *frame.nodes) if self.is_going(node)}
        moved = {
            node: positions
            for node in list(frame.nodes)
            if node not in going and (positions := self._narrow(frame, node)) is not None
        }
        if frame.function:
            self._narrow_signature(frame, going)
        if idle_rules:
            going |= idle_rules.stranded(frame, going, moved)
        for node in (*frame.nodes, frame.exit):
            if node not in going:
                node.inputs = [_renumbered(each, moved) for each in node.inputs]
        for node, positions in moved.items():
            # Whoever fetches one of these by name must not silently get its neighbour.
            shifted = any(old != new and old not in node.values for old, new in positions.items())
            if shifted and frame.function is None and node.role is Role.SERVING:
                node.name += "/packed"
                frame.added.add(node)
        going |= _orphans(frame, going, once_read | frame.added, idle_rules)
        _remove(frame, going)

    def _narrow(self, frame: Frame, node: Linked) -> dict[int, int] | None:
        """Drop the inputs and outputs that carry removed tensors, and map old outputs to new."""
        if node.role is Role.IDLE:
            return None
        inputs = [at for at, each in enumerate(node.inputs) if not self.is_dropped(each.value)]
        lost = {at for at, value in node.values.items() if self.is_dropped(value)}
        if len(inputs) == len(node.inputs) and not lost:
            return None
        if node.op == "SaveV2":
            saver.keep_saved(frame, node, inputs)
            return None
        outputs = [at for at in range(_output_count(node)) if at not in lost]
        if node.op == "RestoreV2":
            saver.keep_restored(frame, node, outputs)
        else:
            kind = node.kind
            first, given, results = (
                (kind.first_argument, kind.input_types, kind.output_types)
                if kind
                else (0, "T", "T")
            )
            signatures.keep_inputs(node, inputs, given, first)
            signatures.keep_outputs(node, outputs, "" if results == given else results)
        return {old: new for new, old in enumerate(outputs)}

    def _narrow_signature(self, frame: Frame, going: Collection[Linked]) -> None:
        parameters = [at for at, node in enumerate(frame.parameters) if node not in going]
        if len(parameters) < len(frame.parameters):
            signatures.keep_parameters(frame, parameters)
        results = enumerate(frame.exit.inputs)
        signatures.keep_results(frame, [at for at, e in results if not self.is_dropped(e.value)])


@dataclass(frozen=True)
class IdleRules:
    """Decides which of a main graph's training-only nodes survive an edit.

    An idle node goes if it is `stale` or uses a `packed` variable, unless it is `protected`.
    """

    packed: Collection[Source]
    stale: set[Linked]
    initializers: Collection[Linked]
    protected: Collection[Linked]

    def stranded(
        self, frame: Frame, going: set[Linked], moved: Mapping[Linked, Mapping[int, int]]
    ) -> set[Linked]:
        """Find the training-only nodes that read a removed tensor.

        Variable initializers are kept as no-ops, because loaders look them up by name.
        """
        present = set(frame.nodes) - going

        def is_lost(output: Output) -> bool:
            value = output.value
            return (
                output.node not in present
                or output.position not in moved.get(output.node, (output.position,))
                or (isinstance(value, Handle) and value.source in self.packed)
            )

        idle = [node for node in frame.nodes if node.role is Role.IDLE]
        roots = self.stale | {node for node in idle if any(map(is_lost, node.inputs))}
        consumers = frame.consumers()
        for node in self.initializers:
            consumers[node] = [n for n in consumers[node] if node not in n.controls]
        stranded = descendants(roots, consumers)
        for node in stranded.intersection(self.initializers):
            node.proto, node.op = NodeDef(op="NoOp"), "NoOp"
            node.inputs, node.controls = [], []
        return stranded.difference(self.initializers)


def _output_count(node: Linked) -> int:
    if node.kind is DIRECT:
        return len(node.callees[node.op].exit.proto.input)  # which narrowing leaves as it was
    types = node.kind.output_types if node.kind else "T" if node.op == "IdentityN" else "dtypes"
    return len(node.attr(types).list.type)


def _renumbered(output: Output, moved: Mapping[Linked, Mapping[int, int]]) -> Output:
    if output.node not in moved:
        return output
    return output._replace(position=moved[output.node].get(output.position, 0))


def _orphans(
    frame: Frame, going: set[Linked], candidates: set[Linked], idle_rules: IdleRules | None
) -> set[Linked]:
    staying = [node for node in (*frame.nodes, frame.exit) if node not in going]
    readers = Counter(each.node for node in staying for each in node.inputs)
    # Here, waiting for a node can be what places another in a loop or a branch.
    if frame.has_flow_ops:
        readers.update(control for node in staying for control in node.controls)
    protected = idle_rules.protected if idle_rules else ()

    def is_orphan(node: Linked) -> bool:
        if readers[node] or node not in candidates or node in protected or node in going:
            return False
        if node.callees or node.op in ("_Arg", "IdentityN", "RestoreV2", *VARIABLE_OPS):
            return False
        return node.op == "Const" or isinstance(node.values.get(0), Constant | Handle)

    orphans = [node for node in frame.nodes if is_orphan(node)]
    for node in orphans:
        for each in node.inputs:
            readers[each.node] -= 1
            if is_orphan(each.node):
                orphans.append(each.node)
    return set(orphans)


def _remove(frame: Frame, going: set[Linked]) -> None:
    """Remove nodes. A node that waited for one of them inherits its control inputs."""
    frame.nodes = [node for node in frame.nodes if node not in going]
    present = {*frame.parameters, *frame.nodes}
    for node in (*frame.nodes, frame.exit):
        if not present.issuperset(node.controls):
            node.controls = _inherited(node.controls, present)


def _inherited(controls: Sequence[Linked], present: Collection[Linked]) -> list[Linked]:
    found = list(dict.fromkeys(controls))
    seen = set(found)
    for node in found:
        if node not in present and not node.flow_op:
            inputs = (e.node for e in node.inputs if e.node not in present or e.node.callees)
            fresh = [each for each in dict.fromkeys((*node.controls, *inputs)) if each not in seen]
            seen.update(fresh)
            found += fresh
    return [node for node in found if node in present]
