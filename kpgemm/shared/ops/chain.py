"""The description of several dense layers that run as one call."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from kpgemm.shared.format import ACTIVATIONS, PRECISIONS, Format
from kpgemm.shared.ops.algebra import Algebra, V
from kpgemm.shared.ops.matmul import Op
from kpgemm.shared.ops.tags import Fields, TaggedOp, read_sizes, write_sizes

MOST_LAYERS = 6


@dataclass(frozen=True)
class Chain(TaggedOp):
    """Each layer reads the one before. The inputs are x, then each layer's weight[, bias].

    A layer is `x @ w` with one matrix and no residual. The tag gives precisions and activations by
    their numbers in kpgemm.h, and `panel` is that of the float32 layers.
    """

    kind: ClassVar[str] = "chain"
    version: ClassVar[int] = 3

    layers: tuple[Op, ...]

    @property
    def fields(self) -> Fields:
        formats = [layer.format for layer in self.layers]
        return {
            "panel": min(stored.panel_width for stored in formats),
            "widths": write_sizes([formats[0].k, *(stored.n for stored in formats)]),
            "precisions": write_sizes(PRECISIONS.index(stored.precision) for stored in formats),
            "biases": write_sizes(int(layer.bias) for layer in self.layers),
            "activations": write_sizes(
                ACTIVATIONS.index(layer.activation) for layer in self.layers
            ),
        }

    @property
    def inputs(self) -> Mapping[str, str]:
        constants = {
            f"{name}{position}": element
            for position, layer in enumerate(self.layers)
            for name, element in list(layer.inputs.items())[1:]
        }
        return {"x": "float32", **constants}

    def body(self, ops: Algebra[V], inputs: Sequence[V]) -> V:
        x = inputs[0]
        for layer, own in layers_of(self):
            x = layer.body(ops, [x, *inputs[own]])
        return x

    @classmethod
    def from_fields(cls, fields: Mapping[str, str], /, **given: Any) -> Self:
        keys = ("widths", "precisions", "biases", "activations")
        widths, *columns = (read_sizes(fields[key]) for key in keys)
        layers = []
        for k, n, precision, bias, activation in zip(widths, widths[1:], *columns, strict=False):
            layout = "kn16" if precision else f"kn{int(fields['panel'])}"
            stored = Format(layout, k, n, PRECISIONS[precision])
            layers.append(Op(stored, bias=bool(bias), activation=ACTIVATIONS[activation]))
        return cls(tuple(layers))


def layers_of(op: Any) -> Iterator[tuple[Any, slice]]:
    """The op itself or the products in it, each with the place of its inputs other than x."""
    start = 1
    for layer in getattr(op, "layers", (op,)):
        stop = start + len(layer.inputs) - 1
        yield layer, slice(start, stop)
        start = stop
