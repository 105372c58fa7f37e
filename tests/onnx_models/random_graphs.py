"""Seeded random models, crowded with near misses of everything that we pack, fold or fuse."""

import random

import numpy as np
from onnx_models.harness import NEWEST_OPSET, build, function, integers

# Few sizes, so that axes are often equal by accident.
SIZES = (1, 3, 3, 5, 18)
ACTIVATIONS = (
    "{y} = Relu({x})",
    "{y} = Tanh({x})",
    "{y}a = Sigmoid({x}) {y} = Mul({y}a, {x})",
    "{y}a = Div({x}, root) {y}b = Erf({y}a) {y}c = Add({y}b, one) {y}d = Mul({x}, {y}c)"
    " {y} = Mul({y}d, half)",
)


class RandomModel:
    """Values are (name, shape), and the shapes are concrete: the batch is one of SIZES too."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.numbers = np.random.default_rng(seed)
        self.opset = self.random.randint(7, NEWEST_OPSET)
        self.weights = {"root": np.float32(2**0.5), "one": np.float32(1), "half": np.float32(0.5)}
        self.lines, self.functions, self.constants = [], [], []
        self.values = [(f"x{i}", self.shape(self.random.randint(1, 3))) for i in range(2)]
        self.feed = {name: self.array(shape) for name, shape in self.values}
        self.count = 0
        steps = [self.matmul, self.matmul, self.gemm, self.arithmetic, self.arithmetic]
        steps += [self.arithmetic, self.normalization, self.activation, self.branch, self.call]
        for _ in range(self.random.randint(3, 14)):
            self.random.choice(steps)(*(self.values[-1] if self.chance(0.8) else self.any_value()))
        self.emit("Neg({})", self.values[-1][1], self.values[-1][0])

    def build(self):
        inputs = ", ".join(
            f"float[{self.declared(name, array.shape)}] {name}" for name, array in self.feed.items()
        )
        names = [name for name, _ in self.values[2:-1] + self.constants if self.chance(0.12)]
        return build(
            "\n".join(self.lines),
            inputs,
            " ".join([self.values[-1][0], *names]),
            self.opset,
            8 if self.functions else self.random.choice([3, 7] if self.opset < 9 else [7, 10]),
            "".join(self.functions),
            **self.weights,
        )

    def declared(self, name, shape):
        if self.chance(0.15):
            return ""
        axes = [self.random.choice([size, size, "?", f"size{size}"]) for size in shape]
        return ",".join(map(str, axes))

    def chance(self, probability):
        return self.random.random() < probability

    def shape(self, rank):
        return tuple(self.random.choice(SIZES) for _ in range(rank))

    def array(self, shape):
        return np.asarray(self.numbers.uniform(-1, 1, shape), np.float32)

    def any_value(self):
        return self.random.choice(self.values)

    def name(self):
        self.count += 1
        return f"v{self.count}"

    def emit(self, call, shape, *inputs):
        self.lines.append(f"{(name := self.name())} = {call.format(*inputs)}")
        self.values.append((name, tuple(shape)))

    def stored(self, array):
        self.weights[name := self.name()] = array
        return name

    def constant(self, shape):
        """An earlier one, a view of a new one, or a plain new one."""
        earlier = [name for name, other in self.constants if other == shape]
        if earlier and self.chance(0.4):
            return self.random.choice(earlier)
        if shape and self.chance(0.3):
            axes = self.random.sample(range(len(shape)), len(shape))
            source = self.constant(tuple(shape[axis] for axis in np.argsort(axes)))
            self.lines.append(f"{(name := self.name())} = Transpose<perm={axes}>({source})")
        elif shape and self.chance(0.2):
            source, target = self.constant(shape[::-1]), self.stored(integers(*shape))
            self.lines.append(f"{(name := self.name())} = Reshape({source}, {target})")
        else:
            name = self.stored(self.array(shape))
        self.constants.append((name, shape))
        return name

    def broadcastable(self, shape, extra_axes=1):
        shape = (*self.shape(extra_axes), *shape)[self.random.randint(0, len(shape) + extra_axes) :]
        kept = self.random.choice([len(shape) - 1, len(shape) - 1, len(shape) - 2])
        return tuple(n if i == kept or self.chance(0.15) else 1 for i, n in enumerate(shape))

    def matmul(self, x, shape, call="MatMul({}, {})"):
        if not shape:
            return
        is_left = self.chance(0.3)
        k, n = shape[-2 if is_left and len(shape) > 1 else -1], self.random.choice(SIZES)
        w = (n, k) if is_left else (k, n)
        if self.chance(0.2):
            w = (*self.broadcastable(shape[:-2]), *w)
        elif self.chance(0.1):
            w = (k,)
        operands = [(x, shape), (self.constant(w), w)][:: -1 if is_left else 1]
        result = np.matmul(*(np.zeros(size) for _, size in operands))
        self.emit(call, result.shape, *(name for name, _ in operands))

    def gemm(self, x, shape):
        if len(shape) != 2:
            return
        is_left, flip_x, flip_w = (self.chance(0.4) for _ in range(3))
        rows, columns = shape[:: -1 if flip_x else 1]
        n = self.random.choice(SIZES)
        w, result = ((n, rows), (n, columns)) if is_left else ((columns, n), (rows, n))
        operands = [(x, flip_x), (self.constant(w[:: -1 if flip_w else 1]), flip_w)]
        (a, flip_a), (b, flip_b) = operands[:: -1 if is_left else 1]
        alpha, beta = (self.random.choice([1.0, 1.0, 1.0, 0.0, -0.6]) for _ in range(2))
        attributes = f"transA={flip_a:d}, transB={flip_b:d}, alpha={alpha}, beta={beta}"
        c = self.constant(self.broadcastable(result, 0))
        self.emit(f"Gemm<{attributes}>({a}, {b}, {c})", result)

    def arithmetic(self, x, shape):
        op = self.random.choice(["Add", "Add", "Add", "Mul", "Sub", "Div"])
        other, size = self.any_value()
        fits = all(
            1 in pair or pair[0] == pair[1] for pair in zip(shape[::-1], size[::-1], strict=False)
        )
        if op == "Div":
            size = self.broadcastable(shape)
            other = self.stored(self.array(size) + np.float32(2))
        elif not fits or self.chance(0.6):
            other = self.constant(size := self.broadcastable(shape, len(shape) < 4))
        operands = [x, other][:: -1 if op != "Div" and self.chance(0.4) else 1]
        self.emit(op + "({}, {})", np.broadcast_shapes(shape, size), *operands)

    def normalization(self, x, shape):
        if len(shape) > 1:
            parameters = [self.constant(shape[1:2]) for _ in range(3)]
            parameters.append(self.stored(self.array(shape[1:2]) + np.float32(1.5)))
            self.emit(f"BatchNormalization({x}, {', '.join(parameters)})", shape)

    def activation(self, x, shape):
        text = self.random.choice(ACTIVATIONS[: 3 if self.opset < 9 else None])
        self.lines.append(text.format(x=x, y=(y := self.name())))
        if f"{y}a" in self.lines[-1]:
            self.values.append((f"{y}a", shape))
        self.values.append((y, shape))

    def branch(self, x, shape):
        outer = self.lines, self.values, self.constants
        self.lines, self.values, self.constants = [], [*self.values, (x, shape)], [*self.constants]
        for step in (self.matmul, self.arithmetic, self.activation):
            step(*self.values[-1])
        (result, size), body = self.values[-1], "\n".join(self.lines)
        self.lines, self.values, self.constants = outer
        graph = f"g () => (float[] {result}) {{ {body} }}"
        self.lines.append(f"{(top := self.name())} = ReduceMax<keepdims=0>(x0)")
        self.lines.append(f"{top}c = Greater({top}, half)")
        self.lines.append(f"{top}y = If({top}c) <then_branch={graph}, else_branch={graph}>")
        self.values.append((f"{top}y", size))

    def call(self, x, shape):
        name = self.name()
        body = self.random.choice(["y = MatMul(a, b)", "p = MatMul(a, b) y = Tanh(p)"])
        self.functions.append(function(f"{name} (a, b) => (y)", body, self.opset))
        self.matmul(x, shape, f"local.{name}({{}}, {{}})")
