"""What a node computes, in terms that are the same for every format and opset.

Each format turns its own nodes into these, and passes match on them. Attributes that list integers
are `Integers`, because a format may give them either outright or as one of the node's inputs.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, NamedTuple, TypeAlias, dataclass_transform

from annc_opt.ir.constant import Array, Shape, Source
from kpgemm.shared.ops import TaggedOp
from kpgemm.shared.ops.pool import Pool
from kpgemm.shared.ops.resize import Resize

if TYPE_CHECKING:
    from annc_opt.ir.graph import Graph, Sizes, Value
    from annc_opt.ir.recipe import Stock

Integers: TypeAlias = "Value | Shape"
ANY_RANK = range(1, 64)


@dataclass_transform(frozen_default=True, kw_only_default=True, eq_default=False)
class _WithAttributes:
    """Makes a dataclass of each subclass that has attributes."""

    def __init_subclass__(cls) -> None:
        if "__annotations__" in vars(cls):
            dataclass(frozen=True, kw_only=True, eq=False)(cls)


@dataclass(frozen=True, eq=False)
class _Operands:
    operands: Sequence[Value] = ()
    # Why the node must stay as it is, in the user's terms.
    obstacle: str | None = field(default=None, kw_only=True)


class Meaning(_Operands, _WithAttributes):
    """The base of all ops."""


# fmt: off
class Unknown(Meaning): ...  # an op of the host's own that no pass needs to understand
class Elementwise(Meaning): ...  # broadcasts its operands against each other
class Test(Elementwise): ...  # gives bools
class SameShape(Meaning): ...  # gives the shape of its first operand
class Reshaping(Meaning): ...  # keeps its first operand's elements, in the same order
class Indexing(Meaning): ...  # takes a part of its first operand
class Multiplying(Meaning): ...  # sums products of its first two operands

class Sub(Elementwise): ...
class Mul(Elementwise): ...
class Div(Elementwise): ...
class FloorDiv(Elementwise): ...
class Mod(Elementwise): ...
class Pow(Elementwise): ...
class Neg(Elementwise): ...
class Abs(Elementwise): ...
class Square(Elementwise): ...
class SquaredDifference(Elementwise): ...
class Sqrt(Elementwise): ...
class Rsqrt(Elementwise): ...
class Reciprocal(Elementwise): ...
class Maximum(Elementwise): ...
class Minimum(Elementwise): ...
class Where(Elementwise): ...
class Erf(Elementwise): ...
class Erfc(Elementwise): ...
class Relu(Elementwise): ...
class Sigmoid(Elementwise): ...
class Tanh(Elementwise): ...

class Equal(Test): ...
class NotEqual(Test): ...
class Less(Test): ...
class LessEqual(Test): ...
class Greater(Test): ...
class GreaterEqual(Test): ...
class And(Test): ...
class Or(Test): ...
class Not(Test): ...
class IsNan(Test): ...

class HardSwish(Meaning): ...
class Range(Meaning): ...  # of a start, a stop and a step
class GatherElements(Meaning): ...
class Embedding(Meaning): ...  # of a table and ids; a second output counts each sequence's tokens
class Alias(SameShape): ...  # an identity that must stay, since it carries a custom gradient
# fmt: on


UNKNOWN = Unknown()


class Add(Elementwise):
    is_bias: bool = False  # it fails unless the second operand has one value for each feature


class Identity(Elementwise, Reshaping):
    is_named: bool = False  # callers may fetch its result by name


class Cast(Elementwise):
    to: str | None


class Gelu(Elementwise):
    approximate: str = "none"  # or "tanh"


class BiasGelu(SameShape):
    """GELU of the sum of its two operands."""

    approximate: str


class Swish(Elementwise):
    alpha: float


class Clip(Meaning):
    low: float
    high: float


class LeakyRelu(Meaning):
    slope: float


class HardSigmoid(Meaning):
    alpha: float
    beta: float


class ShapeOf(Meaning):
    to: str = "int64"
    start: int = 0
    stop: int | None = None


class SizeOf(Meaning):
    to: str = "int64"


class Reshape(Reshaping):
    zero_copies: bool = False  # a 0 among the new sizes stands for the old size of that axis


class Flatten(Reshaping):
    axis: int


class Squeeze(Reshaping):
    axes: Integers


class Unsqueeze(Reshaping):
    axes: Integers


class Transpose(Meaning):
    perm: Shape


class Concat(Meaning):
    axis: int


class Stack(Meaning):
    axis: int


class Expand(Meaning):
    shape: Value


class Tile(Meaning):
    times: Value


class Fill(Meaning):
    """One number, repeated to a given shape or to the shape of the tensor `like`."""

    value: Value | Array
    shape: Integers = ()
    like: Value | None = None


class Slice(Indexing):
    starts: Integers
    stops: Integers
    axes: Integers
    steps: Integers


class StridedSlice(Indexing):
    """TensorFlow's form of `x[...]`: bit i of each mask says what entry i of the index is."""

    starts: Value
    stops: Value
    steps: Value
    begin_mask: int
    end_mask: int
    ellipsis_mask: int
    new_axis_mask: int
    shrink_axis_mask: int


