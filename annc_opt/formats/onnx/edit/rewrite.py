"""Replaces the chosen products with tagged calls."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from annc_opt.formats.onnx.analysis.constants import Constants
from annc_opt.formats.onnx.analysis.einsum import Moves
from annc_opt.formats.onnx.analysis.find import Match
from annc_opt.formats.onnx.analysis.index import Index, Value
from annc_opt.formats.onnx.analysis.views import Constant, Shape, Source
from annc_opt.formats.onnx.edit import origins, scales
from annc_opt.formats.onnx.edit.editor import Editor
from annc_opt.formats.onnx.io.tensors import STORED_TYPES, Store
from annc_opt.formats.onnx.ops import form
from annc_opt.formats.onnx.ops.builder import Builder
from annc_opt.products import Stored
from kpgemm import _packing
from kpgemm._format import Format
from kpgemm._ops.matmul import Op


@dataclass(slots=True)
class _Packed:
    name: str
    products: list[str] = field(default_factory=list)


class Rewriter:
    def __init__(self, index: Index, constants: Constants, store: Store) -> None:
        self._model = index.model
        self._opset = index.opset
        self._constants = constants
        self._store = store
        self._editor = Editor(index, constants)
        self._packed: dict[tuple[Constant, Format], _Packed] = {}

    def rewrite(self, chosen: Sequence[tuple[Match, Format]]) -> list[Stored]:
        for match, stored in chosen:
            self._replace(match, stored)
        if self._opset >= scales.FIRST_MERGING_OPSET:
            scales.keep_added_axes([match for match, _ in chosen], self._constants, self._editor)
        self._editor.apply()
        self._model.ir_version = max(self._model.ir_version, form.MIN_IR_VERSION)
        form.define_functions(self._model)
        return self._account()

    def _replace(self, match: Match, stored: Format) -> None:
        product, fused = match.product, match.fused
        before, after = match.before, match.after
        transposed = before == Moves((1, 0))
        op = Op(stored, transposed, product.bias, product.residual, product.activation)
        builder = self._editor.builder(fused.nodes[0])
        x = match.x.name if transposed else builder.transpose(match.x.name, before.axes)
        x = _reshaped(builder, x, before.shape)
        inputs = [x, self._pack(fused.weight, stored, product.name)]
        if op.bias:
            inputs.append(self._bias(match, builder))
        if fused.residual:
            inputs.append(fused.residual.name)

        y = form.add_call(builder, op, product.name, *inputs)
        y = builder.transpose(_reshaped(builder, y, after.shape), after.axes)
        if match.dropped_axis is not None:
            y = builder.squeeze(y, match.dropped_axis)
        y = _times(builder, y, match.alpha)
        if match.addend:
            builder.add("Add", y, _times(builder, match.addend.name, match.beta))
        self._editor.replace(fused.nodes, builder)

    def _pack(self, weight: Constant, stored: Format, product: str) -> str:
        if (weight, stored) not in self._packed:
            name = origins.packed_name(self._constants.name_of(weight), stored.layout)
            tensor = self._store.lazy(
                self._editor.names.fresh(name),
                form.element_of(stored),
                (stored.size,),
                lambda: _packing.pack(weight.read(), stored),
            )
            origins.note_axes(tensor, weight)
            self._packed[weight, stored] = _Packed(self._editor.add_initializer(tensor))
        packed = self._packed[weight, stored]
        packed.products.append(product)
        return packed.name

    def _bias(self, match: Match, builder: Builder) -> str:
        bias = match.fused.bias
        if not isinstance(bias, Value):
            return builder.floats(bias)
        constant = self._constants.float32(bias)
        is_flat = constant and len(constant.shape) == 1
        return bias.name if is_flat else builder.reshape(bias.name, (-1,))

    def _account(self) -> list[Stored]:
        """A packed weight is a copy unless it fits in the room that its source has left."""
        used: dict[Source, int] = defaultdict(int)
        survivors = {
            source: self._survivor(source) for source in {w.source for w, _ in self._packed}
        }
        result = []
        for (weight, stored), packed in self._packed.items():
            source, reason = weight.source, None
            used[source] += weight.size
            if survivor := survivors[source]:
                reason = survivor
            elif used[source] > source.size:
                reason = "other products need it in another orientation or form"
            elif STORED_TYPES[source.element].itemsize < stored.dtype.itemsize:
                reason = "it was stored in a narrower type, and cast to float32"
            name = self._constants.name_of(weight)
            result.append(Stored(name, stored, tuple(packed.products), reason))
        return result

    def _survivor(self, source: Source) -> str | None:
        """Who still needs the plain weight, if anyone does."""
        waiting = [v for v in self._constants.holders[source] if not self._editor.is_gone(v)]
        reason = None
        while waiting:
            value = waiting.pop()
            if value.is_output:
                return "it is also an output"
            for reader in value.readers:
                if not self._editor.is_replaced(reader):
                    reason = f"{reader.op} {reader.name} also reads it"
                    if not (reader.result and self._constants.float32(reader.result)):
                        return reason
                    waiting.append(reader.result)
                    break
        return reason


def _reshaped(builder: Builder, x: str, shape: Shape | None) -> str:
    return x if shape is None else builder.reshape(x, shape)


def _times(builder: Builder, x: str, factor: float) -> str:
    return x if factor == 1 else builder.add("Mul", x, builder.floats(factor))
