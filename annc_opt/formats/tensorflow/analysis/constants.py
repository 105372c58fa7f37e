"""What can be known about a tensor before the model runs.

A Constant is an expression over stored tensors. Building one reads no weights, and equal
expressions compare equal, which is how products come to share a packed weight.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[Any]
Shape = tuple[int, ...]

FLOAT32 = np.dtype(np.float32)
MAX_DEPTH = 48
MAX_TERMS = 4096

_ARITHMETIC: dict[str, Callable[..., Array]] = {
    "AddV2": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "RealDiv": np.divide,
    "Neg": np.negative,
    "Square": np.square,
    "Sqrt": np.sqrt,
    "Rsqrt": lambda x: 1 / np.sqrt(x),
    "Reciprocal": np.reciprocal,
}
ARITHMETIC_OPS = frozenset(_ARITHMETIC)

# Each takes the values of the inputs, then the parameters.
_OTHER: dict[str, Callable[..., Array]] = {
    "source": lambda source: source.read(),
    "literal": lambda data, dtype, shape: np.frombuffer(data, dtype).reshape(shape),
    "Reshape": np.reshape,
    "Transpose": np.transpose,
    "BroadcastTo": np.broadcast_to,
    "Cast": lambda x, dtype: x.astype(dtype),
    "Concat": lambda *args: np.concatenate(args[:-1], args[-1]),
    "MatMul": lambda vector, matrix: np.einsum("k,kn->n", vector, matrix, dtype=np.float64),
    "Slice": lambda x, bounds: x[tuple(slice(*axis) for axis in bounds)],
}


@dataclass(frozen=True)
class Slot:
    """A variable's place in the checkpoint. `part` is the slice of a partitioned variable."""

    key: str
    part: str = ""


@dataclass(eq=False)
class Source:
    """A stored tensor: a Const node, or a variable."""

    name: str
    shape: Shape
    dtype: np.dtype[Any]
    read: Callable[[], Array] = field(repr=False)
    slot: Slot | None = None
    obstacle: str | None = None  # why it cannot be packed

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @cached_property
    def value(self) -> Constant:
        return Constant("source", (), (self,), self.shape, self.dtype)


@dataclass(frozen=True)
class Constant:
    """Its methods raise ValueError where TensorFlow would fail, and past the size limits."""

    op: str
    inputs: tuple[Constant, ...]
    parameters: tuple[Any, ...]
    shape: Shape = field(compare=False)
    dtype: np.dtype[Any] = field(compare=False)

    def __post_init__(self) -> None:
        if self.depth > MAX_DEPTH or self.terms > MAX_TERMS:
            raise ValueError("the expression is too large")

    @cached_property
    def depth(self) -> int:
        return 1 + max((each.depth for each in self.inputs), default=0)

    @cached_property
    def terms(self) -> int:
        return 1 + sum(each.terms for each in self.inputs)

    @cached_property
    def sources(self) -> tuple[Source, ...]:
        if self.op == "source":
            return self.parameters
        return tuple(dict.fromkeys(source for each in self.inputs for source in each.sources))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def obstacle(self) -> str | None:
        return next((source.obstacle for source in self.sources if source.obstacle), None)

    @property
    def is_computed(self) -> bool:
        return any(step.op in ARITHMETIC_OPS for step in self.steps())

    @property
    def is_exact_cast(self) -> bool:
        return self.op == "Cast" and self.dtype.itemsize > self.inputs[0].dtype.itemsize

    def steps(self) -> Iterator[Constant]:
        """This expression and every one inside it."""
        yield self
        for each in self.inputs:
            yield from each.steps()

    def evaluate(self) -> Array:
        function = _ARITHMETIC.get(self.op) or _OTHER[self.op]
        with np.errstate(all="ignore"):
            values = (each.evaluate() for each in self.inputs)
            return np.asarray(function(*values, *self.parameters), self.dtype)

    def reshape(self, shape: Sequence[int]) -> Constant:
        if min(shape, default=0) < -1:
            raise ValueError("negative size")
        base = self.inputs[0] if self.op == "Reshape" else self
        shape = _hollow(self.shape).reshape(shape).shape
        return base if shape == base.shape else _rearranged("Reshape", [base], shape)

    def transpose(self, order: Sequence[int]) -> Constant:
        axes = list(range(len(self.shape)))
        if sorted(order) != axes:
            raise ValueError("not a permutation")
        if self.op == "Transpose":
            return self.inputs[0].transpose([self.parameters[0][axis] for axis in order])
        return self if list(order) == axes else _rearranged("Transpose", [self], tuple(order))

    def swap_last_axes(self) -> Constant:
        return self.transpose(last_axes_swapped(len(self.shape)))

    def broadcast(self, shape: Shape) -> Constant:
        return self if shape == self.shape else _rearranged("BroadcastTo", [self], shape)

    def slice(self, index: Sequence[slice]) -> Constant:
        return _rearranged("Slice", [self], tuple((s.start, s.stop, s.step) for s in index))

    def cast(self, dtype: np.dtype[Any]) -> Constant:
        if dtype == self.dtype:
            return self
        return Constant("Cast", (self,), (dtype,), self.shape, dtype)


@dataclass(frozen=True)
class Handle:
    """A variable itself, through which it can be written. Any op can read a reference."""

    source: Source
    is_reference: bool = False

    @property
    def sources(self) -> tuple[Source, ...]:
        return (self.source,)


@dataclass(frozen=True)
class Blocked:
    """Looks like a weight, but cannot be packed."""

    reason: str


# None is any other tensor.
Value = Constant | Handle | Blocked | None


def sources_of(value: Value) -> tuple[Source, ...]:
    return value.sources if isinstance(value, Constant | Handle) else ()


def literal(value: ArrayLike) -> Constant:
    """A small constant that is known by its value, wherever it is written."""
    array = np.asarray(value)
    parameters = (array.tobytes(), array.dtype, array.shape)
    return Constant("literal", (), parameters, array.shape, array.dtype)


def concatenate(parts: Sequence[Constant], axis: int) -> Constant:
    return _rearranged("Concat", parts, axis)


def compute(op: str, *operands: Constant) -> Constant:
    dtype = operands[0].dtype
    if dtype not in (FLOAT32, np.dtype(np.float64)):
        raise ValueError("NumPy and TensorFlow may round this type differently")
    shape = np.broadcast_shapes(*(each.shape for each in operands))
    if math.prod(shape) > max(each.size for each in operands):
        raise ValueError("the result would be larger than what is stored")
    return Constant(op, operands, (), shape, dtype)


def vector_times_matrix(vector: Constant, matrix: Constant) -> Constant:
    return Constant("MatMul", (vector, matrix), (), matrix.shape[1:], matrix.dtype)


def last_axes_swapped(rank: int) -> tuple[int, ...]:
    return (*range(rank - 2), rank - 1, rank - 2)


def _rearranged(op: str, inputs: Sequence[Constant], parameter: Any) -> Constant:
    shape = _OTHER[op](*(_hollow(each.shape) for each in inputs), parameter).shape
    return Constant(op, tuple(inputs), (parameter,), shape, inputs[0].dtype)


def _hollow(shape: Shape) -> Array:
    """An array of no bytes, on which NumPy works out shapes for us."""
    return np.empty(shape, np.dtype([]))
