"""A tensor that is known before the model runs, as an expression over stored tensors.

Building a Constant reads no weights. Equal expressions compare equal, which is how products come to
share a packed weight.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

Array = NDArray[Any]
Shape = tuple[int, ...]

FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
MAX_DEPTH = 96
MAX_TERMS = 4096

# By the kind of op. Each takes its operands and `out`.
ARITHMETIC: dict[str, Callable[..., Array]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "square": np.square,
    "sqrt": np.sqrt,
    "rsqrt": lambda x, out: np.divide(1, np.sqrt(x), out=out),
    "reciprocal": np.reciprocal,
}
# Each takes the values of the inputs, then the parameters.
_OTHER: dict[str, Callable[..., Array]] = {
    "source": lambda source: source.read(),
    "literal": lambda data, dtype, shape: np.frombuffer(data, dtype).reshape(shape),
    "reshape": np.reshape,
    "transpose": np.transpose,
    "broadcast": np.broadcast_to,
    "cast": lambda x, dtype: x.astype(dtype),
    "concat": lambda *args: np.concatenate(args[:-1], args[-1]),
    "matmul": lambda vector, matrix: np.einsum("k,kn->n", vector, matrix, dtype=np.float64),
    "slice": lambda x, bounds: x[tuple(slice(*axis) for axis in bounds)],
    "apply": lambda x, function, *parameters: function(x, *parameters),
}
_MOVES = ("reshape", "transpose", "broadcast", "concat", "slice")


@dataclass(frozen=True)
class Slot:
    """A variable's place in a checkpoint. `part` is the slice of a partitioned variable."""

    key: str
    part: str = ""


@dataclass(eq=False, slots=True)
class Source:
    """A tensor that the model stores."""

    name: str
    shape: Shape
    dtype: np.dtype[Any]
    read: Callable[[], Array] = field(repr=False)
    slot: Slot | None = None  # set for a variable
    obstacle: str | None = None  # why it cannot be packed

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def value(self) -> Constant:
        return Constant("source", (), (self,), self.shape, self.dtype)


