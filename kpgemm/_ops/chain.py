"""The description of several dense layers that run as one call."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from kpgemm._format import ACTIVATIONS, PRECISIONS, Format
from kpgemm._ops.matmul import Op
from kpgemm._ops.tags import write_spec

MOST_LAYERS = 6


@dataclass(frozen=True)
class Chain:
    """Each layer reads the one before. The inputs are x, then each layer's weight[, bias].

    A layer is `x @ w` with one matrix and no residual. The tag gives precisions and activations by
    their numbers in kpgemm.h, and `panel` is that of the float32 layers.
    """

    kind: ClassVar[str] = "chain"
    version: ClassVar[int] = 3

    layers: tuple[Op, ...]

    @property
    def tags(self) -> Mapping[str, str]:
        formats = [layer.format for layer in self.layers]
        fields = {
            "panel": min(stored.panel_width for stored in formats),
            "widths": _joined([formats[0].k, *(stored.n for stored in formats)]),
            "precisions": _joined(PRECISIONS.index(stored.precision) for stored in formats),
            "biases": _joined(int(layer.bias) for layer in self.layers),
            "activations": _joined(ACTIVATIONS.index(layer.activation) for layer in self.layers),
        }
        return {"spec": write_spec(self.kind, fields)}  # type: ignore[arg-type]

    @property
    def inputs(self) -> Mapping[str, str]:
        constants = {
            f"{name}{position}": element
            for position, layer in enumerate(self.layers)
            for name, element in list(layer.inputs.items())[1:]
        }
        return {"x": "float32", **constants}

    @classmethod
    def from_fields(cls, fields: Mapping[str, str]) -> Self:
        keys = ("widths", "precisions", "biases", "activations")
        widths, *columns = ([int(each) for each in fields[key].split("x")] for key in keys)
        layers = []
        for k, n, precision, bias, activation in zip(widths, widths[1:], *columns, strict=False):
            layout = "kn16" if precision else f"kn{int(fields['panel'])}"
            stored = Format(layout, k, n, PRECISIONS[precision])
            layers.append(Op(stored, bias=bool(bias), activation=ACTIVATIONS[activation]))
        return cls(tuple(layers))


def layers_of(op: Any) -> Iterator[tuple[Any, slice]]:
    """The op itself or a chain's layers, each with the place of its inputs other than x."""
    start = 1
    for layer in op.layers if isinstance(op, Chain) else (op,):
        stop = start + len(layer.inputs) - 1
        yield layer, slice(start, stop)
        start = stop


def _joined(numbers: Iterable[int]) -> str:
    return "x".join(map(str, numbers))
