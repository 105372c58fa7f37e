"""Makes the host fail if a program overrides a tensor whose values we have built into another.

ONNX Runtime's AddInitializer ignores a name that the model lacks, or that it has folded away. So
each such name stays in the file as an empty bool placeholder, and one guard node reads them all:

    unused = kpgemm.guard.Guard(fc.weight, bn.scale)

Our library checks them once, as the session starts. Without it the guard's body runs, and a real
tensor in a placeholder's place fails its Concat.

The guard is added as a model is written and removed as it is read, so no other code sees it.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping

from onnx import FunctionProto, GraphProto, ModelProto, TensorProto, helper

from annc_opt.formats.onnx.io.protos import (
    all_graphs,
    remove,
    value_names,
    versions,
)

_DOMAIN = "kpgemm.guard"
# The host quotes the name of a node that fails.
_ADVICE = "annc-opt packed or folded an overridden weight: optimize with --exclude to keep it"
# In 1.22 and earlier, Concat ends the process if an empty input has fewer axes than the override.
_EMPTY = (0,) * 5
_KEPT = ":kept"


def add_guard(model: ModelProto, names: Collection[str]) -> None:
    """A tensor that nodes still read gives up its name, or an override would reach only those."""
    graph, taken = model.graph, value_names(model)
    guarded = sorted(set(names) - _ends(graph))
    if not guarded:
        return
    _rename(graph, {name: taken.fresh(name + _KEPT) for name in guarded})
    graph.initializer.extend(
        helper.make_tensor(name, TensorProto.BOOL, _EMPTY, []) for name in guarded
    )
    graph.node.append(
        helper.make_node("Guard", guarded, [taken.fresh("annc/Guard")], domain=_DOMAIN)
    )
    model.functions.append(_body(len(guarded), versions(model.opset_import).get("", 1)))
    model.opset_import.add(domain=_DOMAIN, version=1)


def remove_guard(model: ModelProto) -> set[str]:
    """Undo `add_guard`, and return the names that it was given."""
    graph = model.graph
    names = {name for node in graph.node if node.domain == _DOMAIN for name in node.input}
    if not names:
        return names
    for field in (graph.node, model.functions, model.opset_import):
        remove(field, lambda each: each.domain == _DOMAIN)
    remove(graph.initializer, lambda tensor: tensor.name in names)
    remove(graph.value_info, lambda declared: declared.name in names)
    kept = {name + _KEPT for name in names} - _ends(graph)
    _rename(graph, {name: name.removesuffix(_KEPT) for name in kept})
    return names


def _body(count: int, opset: int) -> FunctionProto:
    """The host never folds a Dropout, so the Concat stays too."""
    inputs = [f"x{position}" for position in range(count)]
    empty = helper.make_tensor("", TensorProto.FLOAT, _EMPTY, [])
    nodes = [
        helper.make_node("Constant", [], ["empty"], value=empty),
        helper.make_node("Dropout", ["empty"], ["dropped", "mask"], "Dropout"),
        helper.make_node("Cast", ["mask"], ["bools"], "Cast", to=TensorProto.BOOL),  # for opset 9
        helper.make_node("Concat", ["bools", *inputs], ["joined"], _ADVICE, axis=0),
    ]
    return helper.make_function(
        _DOMAIN, "Guard", inputs, ["joined"], nodes, [helper.make_opsetid("", opset)]
    )


def _ends(main: GraphProto) -> set[str]:
    """The names of inputs and outputs, which cannot change."""
    return {value.name for graph in all_graphs(main) for value in (*graph.input, *graph.output)}


def _rename(main: GraphProto, new: Mapping[str, str]) -> None:
    for graph in all_graphs(main):
        for names in (each for node in graph.node for each in (node.input, node.output)):
            if not new.keys().isdisjoint(names):
                names[:] = [new.get(name, name) for name in names]
        for tensor in (*graph.initializer, *(each.values for each in graph.sparse_initializer)):
            tensor.name = new.get(tensor.name, tensor.name)
        remove(graph.value_info, lambda declared: declared.name in new)
