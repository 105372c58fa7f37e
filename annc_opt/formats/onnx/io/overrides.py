"""Makes the host fail if a program overrides a tensor whose values we have built into another.

ONNX Runtime's AddInitializer ignores a name that the model lacks, or that it has folded away. So
each such name stays in the file as an empty bool placeholder, and one Concat reads them all. A real
tensor in a placeholder's place has the wrong type, which fails that node on every run.

    _, mask = Dropout(empty)       # the host never folds a Dropout, so the Concat stays too
    unused = Concat(mask, fc.weight, bn.scale)

The guard is added as a model is written and removed as it is read, so no other code sees it.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper

from annc_opt.formats.onnx.io.protos import (
    all_graphs,
    all_nodes,
    defined_names,
    remove,
    rename_reads,
    value_names,
    versions,
)

# It starts the name of each of the guard's nodes, which the host quotes when one fails.
# _kpgemm_hooks/initializers.py looks for it too.
GUARD = "annc-opt packed or folded an overridden weight: optimize with --exclude to keep it"
_FIRST_BOOL_MASK_OPSET = 10
# In 1.22 and earlier, Concat ends the process if an empty input has fewer axes than the override.
_EMPTY = (0,) * 5
_KEPT = ":kept"


def widened_names(model: ModelProto) -> set[str]:
    """The float16 tensors that a Cast reads. The host folds it, and so would ignore an override."""
    cast = {node.input[0] for node in all_nodes(model.graph.node) if node.op_type == "Cast"}
    halves = (each for each in model.graph.initializer if each.data_type == TensorProto.FLOAT16)
    return cast.intersection(each.name for each in halves)


def add_guard(model: ModelProto, names: Collection[str]) -> None:
    """A tensor that nodes still read gives up its name, or an override would reach only those."""
    graph, graphs = model.graph, all_graphs(model.graph)
    taken = value_names(model)
    # These names cannot change, and a subgraph may not reuse a name of the main graph.
    fixed = {value.name for each in graphs for value in (*each.input, *each.output)}
    fixed.update(name for inner in graphs[1:] for name in defined_names(inner))
    guarded = sorted(set(names) - fixed)
    if not guarded:
        return
    defined = set(defined_names(graph))
    _rename(graph, {name: taken.fresh(name + _KEPT) for name in guarded if name in defined})
    graph.initializer.extend(
        helper.make_tensor(name, TensorProto.BOOL, _EMPTY, []) for name in guarded
    )

    def add(op_type: str, inputs: list[str], outputs: int = 1, **attributes: Any) -> str:
        results = [taken.fresh(f"annc/{op_type}") for _ in range(outputs)]
        name = f"{GUARD} ({op_type})"
        graph.node.append(helper.make_node(op_type, inputs, results, name, **attributes))
        return results[-1]

    empty = add("Constant", [], value=helper.make_tensor("", TensorProto.FLOAT, _EMPTY, []))
    mask = add("Dropout", [empty], outputs=2)
    if versions(model.opset_import).get("", 0) < _FIRST_BOOL_MASK_OPSET:
        mask = add("Cast", [mask], to=TensorProto.BOOL)
    add("Concat", [mask, *guarded], axis=0)


def remove_guard(model: ModelProto) -> set[str]:
    """Undo `add_guard`, and return the names that it was given."""
    graph = model.graph
    names = {name for node in filter(_is_guard, graph.node) for name in node.input[1:]}
    if not names:
        return names
    remove(graph.node, _is_guard)
    remove(graph.initializer, lambda tensor: tensor.name in names)
    remove(graph.value_info, lambda declared: declared.name in names)
    defined = set(defined_names(graph))
    _rename(graph, {name + _KEPT: name for name in names - defined if name + _KEPT in defined})
    return names


def _is_guard(node: NodeProto) -> bool:
    return node.name.startswith(GUARD)


def _rename(graph: GraphProto, new: Mapping[str, str]) -> None:
    if not new:
        return
    rename_reads(graph, new)
    for node in graph.node:
        node.output[:] = [new.get(name, name) for name in node.output]
    for tensor in graph.initializer:
        tensor.name = new.get(tensor.name, tensor.name)
    remove(graph.value_info, lambda declared: declared.name in new)