@dataclass(frozen=True, slots=True)
class Constant:
    """Its methods raise ValueError where a host would fail, and if the expression grows too big."""

    op: str
    inputs: tuple[Constant, ...]
    parameters: tuple[Any, ...]
    shape: Shape = field(compare=False)
    dtype: np.dtype[Any] = field(compare=False)
    sources: tuple[Source, ...] = field(init=False, compare=False, repr=False)
    _depth: int = field(init=False, compare=False, repr=False)
    _terms: int = field(init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        depth = 1 + max((each._depth for each in self.inputs), default=0)
        terms = 1 + sum(each._terms for each in self.inputs)
        if depth > MAX_DEPTH or terms > MAX_TERMS:
            raise ValueError("the expression is too large")
        sources = tuple(dict.fromkeys(source for each in self.inputs for source in each.sources))
        object.__setattr__(self, "sources", self.parameters if self.op == "source" else sources)
        object.__setattr__(self, "_depth", depth)
        object.__setattr__(self, "_terms", terms)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def bulk_sources(self) -> tuple[Source, ...]:
        """The sources that hold its values, without those that only scale or shift them."""
        parts = self.inputs
        if self.op in ARITHMETIC:
            parts = tuple(e for e in parts if (e.size, e.dtype) == (self.size, self.dtype))
        found = dict.fromkeys(source for each in parts for source in each.bulk_sources)
        return tuple(found) or self.sources

    @property
    def main_source(self) -> Source:
        """The one that a new tensor is named after and stored like: a variable, if there is one."""
        return max(self.bulk_sources, key=lambda source: (source.slot is not None, source.nbytes))

    @property
    def obstacle(self) -> str | None:
        return next((source.obstacle for source in self.sources if source.obstacle), None)

    @property
    def is_computed(self) -> bool:
        return any(step.op in ARITHMETIC for step in self.steps())

    @property
    def fits_float16(self) -> bool:
        """Whether its values were float16, and have only been moved or widened since."""
        is_moved = self.op in _MOVES or (self.op == "cast" and self.dtype.kind == "f")
        return self.dtype == np.float16 or (is_moved and all(e.fits_float16 for e in self.inputs))

    @property
    def is_quantized(self) -> bool:
        """Whether it is stored as bytes, or is rounded to them on the way."""
        rounded = (step.dtype for step in self.steps() if step.op == "apply")
        stored = [self.main_source.dtype] if self.sources else []
        return any(dtype in (np.int8, np.uint8) for dtype in (*stored, *rounded))

    @property
    def is_exact_cast(self) -> bool:
        return self.op == "cast" and self.dtype.itemsize > self.inputs[0].dtype.itemsize

    def steps(self) -> Iterator[Constant]:
        """This expression and every one inside it."""
        yield self
        for each in self.inputs:
            yield from each.steps()

    def evaluate(self) -> Array:
        """Reads the stored tensors anew on each call."""
        with np.errstate(all="ignore"):
            values = [each.evaluate() for each in self.inputs]
            if self.op in ARITHMETIC:
                return ARITHMETIC[self.op](*values, out=np.empty(self.shape, self.dtype))
            return np.asarray(_OTHER[self.op](*values, *self.parameters), self.dtype)

    def reshape(self, shape: Sequence[int]) -> Constant:
        if min(shape, default=0) < -1:
            raise ValueError("negative size")
        base = self.inputs[0] if self.op == "reshape" else self
        shape = hollow(self.shape).reshape(shape).shape
        return base if shape == base.shape else _rearranged("reshape", [base], shape)

    def transpose(self, order: Sequence[int]) -> Constant:
        axes = list(range(len(self.shape)))
        if sorted(order) != axes:
            raise ValueError("not a permutation")
        if self.op == "transpose":
            return self.inputs[0].transpose([self.parameters[0][axis] for axis in order])
        return self if list(order) == axes else _rearranged("transpose", [self], tuple(order))

    def swap_last_axes(self) -> Constant:
        return self.transpose(last_axes_swapped(len(self.shape)))

    def broadcast(self, shape: Shape) -> Constant:
        return self if shape == self.shape else _rearranged("broadcast", [self], shape)

    def slice(self, index: Sequence[slice]) -> Constant:
        return _rearranged("slice", [self], tuple((s.start, s.stop, s.step) for s in index))

    def cast(self, dtype: DTypeLike) -> Constant:
        dtype = np.dtype(dtype)
        if dtype == self.dtype:
            return self
        return Constant("cast", (self,), (dtype,), self.shape, dtype)

    def apply(
        self, function: Callable[..., Array], *parameters: Any, shape: Shape, dtype: DTypeLike
    ) -> Constant:
        """`function(values, *parameters)`, computed when needed. The parameters must hash."""
        return Constant("apply", (self,), (function, *parameters), shape, np.dtype(dtype))


def literal(value: ArrayLike) -> Constant:
    """A small constant that is known by its value, wherever it is written."""
    array = np.asarray(value)
    parameters = (array.tobytes(), array.dtype, array.shape)
    return Constant("literal", (), parameters, array.shape, array.dtype)


def concatenate(parts: Sequence[Constant], axis: int) -> Constant:
    return _rearranged("concat", parts, axis)


def compute(op: str, *operands: Constant) -> Constant:
    """One of ARITHMETIC. The result has the first operand's type."""
    dtype = operands[0].dtype
    if dtype not in (FLOAT32, FLOAT64):
        raise ValueError("NumPy and the host may round this type differently")
    shape = np.broadcast_shapes(*(each.shape for each in operands))
    if math.prod(shape) > max(each.size for each in operands):
        raise ValueError("the result would be larger than what is stored")
    return Constant(op, operands, (), shape, dtype)


def vector_times_matrix(vector: Constant, matrix: Constant) -> Constant:
    return Constant("matmul", (vector, matrix), (), matrix.shape[1:], vector.dtype)


def last_axes_swapped(rank: int) -> Shape:
    axes = range(rank)
    return (*axes[:-2], *reversed(axes[-2:]))


def type_name(dtype: np.dtype[Any]) -> str:
    """NumPy has no bfloat16, so a format may hold it in a record with one field of that name."""
    return dtype.names[0] if dtype.names else dtype.name


def hollow(shape: Shape) -> Array:
    """An array of no bytes, on which NumPy works out shapes for us."""
    return np.empty(shape, np.dtype([]))


def _rearranged(op: str, inputs: Sequence[Constant], parameter: Any) -> Constant:
    shape = _OTHER[op](*(hollow(each.shape) for each in inputs), parameter).shape
    return Constant(op, tuple(inputs), (parameter,), shape, inputs[0].dtype)
