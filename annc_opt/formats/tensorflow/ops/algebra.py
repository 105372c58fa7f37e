"""How TensorFlow spells each primitive of a stock body or of a pass's expression."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from annc_opt.formats.tensorflow.analysis.graph import GraphError, Output
from annc_opt.formats.tensorflow.analysis.view import dtype_of
from annc_opt.formats.tensorflow.edit.builder import Builder, type_attr
from kpgemm.shared.ops.algebra import Algebra, Elementwise, Shape
from kpgemm.shared.ops.conv import Conv
from kpgemm.shared.ops.matmul import Op
from kpgemm.shared.ops.pool import Pool
from kpgemm.shared.ops.resize import Resize
from kpgemm.shared.ops.spread import Spread

_RENAMED = {
    "add": "AddV2",
    "and": "LogicalAnd",
    "div": "RealDiv",
    "is_nan": "IsNan",
    "where": "SelectV2",
}
_ROW_AXIS = 1


class TensorFlowAlgebra(Builder, Algebra[Output]):
    takes_channels_first = False

    def integers(self, values: ArrayLike) -> Output:
        return self.constant(values, np.int32)

    def apply(self, function: Elementwise, *operands: Output) -> Output:
        if function == "cube":  # Pow is many times slower.
            return self.add("Mul", self.add("Square", *operands), *operands)
        if function == "hard_sigmoid":
            clipped = self.add("Relu6", self.add("AddV2", *operands, self.floats(3)))
            return self.add("Mul", clipped, self.floats(1 / 6))
        return self.add(_RENAMED.get(function, function.title()), *operands)

    def cast(self, x: Output, to: str) -> Output:
        return self.add("Cast", x, DstT=type_attr(to))

    def reduce(self, function: str, x: Output, axis: int) -> Output:
        return self.add(function.title(), x, self.integers(axis), keep_dims=True)

    def softmax(self, scores: Output) -> Output:
        return self.add("Softmax", scores)

    def leaky_relu(self, x: Output, slope: float) -> Output:
        return self.add("LeakyRelu", x, alpha=slope)

    def clip(self, x: Output, low: float, high: float) -> Output:
        return self.add("Minimum", self.add("Maximum", x, self.floats(low)), self.floats(high))

    def shape(self, x: Output) -> Output:
        return self.add("Shape", x, out_type=type_attr(np.int32))

    def long_shape(self, x: Output) -> Output:
        return self.add("Shape", x, out_type=type_attr(np.int64))

    def item(self, sizes: Output, index: int) -> Output:
        bounds = map(self.integers, ([index], [index + 1], [1]))
        return self.add("StridedSlice", sizes, *bounds, shrink_axis_mask=1)

    def append(self, sizes: Output, values: Shape) -> Output:
        return self.concat(sizes, self.constant(values, dtype_of(sizes)), axis=0)

    def range(self, stop: Output) -> Output:
        start, step = (self.constant(each, dtype_of(stop)) for each in (0, 1))
        return self.add("Range", start, stop, step)

    def reshape(self, x: Output, shape: Output, zero_copies: bool = False) -> Output:
        assert not zero_copies, "TensorFlow takes a size of 0 as it is"
        return self.add("Reshape", x, shape)

    def squeeze(self, x: Output, axis: int) -> Output:
        return self.add("Squeeze", x, squeeze_dims=[axis])

    def unsqueeze(self, x: Output, axes: Shape) -> Output:
        for axis in axes:
            x = self.add("ExpandDims", x, self.integers(axis))
        return x

    def expand(self, x: Output, shape: Output) -> Output:
        return self.add("BroadcastTo", x, shape)

    def transpose(self, x: Output, perm: Shape) -> Output:
        return self.add("Transpose", x, self.integers(perm))

    def slice(self, x: Output, axis: int, start: int, stop: int | None) -> Output:
        """The other axes are masked. An ellipsis comes first where the axis counts from the end."""
        at, count = (axis, axis + 1) if axis >= 0 else (1, 1 - axis)
        begin, end = np.zeros((2, count), np.int32)
        begin[at], end[at] = start, stop or 0
        ellipsis = int(axis < 0)
        others = (1 << count) - 1 - (1 << at) - ellipsis
        masks = {
            "begin_mask": others,
            "end_mask": others | (stop is None) << at,
            "ellipsis_mask": ellipsis,
        }
        bounds = map(self.integers, (begin, end, np.ones_like(begin)))
        return self.add("StridedSlice", x, *bounds, **{k: v for k, v in masks.items() if v})

    def corner(self, x: Output, shape: Shape) -> Output:
        return self.add("Slice", x, self.integers([0] * len(shape)), self.integers(shape))

    def split(self, x: Output, axis: int, sizes: Shape) -> Sequence[Output]:
        operands = x, self.constant(sizes, np.int64), self.integers(axis)
        first = self.add("SplitV", *operands, num_split=len(sizes))
        return [first._replace(position=at) for at in range(len(sizes))]

    def concat(self, *parts: Output, axis: int) -> Output:
        return self.add("ConcatV2", *parts, self.integers(axis))

    def gather(self, x: Output, indices: Output, axis: int = 0) -> Output:
        return self.add("GatherV2", x, indices, self.integers(axis))

    def pad_zeros(self, x: Output, pads: Shape) -> Output:
        return self.add("Pad", x, self.integers(np.reshape(pads, (2, -1)).T))

    def matmul(self, a: Output, b: Output) -> Output:
        return self.add("BatchMatMulV2", a, b)

    def product(self, op: Op, x: Output, weight: Output) -> Output:
        """x may be a vector only where the weight is one right operand and x is not transposed."""
        if op.format.is_left:
            return self.add("BatchMatMulV2", weight, x, adj_y=op.transposed)
        if op.format.stack or op.transposed:
            return self.add("BatchMatMulV2", x, weight, adj_x=op.transposed)
        # Unlike BatchMatMul, this takes a vector, and runs a whole batch as one product.
        return self.add("Einsum", x, weight, equation="...k,kn->...n")

    def convolve(self, op: Conv, image: Output, packed: Output, bias: Output | None) -> Output:
        """A 1-D convolution is a 2-D one on an image of one row."""
        window = op.window
        if window.padding == "same-lower":
            raise GraphError("TensorFlow has no convolution that pads more at the start")
        if not isinstance(window.padding, str) and any(window.padding):
            before, after = window.padding[: window.rank], window.padding[window.rank :]
            image = self.pad_zeros(image, (0, *before, 0, 0, *after, 0))
        # The depthwise kernel wants equal strides, and ignores dilations.
        is_plain = len(set(window.strides)) == 1 and max(window.dilations) == 1
        is_depthwise = op.groups == op.channels > 1 and is_plain
        depth = op.channels if is_depthwise else op.channels // op.groups
        filters = op.filters // op.channels if is_depthwise else op.filters
        y = self.add(
            "DepthwiseConv2dNative" if is_depthwise else "Conv2D",
            self.unsqueeze(image, (_ROW_AXIS,)) if window.rank == 1 else image,
            self.weight(packed, op.format, (*(1, *window.size)[-2:], depth, filters)),
            strides=(1, window.strides[0], window.strides[-1], 1),  # one row ignores its stride
            dilations=(1, *(1, *window.dilations)[-2:], 1),
            padding="SAME" if isinstance(window.padding, str) else "VALID",
        )
        y = self.squeeze(y, _ROW_AXIS) if window.rank == 1 else y
        return self.add("AddV2", y, bias) if bias else y

    def convolve_transposed(
        self, op: Conv, image: Output, packed: Output, bias: Output | None
    ) -> Output:
        """The op wants its output's shape, and a filter of (*size, filters, channels)."""
        assert op.spread
        if op.groups > 1:
            raise GraphError("a TensorFlow model cannot hold a transposed convolution in groups")
        is_line = op.window.rank == 1
        spread = op.spread.on_one_row() if is_line else op.spread
        image = self.unsqueeze(image, (_ROW_AXIS,)) if is_line else image
        window, given = spread.window, self.shape(image)
        sizes = [self.item(given, 0)]
        for axis, growth in enumerate(spread.output_sizes((0, 0))):
            scaled = self.add(
                "Mul", self.item(given, 1 + axis), self.integers(window.strides[axis])
            )
            sizes.append(self.add("AddV2", scaled, self.integers(growth)))
        shape = (op.channels, *window.size, op.output_channels)
        y = self.add(
            "Conv2DBackpropInput",
            self.add("Pack", *sizes, self.integers(op.output_channels)),
            self.weight(packed, op.format, shape, (1, 2, 3, 0)),
            image,
            strides=(1, *window.strides, 1),
            dilations=(1, *window.dilations, 1),
            **_padding_attributes(spread),
        )
        y = self.squeeze(y, _ROW_AXIS) if is_line else y
        return self.add("AddV2", y, bias) if bias else y

    def pool(self, op: Pool, image: Output) -> Output:
        window = op.window
        is_plain = op == Pool(op.mode, window, whole_windows=True)
        if not (window and is_plain and window.dilations == (1, 1)) or (
            window.padding not in ("same-upper", (0, 0, 0, 0))
        ):
            raise GraphError("TensorFlow has no such pool")
        return self.add(
            "MaxPool" if op.mode == "max" else "AvgPool",
            image,
            ksize=(1, *window.size, 1),
            strides=(1, *window.strides, 1),
            padding="SAME" if isinstance(window.padding, str) else "VALID",
        )

    def resize(self, op: Resize, image: Output) -> Output:
        if len(op.scales) != 2:
            raise GraphError("TensorFlow resizes only images of two axes")
        sides = self.add("Mul", self.slice(self.shape(image), 0, 1, 3), self.integers(op.scales))
        name = "ResizeNearestNeighbor" if op.mode == "nearest" else "ResizeBilinear"
        corners = op.mode == "linear-corners"
        return self.add(name, image, sides, align_corners=corners, half_pixel_centers=not corners)


def _padding_attributes(spread: Spread) -> dict[str, Any]:
    """By name where one fits, since oneDNN's fast kernel takes no explicit padding."""
    (top, left), (bottom, right) = spread.crops
    if not any(spread.window.padding):
        return {"padding": "VALID"}
    same, pixel = replace(spread.window, padding="same-upper"), (1, 1)
    sides = spread.output_sizes(pixel)
    if same.pads(sides) == spread.window.padding and same.output_sizes(sides) == pixel:
        return {"padding": "SAME"}
    return {"padding": "EXPLICIT", "explicit_paddings": (0, 0, top, bottom, left, right, 0, 0)}
