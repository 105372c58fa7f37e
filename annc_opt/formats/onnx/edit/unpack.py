"""Turns tagged calls back into stock ops on plain weights."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable

import numpy as np
from onnx import TensorProto

from annc_opt.formats.onnx.analysis.index import Index, Node, Value
from annc_opt.formats.onnx.edit.editor import Editor
from annc_opt.formats.onnx.io.protos import Damage
from annc_opt.formats.onnx.io.tensors import STORED_TYPES, Store, element_named
from annc_opt.formats.onnx.ops import form, origins
from annc_opt.formats.onnx.ops.algebra import OnnxAlgebra
from annc_opt.ir import Constant, Shape, ops
from annc_opt.ir.constant import FLOAT32
from kpgemm import _packing
from kpgemm._format import Format

# Bounds the comparisons for a weight that was packed in very many pieces.
_MAX_CANDIDATES = 4


class _Plain(OnnxAlgebra):
    """Writes a call's body on plain weights, which `read` gives for the arguments of `weight`."""

    read: Callable[[str, Format, Shape, Shape], str]

    def weight(self, packed: str, stored: Format, shape: Shape = (), axes: Shape = ()) -> str:
        return self.read(packed, stored, shape, axes)


class Unpacker:
    def __init__(self, index: Index, store: Store) -> None:
        self._index = index
        self._store = store
        self._editor = Editor(index)
        self._restored: dict[Constant, str] = {}
        self._by_origin: dict[str, list[Constant]] = defaultdict(list)
        self._inner_names = {name for scope in index.scopes[1:] for name in scope.values}

    def unpack(self) -> int:
        calls = [node for node in self._index.nodes if node.proto.domain == form.DOMAIN]
        if not calls:
            return 0
        packed = [value for node in calls for value in self._replace(node)]
        dead = set(calls)
        unread = [e for e in packed if not e.is_output and dead.issuperset(e.readers)]
        dead.update(e.producer for e in unread if e.producer and e.producer.op == "Constant")
        self._editor.apply(dead, unread, {node.result for node in calls if node.result})
        form.define_functions(self._index.model)
        return len(calls)

    def _replace(self, node: Node) -> list[Value]:
        """Write stock nodes for one call, and return the packed weights that they do not read."""
        body = _Plain(self._index.opset, self._editor.names_under(node.name))
        values = {value.name: value for value in node.inputs if value}
        packed: list[Value] = []

        def read(name: str, stored: Format, shape: Shape, axes: Shape) -> str:
            packed.append(values[name])
            flat, expected = values[name].constant, STORED_TYPES[form.element_of(stored)]
            if not flat or (flat.dtype, flat.shape) != (expected, (stored.size,)):
                raise Damage(f"the packed weight of {node.name!r} does not match its tags")
            weight = flat.apply(_packing.unpack, stored, shape=stored.shape, dtype=FLOAT32)
            weight = weight.reshape(shape) if shape else weight
            return self._as_before(body, values[name], weight.transpose(axes) if axes else weight)

        body.read = read
        node.expect(ops.TaggedCall).op.body(body, node.proto.input)
        added = body.nodes
        next((e for e in added if e.op_type in ("MatMul", "Conv")), added[-1]).name = node.name
        self._editor.insert(node, body.finish(node.proto.output[0]))
        return packed

    def _as_before(self, body: OnnxAlgebra, packed: Value, weight: Constant) -> str:
        """Store the weight in the type and the orientation that it had before it was packed."""
        axes, dtype = origins.read_note(packed.initializer or TensorProto(), len(weight.shape))
        original = weight.transpose(np.argsort(axes).tolist()).cast(dtype)
        if original not in self._restored:
            self._restored[original] = self._restore(origins.weight_name(packed.name), original)
        plain = body.transpose(self._restored[original], axes)
        return plain if dtype == "float32" else body.cast(plain, "float32")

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
