"""Works out from KPGEMM's trace which of a model's tagged ops have run."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

from annc_opt.findings import Tagged
from annc_opt.trace import TracedCall
from kpgemm.shared.ops import matmul

# A call in the trace, with the signature that made it.
Traced = tuple[str, TracedCall]
# A product's layout, k and n. Other kinds of op have none.
_Size = tuple[str, int, int] | None

_LONGEST_NAME = 2000  # the trace cuts a name to this many bytes


def not_run(tagged: Sequence[Tagged], trace: Iterable[Traced], is_tensorflow: bool) -> list[str]:
    """Name the ops that the trace does not prove to have run on some data."""
    by_node = defaultdict(list)
    for op in tagged:
        by_node[_node_name(op, is_tensorflow)].append(op)
    seen: dict[str | None, set[tuple[str, str, _Size]]] = defaultdict(set)
    for signature, call in trace:
        if call.m and call.n:
            size = call.layout, call.k, call.n
            seen[_find_node(call, by_node)].add((signature, call.name, size))

    missing = [op for node, ops in by_node.items() for op in _unproved(ops, seen[node])]
    # A host renames the nodes of some functions and branches as it inlines them.
    missing = [op for op in missing if not _size(op)] + _outnumbered(missing, seen[None])
    names = {op.name for op in missing}
    if is_tensorflow:
        ran = [op for op in tagged if op.name not in names]
        names -= _copies(missing, ran)
    return [op.name for op in tagged if op.name in names]


def _node_name(op: Tagged, is_tensorflow: bool) -> str:
    """Spell an op's name as the trace does."""
    name = op.within or op.name
    if is_tensorflow:  # the report numbers the nodes of one name in different functions
        return name.partition("#")[0]
    printable = re.sub(r"[\x00-\x1f\x7f]", "?", name)
    return printable.encode()[:_LONGEST_NAME].decode(errors="replace")


def _find_node(call: TracedCall, nodes: Mapping[str, object]) -> str | None:
    return next((name for name in node_names(call) if name in nodes), None)


def node_names(call: TracedCall) -> list[str]:
    """The names that the tagged node behind a call may have, the longest first.

    TensorFlow puts the names of the callers in front of an inlined node's own. XLA reports a node
    inside the op's function, so there the name goes on as well.
    """
    if call.host == "onnxruntime":
        return [call.name]
    parts = call.name.split("/")
    end = len(parts) - (call.host == "xla")
    return ["/".join(parts[start:end]) for start in range(end)]


def _unproved(ops: Sequence[Tagged], seen: Collection[tuple[str, str, _Size]]) -> list[Tagged]:
    """Pick those of the ops with one node name that the calls under that name do not prove."""
    if _uses(ops) == 1:
        return [] if seen else list(ops)
    sized = [op for op in ops if _size(op)]
    others = [op for op in ops if not _size(op)]
    paths = {(signature, name) for signature, name, _ in seen}
    return _outnumbered(sized, seen) + (others if len(paths) < _uses(others) else [])


def _outnumbered(ops: Iterable[Tagged], seen: Collection[tuple[str, str, _Size]]) -> list[Tagged]:
    """Where names do not tell products apart, each needs a distinct call of its size."""
    by_size = defaultdict(list)
    for op in ops:
        if size := _size(op):
            by_size[size].append(op)
    calls = Counter(size for _, _, size in seen)
    return [op for size, group in by_size.items() if calls[size] < _uses(group) for op in group]


def _uses(ops: Sequence[Tagged]) -> int:
    """Count each op once for each weight that it is called with. A chain's layers run together."""
    uses = {(op.op, w) for op in ops if not op.within for w in op.weights or (op.name,)}
    return len(uses) + len({op.within for op in ops if op.within})


def _copies(missing: Iterable[Tagged], ran: Iterable[Tagged]) -> set[str]:
    """Name the ops that repeat one which ran: the same op, on the same weights.

    TensorFlow saves a layer once for each time that it was traced, and no signature runs most of
    those copies. An op without weights is known as a copy by its name.
    """
    paths = defaultdict(list)
    for op in ran:
        paths[op.op, op.weights].append(f"/{_node_name(op, is_tensorflow=True)}")

    def is_copy(op: Tagged) -> bool:
        own = f"/{_node_name(op, is_tensorflow=True)}"
        others = paths[op.op, op.weights]
        return any(op.weights or own.endswith(path) or path.endswith(own) for path in others)

    return {op.name for op in missing if is_copy(op)}


def _size(op: Tagged) -> _Size:
    if not isinstance(op.op, matmul.Op):
        return None
    return op.op.format.layout, op.op.format.k, op.op.format.n
