"""How ONNX spells each primitive of a stock body or of a pass's expression, in each opset."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from annc_opt.formats.onnx.io.protos import Damage
from annc_opt.formats.onnx.io.tensors import element_named
from annc_opt.formats.onnx.ops.builder import Builder
from kpgemm.shared.ops.algebra import Algebra, Elementwise, Shape
from kpgemm.shared.ops.cached_attention import CachedAttention
from kpgemm.shared.ops.conv import Conv
from kpgemm.shared.ops.matmul import Op
from kpgemm.shared.ops.pool import Pool
from kpgemm.shared.ops.recurrent import Recurrent
from kpgemm.shared.ops.resize import Resample, Resize
from kpgemm.shared.ops.weights import Pauses, Same
from kpgemm.shared.ops.window import Window

_END = 2**31 - 1


class OnnxAlgebra(Builder, Algebra[str]):
    # So each body of an image op transposes on the way in and out. Without our library, ONNX
    # Runtime inlines the bodies and cancels the transposes between them.
    takes_channels_first = True

    def onnx(self, *operands: str, op: str, **attributes: Any) -> str:
        """Any op by its own name, for an expression that only an ONNX model can lead to."""
        return self.add(op, *operands, **attributes)

    def pad(self, x: str, pads: str, filling: str) -> str:
        return self.add("Pad", x, pads, filling)

    def apply(self, function: Elementwise, *operands: str) -> str:
        match function:
            case "square" | "cube":  # ONNX Runtime fuses norms and GELUs that are spelt with Pow.
                return self.add("Pow", *operands, self.floats(2 if function == "square" else 3))
            case "relu6":
                return self.clip(operands[0], 0.0, 6.0)
            case "hard_sigmoid":
                return self.add("HardSigmoid", *operands, alpha=1 / 6, beta=0.5)
            case _:
                return self.add("IsNaN" if function == "is_nan" else function.title(), *operands)

    def cast(self, x: str, to: str) -> str:
        return self.add("Cast", x, to=element_named(to))

    def reduce(self, function: str, x: str, axis: int) -> str:
        if function == "all":
            return self.cast(self.reduce("min", self.cast(x, "float32"), axis), "bool")
        return self._add_with_lists(f"Reduce{function.title()}", x, since=18, axes=[axis])

    def softmax(self, scores: str) -> str:
        return self.add("Softmax", scores, axis=3)

    def layer_norm(self, x: str, epsilon: float, *scale_and_bias: str) -> str | None:
        if self.opset < 17:
            return None
        return self.add("LayerNormalization", x, *scale_and_bias, epsilon=epsilon)

    def leaky_relu(self, x: str, slope: float) -> str:
        return self.add("LeakyRelu", x, alpha=slope)

    def clip(self, x: str, low: float, high: float) -> str:
        if self.opset < 11:
            return self.add("Clip", x, min=low, max=high)
        return self.add("Clip", x, self.floats(low), self.floats(high))

    def prelu(self, x: str, slopes: str) -> str:
        return self.add("PRelu", x, slopes)

    def activate(self, activation: str | None, x: str) -> str:
        if activation in ("gelu", "gelu-tanh") and self.opset >= 20:
            return self.add("Gelu", x, approximate="none" if activation == "gelu" else "tanh")
        return super().activate(activation, x)

    def shape(self, x: str) -> str:
        return self.add("Shape", x)

    def item(self, sizes: str, index: int) -> str:
        return self.gather(sizes, self.integers(index))

    def append(self, sizes: str, values: Shape) -> str:
        return self.concat(sizes, self.integers(values), axis=0) if values else sizes

    def range(self, stop: str) -> str:
        return self.add("Range", self.integers(0), stop, self.integers(1))

    def reshape(self, x: str, shape: str, zero_copies: bool = True) -> str:
        if zero_copies or self.opset < 14:
            return self.add("Reshape", x, shape)
        return self.add("Reshape", x, shape, allowzero=1)

    def target_shape(self, shape: Shape) -> str:
        return self.integers([0 if isinstance(size, Same) else size for size in shape])

    def reshape_end(self, x: str, axes: int, sizes: Shape, rank: int | None) -> str:
        if rank is None:
            return super().reshape_end(x, axes, sizes, rank)
        return self.reshape_to(x, (*[0] * (rank - axes), *sizes))

    def squeeze(self, x: str, axis: int) -> str:
        return self._add_with_lists("Squeeze", x, since=13, axes=[axis])

    def unsqueeze(self, x: str, axes: Shape) -> str:
        return self._add_with_lists("Unsqueeze", x, since=13, axes=axes)

    def expand(self, x: str, shape: str) -> str:
        return self.add("Expand", x, shape)

    def transpose(self, x: str, perm: Shape) -> str:
        return x if list(perm) == sorted(perm) else self.add("Transpose", x, perm=perm)

    def slice(self, x: str, axis: int, start: int, stop: int | None) -> str:
        ends = [_END if stop is None else stop]
        return self._add_with_lists("Slice", x, since=10, starts=[start], ends=ends, axes=[axis])

    def corner(self, x: str, shape: Shape) -> str:
        return self._add_with_lists("Slice", x, since=10, starts=[0] * len(shape), ends=shape)

    def split(self, x: str, axis: int, sizes: Shape) -> Sequence[str]:
        if self.opset < 13:
            return self.add_node("Split", [x], len(sizes), axis=axis, split=sizes).output
        return self.add_node("Split", [x, self.integers(sizes)], len(sizes), axis=axis).output

    def concat(self, *parts: str, axis: int) -> str:
        return self.add("Concat", *parts, axis=axis)

    def gather(self, x: str, indices: str, axis: int = 0) -> str:
        return self.add("Gather", x, indices, axis=axis or None)

    def pad_zeros(self, x: str, pads: Shape) -> str:
        return self._add_with_lists("Pad", x, since=11, pads=pads)

    def widen(self, halves: str, element: str, pause: Pauses[str]) -> str:
        """bfloat16 is stored as its bits, which are looked up in a table of all their values."""
        if element != "bfloat16":
            return super().widen(halves, element, pause)
        bits = self.cast(halves, "int32")
        # Each sign and exponent has a row of the table: first + step * fraction.
        first = (np.arange(256, dtype=np.uint32) << 23).view(np.float32)
        step = np.ldexp(1.0, np.maximum(np.arange(256), 1) - 134)
        step[255] = np.finfo(np.float32).min  # overflows against infinity, which makes the NaNs
        firsts, steps = (self.floats(np.concatenate([e, -e])[:, None]) for e in (first, step))
        table = self.add("Add", firsts, self.add("Mul", steps, self.floats(np.arange(128))))
        return self.gather(pause(self.reshape_to(table, (-1,))), bits)

    def matmul(self, a: str, b: str) -> str:
        return self.add("MatMul", a, b)

    def product(self, op: Op, x: str, weight: str) -> str:
        """We only tag a transposed x of rank 2."""
        x = self.transpose(x, (1, 0)) if op.transposed else x
        return self.matmul(weight, x) if op.format.is_left else self.matmul(x, weight)

    def recur(self, op: Recurrent, inputs: Mapping[str, str]) -> str:
        if op.keras:
            raise Damage("only a TensorFlow model can hold a recurrent layer in Keras's form")
        order = "x", "weight0", "weight1", "bias", "lengths", "initial_h", "initial_c"
        listed = _listed([inputs.get(name) for name in order])
        attributes = {"hidden_size": op.units, "direction": op.direction}
        attributes |= {"linear_before_reset": 1} if op.cell == "gru-linear" else {}
        op_type = "LSTM" if op.cell == "lstm" else "GRU"
        return self.add_node(op_type, listed, len(op.outputs), **attributes).output[0]

    def attend_with_cache(self, op: CachedAttention, inputs: Sequence[str | None]) -> str:
        return self.add_node(
            "GroupQueryAttention",
            _listed(inputs),
            len(op.outputs),
            domain="com.microsoft",
            num_heads=op.heads,
            kv_num_heads=op.kv_heads,
            scale=float(op.scale),
            softcap=float(op.cap),
            local_window_size=op.window or -1,
            do_rotary=int(op.rotary),
            rotary_interleaved=int(op.interleaved),
        ).output[0]

    def rotate(self, op: CachedAttention, heads: int, *inputs: str) -> str:
        return self.add(
            "RotaryEmbedding",
            *inputs,
            domain="com.microsoft",
            num_heads=heads,
            rotary_embedding_dim=op.positioned,
            interleaved=int(op.interleaved),
        )

    def convolve(self, op: Conv, image: str, packed: str, bias: str | None) -> str:
        rank = op.window.rank
        plain = self.weight(packed, op.format, op.filter_shape, (rank + 1, rank, *range(rank)))
        inputs = [image, plain, bias] if bias else [image, plain]
        return self.add("Conv", *inputs, group=op.groups, **_window_attributes(op.window))

    def convolve_transposed(self, op: Conv, image: str, packed: str, bias: str | None) -> str:
        """ONNX's filter is (channels, filters / groups, *size)."""
        assert op.spread
        window, width = op.spread.window, op.output_channels // op.groups
        depth, rank = op.channels // op.groups, window.rank
        if 1 in (op.groups, depth):
            shape, axes = (op.channels, *window.size, width), (0, rank + 1, *range(1, rank + 1))
            plain = self.weight(packed, op.format, shape, axes)
        else:
            shape, axes = (depth, op.groups, op.spread.taps, width), (1, 0, 3, 2)
            grouped = self.weight(packed, op.format, shape, axes)
            plain = self.reshape_to(grouped, (op.channels, width, *window.size))
        inputs = [image, plain, bias] if bias else [image, plain]
        attributes = _window_attributes(window) | {"output_padding": op.spread.output_padding}
        return self.add("ConvTranspose", *inputs, group=op.groups, **attributes)

    def pool(self, op: Pool, image: str) -> str:
        assert op.window
        attributes = _window_attributes(op.window)
        # Older opsets lack these attributes, and their models never need them.
        if max(op.window.dilations) == 1:
            del attributes["dilations"]
        attributes |= {"ceil_mode": 1} if op.ceil else {}
        attributes |= {"count_include_pad": 1} if op.counts_padding or op.counts_window else {}
        return self.add(f"{op.mode.title()}Pool", image, **attributes)

    def resize(self, op: Resize, image: str) -> str:
        scales = [1.0, 1.0, *map(float, op.scales)]
        if self.opset < 9:
            return self.add("Upsample", image, scales=scales)
        if self.opset < 11:
            return self.add("Upsample" if self.opset == 9 else "Resize", image, self.floats(scales))
        mapping = "align_corners" if op.mode == "linear-corners" else "half_pixel"
        attributes = {"mode": "linear", "coordinate_transformation_mode": mapping}
        if op.mode == "nearest":
            attributes = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        region = "" if self.opset >= 13 else self.floats([])
        return self.add("Resize", image, region, self.floats(scales), **attributes)

    def resample(self, op: Resample, image: str, target: str) -> str:
        mode = "linear" if op.mode == "linear" else "nearest"
        if self.opset < 11:
            return self.add("Upsample" if self.opset == 9 else "Resize", image, target, mode=mode)
        absent = "" if self.opset >= 13 else self.floats([])
        targets = [target]
        if not op.scaled:
            kept = self.slice(self.shape(image), 0, 0, 2)
            targets = [
                absent,
                self.concat(kept, self.slice(self.shape(target), 0, 2, None), axis=0),
            ]
        attributes = {"mode": mode, "coordinate_transformation_mode": op.mapping}
        attributes |= {"nearest_mode": op.mode} if mode == "nearest" else {}
        return self.add("Resize", image, absent, *targets, **attributes)

    def _add_with_lists(self, op_type: str, x: str, since: int, **lists: Sequence[int]) -> str:
        """The lists are attributes, until the opset `since` makes them inputs in this order."""
        if self.opset < since:
            return self.add(op_type, x, **lists)
        return self.add(op_type, x, *map(self.integers, lists.values()))


def _window_attributes(window: Window) -> dict[str, Any]:
    sizes = {"kernel_shape": window.size, "strides": window.strides, "dilations": window.dilations}
    if isinstance(window.padding, str):
        return {**sizes, "auto_pad": window.padding.upper().replace("-", "_")}
    return {**sizes, "pads": window.padding}


def _listed(inputs: Sequence[str | None]) -> list[str]:
    """An absent input has an empty name, or none if no later one is given."""
    names = [name or "" for name in inputs]
    while not names[-1]:
        names.pop()
    return names
