"""Seeded random graphs of convolutions and of the ops that lie between them."""

import math
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx_models.harness import NEWEST_OPSET

OPSETS = range(7, NEWEST_OPSET + 1)


class Image(NamedTuple):
    name: str
    channels: int
    sides: tuple


def _rounded_up(side, axis, window):
    """The side after a pool with ceil_mode. No window starts in the padding after the image."""
    before, after = window["pads"][axis :: len(window["strides"])]
    extent = (window["kernel_shape"][axis] - 1) * window.get("dilations", (1, 1))[axis] + 1
    stride = window["strides"][axis]
    return min(-(-(side + before + after - extent) // stride) + 1, -(-(side + before) // stride))


class Network:
    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.opset = self.pick(*OPSETS)
        self.rank = self.pick(1, 2, 2, 2)
        self.nodes, self.weights = [], []
        sides = tuple(self.between(5, 20) for _ in range(self.rank))
        self.input = Image("x", self.pick(1, 3, 8, 17, 32), sides)
        self.images = [self.input]
        self.batches = (1, 2)

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def between(self, low, high):
        return int(self.random.integers(low, high + 1))

    def constant(self, array):
        self.weights.append(numpy_helper.from_array(np.asarray(array), f"w{len(self.weights)}"))
        return self.weights[-1].name

    def normal(self, *shape, scale=1.0, mean=0.0):
        return self.constant(np.float32(mean + scale * self.random.standard_normal(shape)))

    def number(self, value):
        return self.constant(np.float32(value))

    def op(self, kind, *inputs, outputs=1, **attributes):
        names = [f"{kind}{len(self.nodes)}_{at}" for at in range(outputs)]
        self.nodes.append(helper.make_node(kind, inputs, names, names[0], **attributes))
        return names[0] if outputs == 1 else names

    def listed(self, kind, x, since, outputs=1, **lists):
        """Lists of integers are attributes until the opset `since`, and then inputs."""
        others = {key: lists.pop(key) for key in ("axis", "mode") if key in lists}
        if self.opset < since:
            return self.op(kind, x, outputs=outputs, **lists, **others)
        given = [self.constant(np.int64(each)) for each in lists.values()]
        return self.op(kind, x, *given, outputs=outputs, **others)

    def window(self, x, dilates):
        """The attributes of a window that fits the image, and the sides of its result."""
        size = [self.pick(1, 2, 3, 3, 3, 5) for _ in x.sides]
        size = self.pick(size, [3] * self.rank, [size[0]] * self.rank)
        strides = [self.pick(1, 1, 1, 2, 3) if side > 4 else 1 for side in x.sides]
        strides = self.pick(strides, [1] * self.rank)
        attributes = {"kernel_shape": size, "strides": strides}
        if self.pick(0, 0, 0, 1) and all(s <= k for s, k in zip(strides, size, strict=True)):
            attributes["auto_pad"] = self.pick("SAME_UPPER", "SAME_LOWER")
            return attributes, tuple(-(-a // s) for a, s in zip(x.sides, strides, strict=True))
        dilations = [self.pick(1, 1, 1, 2) if dilates else 1 for _ in size]
        pads = [self.between(0, k - 1) for k in size * 2]
        sides = tuple(
            (side + pads[at] + pads[self.rank + at] - (size[at] - 1) * dilations[at] - 1)
            // strides[at]
            + 1
            for at, side in enumerate(x.sides)
        )
        if min(sides) < 1:
            return self.window(x, dilates)
        return attributes | {"pads": pads} | ({"dilations": dilations} if dilates else {}), sides

    def conv(self, x):
        attributes, sides = self.window(x, dilates=True)
        groups = self.pick(1, 1, 1, x.channels, math.gcd(x.channels, 4))
        filters = groups * (self.pick(1, 4, 16, 19, 32) if groups < 5 else self.pick(1, 1, 2))
        shape = (filters, x.channels // groups, *attributes["kernel_shape"])
        inputs = [x.name, self.normal(*shape, scale=math.prod(shape[1:]) ** -0.5)]
        inputs += [self.normal(filters)] * self.pick(0, 1)
        y = Image(self.op("Conv", *inputs, group=groups, **attributes), filters, sides)
        for step in (self.batch_norm, self.scale, self.combine, self.activation):
            y = step(y) if self.pick(0, 1) else y
        return y

    def batch_norm(self, x):
        statistics = [self.normal(x.channels, scale=0.1, mean=mean) for mean in (1, 0, 0, 1)]
        return x._replace(name=self.op("BatchNormalization", x.name, *statistics))

    def scale(self, x):
        shape = self.pick((), (x.channels, *[1] * self.rank), (1, 1, *x.sides), x.sides[-1:])
        operand = self.normal(*shape, scale=0.1, mean=1)
        return x._replace(name=self.op(self.pick("Mul", "Add", "Sub", "Div"), x.name, operand))

    def combine(self, x):
        fitting = [each for each in self.images if each[1:] == x[1:]] or [x]
        kind = self.pick("Add", "Add", "Sub", "Max")
        return x._replace(name=self.op(kind, self.pick(*fitting).name, x.name))

    def clip(self, name):
        if self.opset < 11:
            return self.op("Clip", name, min=0.0, max=6.0)
        return self.op("Clip", name, self.number(0), self.number(6))

    def activation(self, x):
        op, y = self.op, x.name
        spellings = (
            lambda: op(self.pick("Relu", "Sigmoid", "Tanh", "Elu", "HardSigmoid"), y),
            lambda: op("LeakyRelu", y, alpha=0.1),
            lambda: op("PRelu", y, self.normal(self.pick(1, x.channels), *[1] * self.rank)),
            lambda: op("Mul", y, op("Sigmoid", y)),
            lambda: op("Mul", op("HardSigmoid", y, alpha=1 / 6), y),
            lambda: op(
                "Div", op("Mul", y, self.clip(op("Add", y, self.number(3)))), self.number(6)
            ),
            lambda: self.clip(y),
            lambda: op("Add", y, op("Pow", op("Sin", op("Tanh", y)), self.number(2))),
        )
        return x._replace(name=self.pick(*spellings)())

    def pool(self, x):
        kind = self.pick("MaxPool", "AveragePool")
        attributes, sides = self.window(
            x, dilates=kind == "MaxPool" and self.opset >= 10 and min(x.sides) > 2
        )
        if kind == "AveragePool":
            attributes["count_include_pad"] = self.pick(0, 1)
        if self.opset >= 10 and "pads" in attributes and not self.pick(0, 0, 1):
            attributes["ceil_mode"] = 1
            sides = tuple(_rounded_up(side, at, attributes) for at, side in enumerate(x.sides))
        return Image(self.op(kind, x.name, **attributes), x.channels, sides)

    def excite(self, x):
        if self.pick(0, 1):
            pooled = self.op(self.pick("GlobalAveragePool", "GlobalMaxPool"), x.name)
        else:
            axes = self.pick([1], list(range(-self.rank, 0)), [2])
            pooled = self.listed(self.pick("ReduceMean", "ReduceMax"), x.name, 18, axes=axes)
        return x._replace(name=self.op("Mul", x.name, self.op("Sigmoid", pooled)))

    def concat(self, x):
        other = self.pick(*(each for each in self.images if each.sides == x.sides))
        axis = self.pick(1, -1 - self.rank) if self.opset >= 11 else 1
        name = self.op("Concat", x.name, other.name, axis=axis)
        return Image(name, x.channels + other.channels, x.sides)

    def split(self, x):
        if x.channels == 1:
            return self.conv(x)
        first = self.between(1, x.channels - 1)
        if self.pick(0, 1):
            name = self.listed("Slice", x.name, 10, starts=[0], ends=[first], axes=[1])
            return Image(name, first, x.sides)
        a, b = self.listed("Split", x.name, 13, 2, axis=1, split=[first, x.channels - first])
        self.images.append(Image(a, first, x.sides))
        return Image(b, x.channels - first, x.sides)

    def pad(self, x):
        before, after = ([self.between(0, min(side - 1, 2)) for side in x.sides] for _ in "ab")
        mode = self.pick("constant", "constant", "reflect", "edge")
        name = self.listed("Pad", x.name, 11, pads=[0, 0, *before, 0, 0, *after], mode=mode)
        sides = tuple(map(sum, zip(x.sides, before, after, strict=True)))
        return self.conv(Image(name, x.channels, sides))

    def resize(self, x):
        scales = [self.pick(1, 2, 2, 3) if side < 16 else 1 for side in x.sides]
        factors = np.float32([1, 1, *scales])
        if self.opset < 9:
            name = self.op("Upsample", x.name, scales=factors.tolist())
        elif self.opset < 11:
            name = self.op(
                "Upsample" if self.opset == 9 else "Resize", x.name, self.constant(factors)
            )
        else:
            mapping = self.pick("half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel")
            sizes = np.int64([1, x.channels, *np.multiply(x.sides, scales)])
            given = self.pick([factors], [factors], [np.float32([]), sizes])
            self.batches = self.batches[:1] if len(given) > 1 else self.batches
            name = self.op(
                "Resize",
                x.name,
                *map(self.constant, (np.float32([]), *given)),
                mode=self.pick("nearest", "linear"),
                coordinate_transformation_mode=mapping,
                nearest_mode=self.pick("floor", "round_prefer_floor"),
            )
        return Image(name, x.channels, tuple(a * b for a, b in zip(x.sides, scales, strict=True)))

    def resize_like(self, x):
        """To the size of an earlier image, which is only known at run time."""
        if self.opset < 11:
            return self.resize(x)
        other, nothing = self.pick(*self.images), self.constant(np.float32([]))
        parts = (
            self.listed("Slice", self.op("Shape", each.name), 10, starts=[start], ends=[start + 2])
            for each, start in ((x, 0), (other, 2))
        )
        name = self.op(
            "Resize",
            *(x.name, nothing, nothing, self.op("Concat", *parts, axis=0)),
            mode=self.pick("nearest", "linear"),
            coordinate_transformation_mode=self.pick("half_pixel", "asymmetric", "align_corners"),
            nearest_mode=self.pick("floor", "round_prefer_floor"),
        )
        return Image(name, x.channels, other.sides)

    def normalize(self, x):
        """Epsilon is large, or a nearly constant image would magnify each rounding."""
        groups, y = self.pick(x.channels, math.gcd(x.channels, 4)), x.name
        if is_reshaped := groups < x.channels or self.pick(0, 1):
            y = self.op("Reshape", y, self.constant(np.int64([0, groups, -1])))
        y = self.op(
            "InstanceNormalization", y, self.normal(groups), self.normal(groups), epsilon=0.1
        )
        y = self.op("Reshape", y, self.op("Shape", x.name)) if is_reshaped else y
        return self.activation(x._replace(name=y))

    def flatten(self, x):
        """The pixels in one line, and back."""
        line = self.op("Reshape", x.name, self.constant(np.int64([0, x.channels, -1])))
        return x._replace(name=self.op("Reshape", self.op("Tanh", line), self.op("Shape", x.name)))

    def detour(self, x):
        """Ops that a region ends at, or that it meets at its edge."""
        if self.pick(0, 1):
            return x._replace(name=self.op("Reshape", x.name, self.op("Shape", x.name)))
        last = self.op("Transpose", x.name, perm=[0, *range(2, self.rank + 2), 1])
        mixed = self.op("Add", last, self.normal(x.channels)) if self.pick(0, 1) else last
        mixed = self.op("Softmax", mixed, axis=self.rank + 1) if self.pick(0, 1) else mixed
        order = [0, self.rank + 1, *range(1, self.rank + 1)]
        return x._replace(name=self.op("Transpose", mixed, perm=order))

    def model(self):
        steps = (self.pool, self.excite, self.concat, self.split, self.pad, self.resize)
        steps += (self.resize_like, self.normalize, self.flatten, self.activation)
        steps += (self.detour, self.batch_norm, self.scale, self.combine, *[self.conv] * 6)
        self.images.append(self.conv(self.input))
        for _ in range(self.between(0, 9)):
            self.images.append(self.pick(*steps)(self.pick(*self.images[-2:], self.images[-1])))
        read = {name for node in self.nodes for name in node.input}
        results = [
            each for each in self.images[1:] if each.name not in read or not self.pick(*range(6))
        ]

        batch = "N" if len(self.batches) > 1 else 1

        def declared(name, *shape):
            return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [batch, *shape])

        sides = self.pick(self.input.sides, [None] * self.rank)
        inputs = [declared("x", self.input.channels, *sides)]
        outputs = [declared(each.name, *[None] * (self.rank + 1)) for each in results]
        graph = helper.make_graph(self.nodes, "random", inputs, outputs, self.weights)
        opsets = [helper.make_opsetid("", self.opset)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=8)

    def feeds(self):
        shape = (self.input.channels, *self.input.sides)
        return [{"x": self.random.standard_normal((n, *shape), np.float32)} for n in self.batches]
