"""What follows a product and can join it: scales, a bias, a residual, an activation."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from annc_opt.formats.onnx.analysis import activations
from annc_opt.formats.onnx.analysis.constants import Constants
from annc_opt.formats.onnx.analysis.index import Node, Value
from annc_opt.formats.onnx.analysis.views import Array, Constant, Shape, Step
from annc_opt.formats.onnx.io.protos import attribute

BATCH_NORMALIZATION = "batch normalization"
CONSTANT_SCALE = "constant scale"


@dataclass(slots=True)
class Fused:
    """A product, and the nodes that it replaces. The last of them gives `result`."""

    weight: Constant
    nodes: list[Node]
    result: Value
    bias: Value | Array | None = None  # an array where folding has made a new one
    residual: Value | None = None
    activation: str | None = None
    folded: list[str] = field(default_factory=list)
    folding_rounds: bool = False

    def absorb(self, *nodes: Node) -> None:
        self.nodes += nodes
        self.result = self.nodes[-1].result or self.result


@dataclass(frozen=True)
class Geometry:
    """How a product's output is laid out."""

    is_left: bool
    weight_shape: Shape
    x_rank: Callable[[], int | None]  # slow the first time

    @property
    def features(self) -> int:
        return self.weight_shape[-2 if self.is_left else -1]

    def rank(self) -> int | None:
        x, weight = self.x_rank(), len(self.weight_shape)
        if not x:
            return None
        return weight - 1 if x == 1 else max(x, weight)

    def keeps_rank(self, shape: Shape) -> bool:
        return len(shape) < len(self.weight_shape) or len(shape) <= (self.rank() or 0)

    def is_per_feature(self, shape: Shape) -> bool:
        """Whether an operand of this shape varies along nothing else, and adds no axis."""
        if self.is_left and (self.x_rank() or 0) < 2:
            return False
        along = len(shape) - (2 if self.is_left else 1)
        return all(
            size == 1 or (axis == along and size == self.features)
            for axis, size in enumerate(shape)
        ) and self.keeps_rank(shape)


class _Affine(NamedTuple):
    """y * scale + shift, in float64, for each feature."""

    scale: Array | None
    shift: Array | None
    kind: str = CONSTANT_SCALE


