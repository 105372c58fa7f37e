"""Turns tagged calls back into stock ops on plain weights."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from onnx import TensorProto

from annc_opt.formats.onnx.analysis.constants import Constants
from annc_opt.formats.onnx.analysis.index import Index, Node, Value
from annc_opt.formats.onnx.analysis.views import Array, Constant, Shape
from annc_opt.formats.onnx.edit import origins
from annc_opt.formats.onnx.edit.editor import Editor
from annc_opt.formats.onnx.io.protos import Damage
from annc_opt.formats.onnx.io.tensors import Store
from annc_opt.formats.onnx.ops import form
from kpgemm import _packing
from kpgemm._format import Format

# Bounds the comparisons for a weight that was packed in very many pieces.
_MAX_CANDIDATES = 4


@dataclass(frozen=True)
class _Plain:
    name: str
    shape: Shape
    read: Callable[[], Array]

    def equals(self, other: _Plain) -> bool:
        return self.shape == other.shape and np.array_equal(
            self.read().view(np.uint32), other.read().view(np.uint32)
        )


class Unpacker:
    def __init__(self, index: Index, constants: Constants, store: Store) -> None:
        self._index = index
        self._constants = constants
        self._store = store
        self._editor = Editor(index, constants)
        self._restored: dict[tuple[Value, Format], str] = {}
        self._by_origin: dict[str, list[_Plain]] = defaultdict(list)
        self._inner_names = {name for scope in index.scopes[1:] for name in scope.values}

    def unpack(self) -> int:
        tagged = [node for node in self._index.nodes if node.proto.domain == form.DOMAIN]
        for node in tagged:
            self._replace(node)
        if tagged:
            self._editor.apply()
            form.define_functions(self._index.model)
        return len(tagged)

    def _replace(self, node: Node) -> None:
        op = form.read_tags(node.proto)
        x, packed, *addends = filter(None, node.inputs)
        flat = self._constants.origin(packed)
        expected = form.element_of(op.format), (op.format.size,)
        if not isinstance(flat, Constant) or (flat.element, flat.shape) != expected:
            raise Damage(f"the packed weight of {node.name!r} does not match its tags")

        axes = origins.noted_axes(packed.initializer or TensorProto(), len(op.format.shape))
        if (packed, op.format) not in self._restored:
            self._restored[packed, op.format] = self._restore(packed, flat, op.format, axes)
        builder = self._editor.builder(node)
        weight = builder.transpose(self._restored[packed, op.format], axes)
        builder.product(op, x.name, weight, *(value.name for value in addends)).name = node.name
        self._editor.replace([node], builder)

    def _restore(self, packed: Value, flat: Constant, stored: Format, axes: Shape) -> str:
        """The name of the weight as it was stored. A packed copy goes back to being no copy."""
        back = np.argsort(axes)
        plain = _Plain(
            origins.weight_name(packed.name),
            tuple(stored.shape[axis] for axis in back),
            lambda: _packing.unpack(flat.read(), stored).transpose(back),
        )
        restored = self._by_origin[plain.name]
        for candidate in (*self._original(plain.name), *restored[:_MAX_CANDIDATES]):
            if plain.equals(candidate):
                return candidate.name
        name = self._editor.names.fresh(plain.name)
        restored.append(_Plain(name, plain.shape, plain.read))
        tensor = self._store.lazy(name, TensorProto.FLOAT, plain.shape, plain.read)
        return self._editor.add_initializer(tensor)

    def _original(self, name: str) -> list[_Plain]:
        """The initializer of this name, if it is still there and no subgraph hides it."""
        value = self._index.main.values.get(name)
        constant = self._constants.float32(value)
        if not (value and constant) or value.producer or name in self._inner_names:
            return []
        return [_Plain(name, constant.shape, constant.read)]
