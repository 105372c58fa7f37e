"""Makes the host fail if a program overrides a tensor whose values we have built into another.

ONNX Runtime's AddInitializer ignores a name that the model lacks, or that it has folded away. So
each such name stays in the file as an empty placeholder, and one Concat reads them all. A real
tensor in a placeholder's place has the wrong type or rank, which fails that node on every run.

    first = RandomUniform()     # not a constant, so the Concat is never folded
    unused = Concat(first, fc.weight, bn.scale)

The guard is added as a model is written and removed as it is read, so no other code sees it.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping

from onnx import GraphProto, ModelProto, TensorProto, helper

from annc_opt.formats.onnx.io.protos import (
    all_graphs,
    all_nodes,
    defined_names,
    node_names,
    remove,
    rename_reads,
    value_names,
)

# The host quotes the name of the node that fails. _kpgemm_hooks/initializers.py looks for it too.
GUARD = "annc-opt packed or folded an overridden weight: optimize with --exclude to keep it"
# Concat compares ranks only among inputs that are not empty, so the first input has one value.
_FIRST_SHAPE, _EMPTY_SHAPE = (1, 1, 1, 1, 1), (0, 1, 1, 1, 1)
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
        TensorProto(name=name, data_type=TensorProto.DOUBLE, dims=_EMPTY_SHAPE) for name in guarded
    )
    first, unused = taken.fresh("annc/first"), taken.fresh("annc/unused")
    maker = node_names(model).fresh(first)
    graph.node.append(
        helper.make_node(
            "RandomUniform", [], [first], maker, shape=_FIRST_SHAPE, dtype=TensorProto.DOUBLE
        )
    )
    graph.node.append(helper.make_node("Concat", [first, *guarded], [unused], GUARD, axis=0))


def remove_guard(model: ModelProto) -> set[str]:
    """Undo `add_guard`, and return the names that it was given."""
    graph = model.graph
    guard = next((node for node in graph.node if node.name == GUARD and node.input), None)
    if guard is None:
        return set()
    first, *guarded = guard.input
    names = set(guarded)
    remove(graph.node, lambda node: node.name == GUARD or first in node.output)
    remove(graph.initializer, lambda tensor: tensor.name in names)
    remove(graph.value_info, lambda declared: declared.name in names)
    defined = set(defined_names(graph))
    _rename(graph, {name + _KEPT: name for name in names - defined if name + _KEPT in defined})
    return names


def _rename(graph: GraphProto, new: Mapping[str, str]) -> None:
    if not new:
        return
    rename_reads(graph, new)
    for node in graph.node:
        node.output[:] = [new.get(name, name) for name in node.output]
    for named in (*graph.initializer, *graph.value_info):
        named.name = new.get(named.name, named.name)