class CountedSlice(Indexing):
    starts: Value
    counts: Value  # -1 takes the rest of an axis


class Split(Indexing):
    axis: Integers
    count: int
    sizes: Integers = ()  # if there are none, the parts are equal


class Unstack(Indexing):
    axis: Integers


class Gather(Indexing):
    axis: Integers


class GatherNd(Meaning):
    batch_axes: int


class Triangle(SameShape):
    diagonal: Integers
    upper: bool


class CumSum(SameShape):
    axis: Value


class Reduce(Meaning):
    to: Literal["mean", "product", "other"]
    axes: Integers | None  # None stands for all of them
    keeps_axes: bool


class Pad(Meaning):
    pads: Shape  # what goes before each axis, and then what goes after each
    is_zero: bool


class Softmax(SameShape):
    axis: int
    with_later_axes: bool = False


class Dropout(SameShape):
    rate: Value | None
    training: Value | None


class BatchNorm(SameShape):
    """On x, a scale, a shift, a mean and a variance."""

    axis: int
    epsilon: float


class GroupNorm(SameShape):
    """On a channels-first x, and a scale and a bias for each channel."""

    groups: int | None  # None stands for one to each channel
    epsilon: float


class Normalization(Meaning):
    """LayerNorm if it is `centered`, and else RMSNorm, of x + skip + skip_bias."""

    epsilon: float
    centered: bool
    scale: Value | None
    bias: Value | None
    axis: int = -1
    skip: Value | None = None
    skip_bias: Value | None = None
    total: Value | None = None  # the output that holds that sum


class MatMul(Multiplying):
    """activation(alpha * a @ b + beta * c), where c is an optional third operand."""

    transposes: tuple[bool, bool] = (False, False)
    ranks: tuple[range, range] = (ANY_RANK, ANY_RANK)  # that a and b may have
    alpha: float = 1.0
    beta: float = 1.0
    activation: Stock | None = None  # without its operand


class QuantizedMatMul(Multiplying):
    """x @ w, for a (k, n) weight in blocks that only the host reads. Its one operand is x."""

    k: int
    n: int


class QuantizedEmbedding(Meaning):
    """Rows of a table in such blocks. Its operands are the scales, whose type it gives, and ids."""

    width: int


class Einsum(Multiplying):
    equation: str
    stretches: bool = False  # a summed axis of size 1 broadcasts


class Convolution(Meaning):
    """On an image, a filter and maybe a bias. An empty tuple stands for the default."""

    size: Shape = ()
    strides: Shape = ()
    dilations: Shape = ()
    padding: Shape | str = ()
    groups: int | None = None  # None if they follow from the image's channels
    is_depthwise: bool = False
    is_channels_first: bool = False


class TransposedConvolution(Convolution):
    """Its padding is cut off the output."""

    output_padding: Shape = ()
    output_shape: Integers = ()  # as the format lists it: the image's sides, or maybe every axis


class Pooling(Meaning):
    op: Pool  # that does the same to a channels-last image
    is_channels_first: bool = True


