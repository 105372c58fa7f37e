"""Elementwise steps that are done in one pass over memory."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self, cast

from kpgemm.shared.ops.algebra import Algebra, Elementwise, V
from kpgemm.shared.ops.tags import Fields, TaggedOp, read_float, write_float

MOST_STEPS = 15  # so that even a formula that reads a new input at each step has at most 16
_ARITHMETIC = ("add", "sub", "mul", "div", "sin")


class Step(NamedTuple):
    """A convolution's activation or "sin", on one value, or arithmetic or "prelu" on two."""

    function: str
    operands: tuple[int, ...]  # counting first the inputs, and then the results of the steps
    numbers: tuple[float, ...] = ()  # the slope of "leaky-relu", or the bounds of "clip"

    def __str__(self) -> str:
        return ":".join([self.function, *map(str, self.operands), *map(write_float, self.numbers)])

    @classmethod
    def parse(cls, text: str) -> Self:
        function, *words = text.split(":")
        count = 1 if function in ("leaky-relu", "clip") else len(words)
        return cls(function, tuple(map(int, words[:count])), tuple(map(read_float, words[count:])))


@dataclass(frozen=True)
class Formula(TaggedOp):
    """The result of the last step. The inputs, of which there are `operands`, all broadcast."""

    kind: ClassVar[str] = "formula"
    version: ClassVar[int] = 4

    operands: int
    steps: tuple[Step, ...]

    @property
    def fields(self) -> Fields:
        return {"operands": self.operands, "steps": "+".join(map(str, self.steps))}

    @property
    def inputs(self) -> Mapping[str, str]:
        return {f"x{at}": "float32" for at in range(self.operands)}

    def body(self, ops: Algebra[V], inputs: Sequence[V]) -> V:
        values = list(inputs)
        for function, operands, numbers in self.steps:
            x, *others = (values[at] for at in operands)
            if function in _ARITHMETIC:
                values.append(ops.apply(cast(Elementwise, function), x, *others))
            elif function == "prelu":
                values.append(ops.prelu(x, *others))
            elif function == "leaky-relu":
                values.append(ops.leaky_relu(x, *numbers))
            elif function == "clip":
                values.append(ops.clip(x, *numbers))
            else:
                values.append(ops.activate(function, x))
        return values[-1]

    @classmethod
    def from_fields(cls, fields: Mapping[str, str], /, **given: Any) -> Self:
        return super().from_fields(fields, steps=tuple(map(Step.parse, fields["steps"].split("+"))))
