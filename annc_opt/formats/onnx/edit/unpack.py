"""Turns tagged calls back into stock ops on plain weights, and narrowed tables into float32."""

from __future__ import annotations

from collections import defaultdict

import numpy as np
from onnx import TensorProto, helper

from annc_opt import ir
from annc_opt.formats.onnx.analysis.index import Index, Node, Value
from annc_opt.formats.onnx.edit.editor import Editor
from annc_opt.formats.onnx.io.protos import Damage, remove
from annc_opt.formats.onnx.io.tensors import Store, element_named
from annc_opt.formats.onnx.ops import form, origins
from annc_opt.formats.onnx.ops.algebra import OnnxAlgebra
from annc_opt.ir import Constant, Shape, ops, tables
from annc_opt.ir.constant import FLOAT32
from kpgemm.shared import packing
from kpgemm.shared.format import Format

# Bounds the comparisons for a weight that was packed in very many pieces.
_MAX_CANDIDATES = 4
_MULTIPLYING = ("MatMul", "Conv", "ConvTranspose")


def unpack(index: Index, store: Store) -> int:
    """Returns the number of calls and narrowed tables that there were."""
    calls = [node for node in index.nodes if node.proto.domain == form.DOMAIN]
    narrowed = list(tables.narrowed(index.nodes))
    if not (calls or narrowed):
        return 0
    editor = Editor(index)
    tensors, packed = _Tensors(index, store, editor), list[ir.Value]()
    for call in calls:
        body = _PlainCall(call, editor, tensors)
        call.expect(ops.TaggedCall).op.body(body, call.proto.input)
        added = body.finish(*call.proto.output)
        next((e for e in added if e.op_type in _MULTIPLYING), added[-1]).name = call.name
        editor.insert(call, added)
        packed += body.packed
    dead: set[ir.Node] = set(calls)
    replaced: set[ir.Value] = {value for call in calls for value in call.outputs if value}
    for (nodes, table, ids, result), stored, _ in narrowed:
        plain = tensors.holding(table, tables.original_name(table))
        editor.insert(nodes[-1], [helper.make_node("Gather", [plain, ids.name], [result.name])])
        dead.update(nodes)
        replaced.add(result)
        packed += stored
    unread = [e for e in packed if not e.is_output and dead.issuperset(e.readers)]
    dead.update(e.producer for e in unread if e.producer and e.producer.op == "Constant")
    editor.apply(dead, unread, replaced)
    form.define_functions(index.model)
    remove(index.model.metadata_props, lambda entry: entry.key == "kpgemm.floor")  # of release 0.1
    return len(calls) + len({each.lookup.table for each in narrowed})


class _PlainCall(OnnxAlgebra):
    """Writes a call's body on weights in the type and the orientation that they had at first."""

    def __init__(self, call: Node, editor: Editor, tensors: _Tensors) -> None:
        super().__init__(call.opset, editor.names_under(call.name))
        self._call = call
        self._tensors = tensors
        self.packed: list[Value] = []  # the inputs that the new nodes no longer read

    def weight(self, packed: str, stored: Format, shape: Shape = (), axes: Shape = ()) -> str:
        value = self._call.graph.lookup(packed)
        self.packed.append(value)
        flat = value.constant
        if not flat or (flat.dtype, flat.shape) != (stored.dtype, (stored.size,)):
            raise Damage(f"the packed weight of {self._call.name!r} does not match its tags")
        weight = flat.apply(packing.unpack, stored, shape=stored.shape, dtype=FLOAT32)
        weight = weight.reshape(shape or stored.shape)
        weight = weight.transpose(axes) if axes else weight
        order, dtype = origins.read_note(value.initializer or TensorProto(), len(weight.shape))
        if order == axes:  # the body turns the weight back itself
            order = tuple(range(len(order)))
        original = weight.transpose(np.argsort(order).tolist()).cast(dtype)
        plain = self.transpose(self._tensors.holding(original, origins.weight_name(packed)), order)
        return plain if dtype == "float32" else self.cast(plain, "float32")


class _Tensors:
    """Makes the plain tensors."""

    def __init__(self, index: Index, store: Store, editor: Editor) -> None:
        self._index = index
        self._store = store
        self._editor = editor
        self._restored: dict[Constant, str] = {}
        self._by_origin: dict[str, list[Constant]] = defaultdict(list)
        self._inner_names = {name for scope in index.scopes[1:] for name in scope.values}

    def holding(self, weight: Constant, old_name: str) -> str:
        if weight not in self._restored:
            self._restored[weight] = self._restore(old_name, weight)
        return self._restored[weight]

    def _restore(self, name: str, weight: Constant) -> str:
        """Store the weight under its old name. A packed copy goes back to being no copy."""
        value = self._index.main.values.get(name)
        is_visible = value and not value.producer and name not in self._inner_names
        if value and is_visible and value.constant and _are_equal(value.constant, weight):
            return name
        for earlier in self._by_origin[name][:_MAX_CANDIDATES]:
            if _are_equal(earlier, weight):
                return self._restored[earlier]
        self._by_origin[name].append(weight)
        fresh = self._editor.names.fresh(name)
        tensor = self._store.lazy(
            fresh, element_named(weight.dtype.name), weight.shape, weight.evaluate
        )
        return self._editor.add_initializer(tensor)


def _are_equal(a: Constant, b: Constant) -> bool:
    """Whether two tensors hold the same bits in the same shape."""
    bits = f"u{a.dtype.itemsize}"
    is_alike = (a.shape, a.dtype) == (b.shape, b.dtype)
    return is_alike and np.array_equal(a.evaluate().view(bits), b.evaluate().view(bits))
