"""Keeps ONNX Runtime from taking two free axes to be equally long because they share a name.

before:  x of shape (?, ?, 32), read as it is
after:   Reshape(x, Shape(x)), declared with a name of its own for each axis

The host never checks such axes, but it plans to reuse one tensor's memory for another whose shape
has the same names, and fails if the second is larger. Whether an original escapes that depends on
the order of its nodes, which we change. The inputs keep their names, since programs read those.
"""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

from onnx import ModelProto, ValueInfoProto, helper

from annc_opt.formats.onnx.analysis.index import Index
from annc_opt.formats.onnx.io.protos import (
    all_graphs,
    assign,
    nested_graphs,
    node_names,
    rename_reads,
    value_names,
)
from annc_opt.ir import View, ops
from annc_opt.ir.symbolic import sizes
from annc_opt.ir.symbolic.inference import Inference
from annc_opt.ir.symbolic.known import Known
from annc_opt.ir.walks import reached

Axis = tuple[str, int]  # an input's name, and a position in its shape


def to_be_parted(index: Index, view: View) -> dict[Axis, str]:
    """A new name for each axis that has the name of an earlier one, but may have another size.

    Axes keep a shared name if the graph needs them equal, or if it broadcasts one against the
    other and the name is no mere placeholder. That covers the usual "batch" and "sequence".
    """
    namesakes: dict[str, list[Axis]] = defaultdict(list)
    for declared in index.model.graph.input:
        if index.main.values[declared.name].readers:
            for position, axis in enumerate(declared.type.tensor_type.shape.dim):
                namesakes[axis.dim_param].append((declared.name, position))
    shared = {name: axes for name, axes in namesakes.items() if name and len(axes) > 1}
    if not shared:
        return {}
    known = Inference(view).of(index.main)
    broadcast_with, at_risk = _broadcast_pairs(index, known), _sizes_of_activations(index, known)
    renamed = {}
    for name, axes in shared.items():
        repeats = max(Counter(value for value, _ in axes).values())
        is_placeholder = repeats > 1 or not any(map(str.isalpha, name))
        groups: dict[sizes.Size, int] = {}
        for value, position in axes:
            x = index.main.values[value]
            size = known.shape(x)[position] if known.has_shape(x) else None
            if size is None or size not in at_risk:
                continue
            if size not in groups:
                alike = [size] if is_placeholder else reached([size], broadcast_with.__getitem__)
                groups.update(dict.fromkeys(alike, len(groups)))
            if groups[size]:
                renamed[value, position] = f"{name}#{groups[size]}"
    return renamed


def part(model: ModelProto, renamed: Mapping[Axis, str]) -> None:
    if not renamed:
        return
    graph, values, nodes = model.graph, value_names(model), node_names(model)
    inputs = {declared.name: declared for declared in graph.input}
    doubtful = {inputs[name].type.tensor_type.shape.dim[at].dim_param for name, at in renamed}
    for declared in _inner_declarations(model):
        for axis in declared.type.tensor_type.shape.dim:
            if axis.dim_param in doubtful:
                axis.Clear()
    copies = {name: values.fresh(f"{name}/parted") for name in dict(renamed.keys())}
    rename_reads(graph, copies)
    added = []
    for name, copy in copies.items():
        shape = values.fresh(f"{name}/shape")
        added.append(helper.make_node("Shape", [name], [shape], nodes.fresh(shape)))
        added.append(helper.make_node("Reshape", [name, shape], [copy], nodes.fresh(copy)))
        declared = graph.value_info.add(name=copy, type=inputs[name].type)
        for position, axis in enumerate(declared.type.tensor_type.shape.dim):
            if new_name := renamed.get((name, position)):
                axis.dim_param = new_name
    assign(graph.node, [*added, *graph.node])


def _sizes_of_activations(index: Index, known: Known) -> set[sizes.Size]:
    """The sizes of the floats that ops compute on. A cache that is only extended is not one."""
    nodes = (node for node in index.nodes if not node.is_a(ops.Concat, ops.ShapeOf))
    read = (op.parts if (op := node.means(ops.CachingAttention)) else node.inputs for node in nodes)
    values = {value for inputs in read for value in inputs if value and known.has_shape(value)}
    floats = (value for value in values if str(known.dtype(value)).startswith("float"))
    return {size for value in floats for size in known.shape(value)}


def _broadcast_pairs(index: Index, known: Known) -> Mapping[sizes.Size, list[sizes.Size]]:
    """For each unknown size, those that it meets where the graph broadcasts."""
    values = (value for value in index.main.values.values() if known.has_shape(value))
    found = {size for value in values for size in known.recorded_shape(value) or ()}
    meetings = [*known.equations.covers]
    meetings += [
        (sizes.of(atom), 1)
        for size in found
        for atom in sizes.atoms(size)
        if isinstance(atom, sizes.Broadcast)
    ]
    pairs = defaultdict(list)
    for meeting in meetings:
        inside = (atom for size in meeting for atom in sizes.atoms(size))
        unknowns = (sizes.of(atom) for atom in inside if isinstance(atom, sizes.FreeSize))
        for a, b in itertools.pairwise(map(known.equations.simplify, unknowns)):
            pairs[a].append(b)
            pairs[b].append(a)
    return pairs


def _inner_declarations(model: ModelProto) -> Iterator[ValueInfoProto]:
    for graph in all_graphs(model.graph):
        yield from graph.value_info
    for graph in nested_graphs(model.graph.node):
        yield from (*graph.input, *graph.output)