class Upsample(Meaning):
    op: Resize  # that does the same to a channels-last image


class Resizing(Meaning):
    """To any size. `mode` and `mapping` are as in the tagged Resample."""

    target: Value  # the scale or the size of every axis, or channels-last only the sides
    is_scaled: bool
    mode: str
    mapping: str
    is_channels_first: bool = True


class HostAttention(Meaning):
    """Attention as one op, on the queries or, if it has a `weight`, on what it projects."""

    heads: int
    kv_heads: int
    scale: float  # 0 stands for 1 / sqrt(size)
    is_causal: bool
    past: Sequence[Value] = ()
    present: Sequence[Value | None] = ()
    key: Value | None = None
    value: Value | None = None
    mask: Value | None = None  # added to the scores or, in ONNX's own op, maybe bools
    # Only ONNX's own op has these.
    is_standard: bool = False
    follows_schema: bool = False  # and not the kernel that ONNX Runtime has for earlier opsets
    softcap: float = 0.0
    keys_before: int = -1  # that a query sees, or -1 for all
    keys_after: int = -1
    # Only ONNX Runtime's ops have these.
    weight: Value | None = None
    widths: Shape = ()  # of the weight's three parts
    bias: Value | None = None  # added to the queries, keys and values
    padding: Value | None = None
    padding_value: float = 0.0

    @property
    def has_window(self) -> bool:
        return max(self.keys_before, self.keys_after) >= 0


class Rotation(SameShape):
    """Rotary positions as one op."""

    heads: int  # 0 if the shapes tell
    rotated: int  # features of a head, or 0 for all
    is_interleaved: bool
    tables: Sequence[Value]  # a cosine and a sine for each pair of features
    positions: Value | None  # rows of the tables, unless those have one for each token


class CachingAttention(Meaning):
    """Causal attention that extends its own cache, as the tagged CachedAttention does."""

    heads: int
    kv_heads: int
    scale: float  # 0 stands for 1 / sqrt(size)
    softcap: float
    window: int
    is_interleaved: bool
    parts: Sequence[Value]  # the queries, keys and values, or one input with all three
    past: Sequence[Value]
    lengths: Sequence[Value]  # each sequence's last key, and the total length
    tables: Sequence[Value]  # the cosines and sines, if it rotates


class Recurrence(Meaning):
    """An LSTM or a GRU, whose first operands are x and its two weights, in ONNX's shapes."""

    cell: str  # as in the tagged Recurrent, like `direction`
    direction: str
    units: int
    bias: Value | None
    lengths: Value | None
    initial_h: Value | None
    initial_c: Value | None


class Carried(NamedTuple):
    """A value that each step of a loop hands to the next."""

    initial: Value
    before: Value  # in the body, as is `after`
    after: Value
    final: Value | None  # if anything reads it
    shape: Sizes | None  # that the loop declares

    @property
    def is_unchanged(self) -> bool:
        return self.after.unaliased is self.before


class Items(NamedTuple):
    """A tensor of which step t of a loop reads `sequence[t]`."""

    sequence: Value
    shape: Shape | None  # that an item must have; -1 stands for any size


class Collected(NamedTuple):
    """A value of a loop's body that is stacked over the steps."""

    item: Value
    size: Value  # the number of places in the stack
    is_last: bool  # each step overwrites the first place
    stacks: Sequence[Value]


class Scan(Unknown):
    """A loop along sequences that has no effects. With an obstacle, only its body is known."""

    body: Graph
    bounds: Sequence[Value] = ()  # the least of them is the number of steps
    carried: Sequence[Carried] = ()
    items: Mapping[Value, Items] = field(default_factory=dict)  # by the item in the body
    collected: Sequence[Collected] = ()  # those that anything reads


class TaggedCall(Meaning):
    """A call that an earlier run wrote."""

    op: TaggedOp
    weights: tuple[str, ...]  # their names in the original model
    ranks: range = ANY_RANK  # that the first operand may have


class Opaque(Meaning):
    """An op that is not the host's own, or that holds a program."""

    sources: Sequence[Source]  # the stored tensors that it reads
    advice: str
    is_program: bool