class Fuser:
    def __init__(self, constants: Constants, opset: int) -> None:
        self._constants = constants
        self._opset = opset
        self._taken: set[Node] = set()  # an Add of two products joins only one

    def extend(self, fused: Fused, geometry: Geometry, addend: Value | None, fold: bool) -> None:
        """`addend` is what the product itself adds, and `fold` lets the weight change."""
        if addend and self._is_bias(addend, geometry):
            fused.bias = addend
        else:
            fused.residual = addend
        if not fused.residual and not (fold and self._fold(fused, geometry)) and not addend:
            added = self._added_to(fused.result)
            if added and self._is_bias(added, geometry):
                fused.bias = added
                fused.absorb(*fused.result.readers)
        if not fused.residual and (added := self._added_to(fused.result)):
            fused.residual = added
            fused.absorb(*fused.result.readers)

        found = activations.match(fused.result, lambda value: self._scalar(value, geometry))
        if found and (found.name != "gelu" or self._opset >= 9):  # its stock form needs Erf
            fused.activation = found.name
            fused.absorb(*found.nodes)
        self._taken.update(node for node in fused.nodes if node.op == "Add")

    def _added_to(self, value: Value) -> Value | None:
        node = value.sole_reader
        if node and node.op == "Add" and node not in self._taken:
            return _other_input(node, value)
        return None

    def _is_bias(self, value: Value, geometry: Geometry) -> bool:
        constant = self._constants.float32(value)
        if not constant or constant.size != geometry.features:
            return False
        return geometry.is_per_feature(constant.shape)

    def _scalar(self, value: Value, geometry: Geometry) -> float | None:
        origin = self._constants.origin(value)
        if isinstance(origin, Constant) and origin.size == 1 and geometry.keeps_rank(origin.shape):
            return float(origin.read().item())
        return None

    def _fold(self, fused: Fused, geometry: Geometry) -> bool:
        """Fold the run of constant scales and shifts that follows, if there is a scale in it."""
        nodes, steps, value = [], [], fused.result
        with np.errstate(all="ignore"):
            while (node := value.sole_reader) and node.result:
                if not (step := self._affine(node, value, geometry)):
                    break
                nodes.append(node)
                steps.append(step)
                value = node.result
        kinds = [step.kind for step in steps if step.scale is not None]
        if not kinds:
            return False
        if isinstance(fused.bias, Value):
            steps.insert(0, _Affine(None, self._per_feature(fused.bias, geometry)))

        try:
            with np.errstate(all="raise"):
                scale, shift = _compose(steps, geometry.features)
                weight = _scaled(fused.weight, scale[:, None] if geometry.is_left else scale)
                bias = shift.astype(np.float32)
        except FloatingPointError:
            return False
        shifts = sum(step.shift is not None for step in steps)
        fused.weight, fused.bias = weight, bias if shifts else None
        fused.folded += kinds
        fused.folding_rounds = (
            shifts > 1 or BATCH_NORMALIZATION in kinds or not all(map(_scales_exactly, steps))
        )
        fused.absorb(*nodes)
        return True

    def _affine(self, node: Node, y: Value, geometry: Geometry) -> _Affine | None:
        if node.op == "BatchNormalization":
            return self._normalization(node, geometry) if node.inputs[0] is y else None
        if node.op not in ("Add", "Sub", "Mul", "Div"):
            return None
        operand = self._per_feature(_other_input(node, y), geometry)
        if operand is None or (node.op in ("Sub", "Div") and node.inputs[0] is not y):
            return None
        if node.op in ("Add", "Sub"):
            return _Affine(None, operand if node.op == "Add" else -operand)
        return _Affine(operand if node.op == "Mul" else 1 / operand, None)

    def _normalization(self, node: Node, geometry: Geometry) -> _Affine | None:
        # Its channels lie along axis 1, and any further output means training.
        parameters = [self._constants.float32(value) for value in node.inputs[1:]]
        if (
            len(node.outputs) > 1
            or attribute(node.proto, "training_mode", 0)
            or [p and p.shape for p in parameters] != [(geometry.features,)] * 4
            or geometry.rank() != (3 if geometry.is_left else 2)
            or (geometry.x_rank() == 1 and geometry.is_left)
        ):
            return None
        gamma, beta, mean, variance = (p.read().astype(np.float64) for p in parameters if p)
        scale = gamma / np.sqrt(variance + attribute(node.proto, "epsilon", 1e-5))
        return _Affine(scale, beta - mean * scale, BATCH_NORMALIZATION)

    def _per_feature(self, value: Value | None, geometry: Geometry) -> Array | None:
        constant = self._constants.float32(value)
        if constant and geometry.is_per_feature(constant.shape):
            return constant.read().reshape(-1).astype(np.float64)
        return None


def _other_input(node: Node, value: Value) -> Value | None:
    if len(node.inputs) != 2 or not node.result:
        return None
    return node.inputs[node.inputs[0] is value]


def _compose(steps: list[_Affine], features: int) -> tuple[Array, Array]:
    scale, shift = np.ones(features), np.zeros(features)
    for step in steps:
        if step.scale is not None:
            scale, shift = scale * step.scale, shift * step.scale
        if step.shift is not None:
            shift = shift + step.shift
    if not np.isfinite([scale, shift]).all():
        raise FloatingPointError
    return scale, shift


def _scaled(weight: Constant, scale: Array) -> Constant:
    """FloatingPointError if a value would leave float32's normal range."""

    def multiply(values: Array) -> Array:
        return np.multiply(values, scale, out=np.empty_like(values), casting="same_kind")

    multiply(weight.read())
    return weight.then(Step("fold", scale.tobytes(), multiply))


def _scales_exactly(step: _Affine) -> bool:
    return step.scale is None or bool(np.isin(np.frexp(step.scale)[0], (-0.5, 0, 0.5)).all())
