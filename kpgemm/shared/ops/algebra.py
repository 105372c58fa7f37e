"""The primitives in which every op's stock body is written, once for all formats.

Each format has a subclass that spells the abstract ones. The rest are made of those. An axis may
count from the end.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Literal, TypeVar, cast, get_args

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from kpgemm.shared.format import Format
from kpgemm.shared.ops import filters, weights

if TYPE_CHECKING:
    from kpgemm.shared.ops.cached_attention import CachedAttention
    from kpgemm.shared.ops.conv import Conv
    from kpgemm.shared.ops.matmul import Op
    from kpgemm.shared.ops.pool import Pool
    from kpgemm.shared.ops.recurrent import Recurrent
    from kpgemm.shared.ops.resize import Resample, Resize

V = TypeVar("V")  # how a format refers to a tensor
Shape = tuple[int, ...]

Elementwise = Literal[
    "add", "sub", "mul", "div", "pow", "square", "cube", "sqrt", "erf", "sin",
    "less", "equal", "and", "where", "is_nan", "identity",
    "relu", "relu6", "sigmoid", "hard_sigmoid", "tanh",
]  # fmt: skip
_ELEMENTWISE = get_args(Elementwise)
# What a pass may ask for by name. The rest are methods, and only ONNX has the last two.
StockKind = Elementwise | Literal[
    "append", "cast", "concat", "corner", "expand", "gather", "item", "long_shape", "range",
    "reshape", "reshape_end", "shape", "slice", "squeeze", "transpose", "unsqueeze", "pad", "onnx",
]  # fmt: skip


class Algebra(ABC, Generic[V]):
    """Each method adds stock ops to a graph, and returns their result."""

    takes_channels_first: ClassVar[bool]  # in `convolve`, `pool` and `resize`

    def stock(self, kind: StockKind, operands: Sequence[V], attrs: Mapping[str, Any]) -> V:
        """The primitive of this name, as a pass asks for it."""
        if kind in _ELEMENTWISE:
            return self.apply(cast(Elementwise, kind), *operands)
        write: Callable[..., V] = getattr(self, kind)
        return write(*operands, **attrs)

    # Constants and arithmetic

    @abstractmethod
    def constant(self, values: ArrayLike, dtype: DTypeLike) -> V: ...

    def floats(self, values: ArrayLike) -> V:
        return self.constant(values, np.float32)

    def integers(self, values: ArrayLike) -> V:
        """Of the type that `shape` gives."""
        return self.constant(values, np.int64)

    @abstractmethod
    def apply(self, function: Elementwise, *operands: V) -> V: ...

    @abstractmethod
    def cast(self, x: V, to: str) -> V: ...

    @abstractmethod
    def reduce(self, function: Literal["mean", "max", "all"], x: V, axis: int) -> V:
        """The axis stays, with a size of 1."""

    @abstractmethod
    def softmax(self, scores: V) -> V:
        """Over the last of four axes."""

    def layer_norm(self, x: V, epsilon: float, *scale_and_bias: V) -> V | None:
        """The format's own op, or None if it has none."""
        return None

    @abstractmethod
    def leaky_relu(self, x: V, slope: float) -> V: ...

    @abstractmethod
    def clip(self, x: V, low: float, high: float) -> V: ...

    def prelu(self, x: V, slopes: V) -> V:
        is_positive = self.apply("less", self.floats(0), x)
        return self.apply("where", is_positive, x, self.apply("mul", x, slopes))

    def activate(self, activation: str | None, x: V) -> V:
        """Each is spelt in a way that both hosts recognize and fuse."""
        apply, floats = self.apply, self.floats
        match activation:
            case None:
                return x
            case "silu":
                return apply("mul", x, apply("sigmoid", x))
            case "hard-swish":
                return apply("mul", x, apply("hard_sigmoid", x))
            case "gelu":
                step = apply("erf", apply("div", x, floats(math.sqrt(2))))
            case "gelu-tanh":
                inner = apply("add", x, apply("mul", apply("cube", x), floats(0.044715)))
                step = apply("tanh", apply("mul", inner, floats(math.sqrt(2 / math.pi))))
            case _:
                return apply(cast(Elementwise, activation), x)
        return apply("mul", apply("mul", x, floats(0.5)), apply("add", step, floats(1)))

    # Sizes

    @abstractmethod
    def shape(self, x: V) -> V: ...

    def long_shape(self, x: V) -> V:
        """The shape as int64."""
        return self.shape(x)

    @abstractmethod
    def item(self, sizes: V, index: int) -> V:
        """One entry along the first axis, such as one size of a shape."""

    @abstractmethod
    def append(self, sizes: V, values: Shape) -> V:
        """A shape with these entries added at its end."""

    @abstractmethod
    def range(self, stop: V) -> V:
        """The integers from 0 up to a scalar."""

    # Moving values

    @abstractmethod
    def reshape(self, x: V, shape: V) -> V: ...

    def reshape_to(self, x: V, shape: Shape) -> V:
        return self.reshape(x, self.target_shape(shape))

    def target_shape(self, shape: Shape) -> V:
        """For `reshape`. One size may be -1, and any may be a `weights.Same`."""
        return self.constant(shape, np.int64)

    def reshape_end(self, x: V, axes: int, sizes: Shape, rank: int | None) -> V:
        """Replace the last `axes` axes by these sizes. `rank` is that of x, if it is known."""
        if rank == axes:
            return self.reshape(x, self.integers(sizes))
        return self.reshape(x, self.append(self.slice(self.shape(x), 0, 0, -axes), sizes))

    @abstractmethod
    def squeeze(self, x: V, axis: int) -> V: ...

    @abstractmethod
    def unsqueeze(self, x: V, axes: Shape) -> V: ...

    @abstractmethod
    def expand(self, x: V, shape: V) -> V: ...

    @abstractmethod
    def transpose(self, x: V, perm: Shape) -> V: ...

    @abstractmethod
    def slice(self, x: V, axis: int, start: int, stop: int | None) -> V: ...

    @abstractmethod
    def corner(self, x: V, shape: Shape) -> V:
        """The part of x that starts at its first value and has this shape."""

    @abstractmethod
    def split(self, x: V, axis: int, sizes: Shape) -> Sequence[V]: ...

    @abstractmethod
    def concat(self, *parts: V, axis: int) -> V: ...

    @abstractmethod
    def gather(self, x: V, indices: V, axis: int = 0) -> V: ...

    @abstractmethod
    def pad_zeros(self, x: V, pads: Shape) -> V:
        """`pads` holds the amounts before each axis, and then those after each."""

    # Weights and products

    def weight(self, packed: V, stored: Format, shape: Shape = (), axes: Shape = ()) -> V:
        """A packed weight as float32. It has `stored.shape`, or else `shape` and is transposed.

        `annc-opt unpack` overrides this to read a plain tensor, and so writes any op as its body.
        """
        pause = self.pauses()
        plain = weights.unpacked(self, stored.matrices, packed, pause)
        plain = filters.restored(self, stored, plain, pause) if stored.form else plain
        plain = pause.reshape(plain, shape) if shape else plain
        return self.transpose(plain, axes) if axes else plain

    def pauses(self) -> weights.Pauses[V]:
        """Those of one weight."""
        return weights.Pauses(self)

    def widen(self, halves: V, element: str, pause: weights.Pauses[V]) -> V:
        """A tensor of "float16" or "bfloat16" as float32."""
        return self.cast(halves, "float32")

    @abstractmethod
    def matmul(self, a: V, b: V) -> V:
        """Both have two axes or more."""

    @abstractmethod
    def product(self, op: Op, x: V, weight: V) -> V:
        """The op's multiplication alone."""

    def add_bias(self, y: V, bias: V) -> V:
        """Along the last axis."""
        return self.apply("add", y, bias)

    def recur(self, op: Recurrent, inputs: Mapping[str, V]) -> V:
        """The whole layer, on the op's inputs by their names. The weights are plain."""
        raise ValueError("a recurrent layer can only be written as a tagged op's body")

    def attend_with_cache(self, op: CachedAttention, inputs: Sequence[V | None]) -> V:
        """The whole op, on the inputs of ONNX Runtime's GroupQueryAttention."""
        raise ValueError("only an ONNX model can hold a tagged attention with a cache")

    def rotate(self, op: CachedAttention, heads: int, *inputs: V) -> V:
        """ONNX Runtime's RotaryEmbedding, on its inputs."""
        raise ValueError("only an ONNX model can look up rotary positions in a tagged op")

    # Images

    def to_host_order(self, image: V, rank: int, is_channels_first: bool = False) -> V:
        """Move the channels to where this format's image ops want them."""
        return self._reordered(image, rank, is_channels_first, self.takes_channels_first)

    def from_host_order(self, image: V, rank: int, is_channels_first: bool = False) -> V:
        return self._reordered(image, rank, self.takes_channels_first, is_channels_first)

    def _reordered(self, image: V, rank: int, was_first: bool, is_first: bool) -> V:
        if was_first == is_first:
            return image
        last = rank - 1
        perm = (0, last, *range(1, last)) if is_first else (0, *range(2, rank), 1)
        return self.transpose(image, perm)

    @abstractmethod
    def convolve(self, op: Conv, image: V, packed: V, bias: V | None) -> V:
        """The convolution and its bias. The filter comes from `weight`, in the format's order."""

    @abstractmethod
    def convolve_transposed(self, op: Conv, image: V, packed: V, bias: V | None) -> V:
        """The same for an op that has a spread."""

    @abstractmethod
    def pool(self, op: Pool, image: V) -> V:
        """The op has a window."""

    @abstractmethod
    def resize(self, op: Resize, image: V) -> V: ...

    def resample(self, op: Resample, image: V, target: V) -> V:
        """`target` is the op's last input: its scales, or else the tensor with its sizes."""
        raise ValueError("only an ONNX model can hold a tagged resample")
