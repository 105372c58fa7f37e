"""Seeded attention layers, each spelled in its own way, and near misses of them."""

import itertools
import random

import numpy as np
from onnx_models.harness import NEWEST_OPSET, build

WIDTH = 10
LOWEST = float(np.finfo(np.float32).min)
# These make a graph that is not attention, or whose scores must be computed anyway.
FLAWS = {
    "output": "also an output",
    "reader": "also reads its scores",
    "heads axis": "softmax is not over",
    "query axis": "softmax is not over",
    "dropout": "dropout is on",
    "weighted": "go through Mul",
    "mixed": "may mix its queries or keys",
}


class Graph:
    """Writes nodes in ONNX's text form. Any input that is not a name becomes an initializer."""

    def __init__(self, opset=17):
        self.opset = opset
        self.lines, self.weights, self.inputs, self.outputs = [], {}, {}, []
        self._numbers = itertools.count()

    def op(self, op_type, *inputs, count=None, **attributes):
        names = [f"v{next(self._numbers)}" for _ in range(count or 1)]
        given = ", ".join(
            f"{key} = {value!r}".replace("'", '"') for key, value in attributes.items()
        )
        arguments = ", ".join(map(self._name, inputs))
        self.lines.append(
            f"{', '.join(names)} = {op_type} {f'<{given}>' if given else ''} ({arguments})"
        )
        return names if count else names[0]

    def input(self, name, dtype, *axes):
        self.inputs[name] = dtype, axes
        return name

    def size(self, x, axis):
        return self.op("Gather", self.op("Shape", x), [axis])

    def sizes(self, *sizes):
        return self.op("Concat", *(s if isinstance(s, str) else [s] for s in sizes), axis=0)

    def reshape(self, x, *sizes):
        return self.op("Reshape", x, self.sizes(*sizes))

    def transpose(self, x, *perm):
        return self.op("Transpose", x, perm=list(perm))

    def build(self, *outputs):
        declared = (f"{t}[{','.join(map(str, axes))}] {n}" for n, (t, axes) in self.inputs.items())
        names = " ".join([*outputs, *self.outputs])
        return build(
            "\n".join(self.lines), ", ".join(declared), names, self.opset, 10, **self.weights
        )

    def feed(self, seed=0, **sizes):
        """Random inputs. In a mask, all of the first sequence is hidden."""
        numbers, feed = np.random.default_rng(seed), {}
        for name, (dtype, axes) in self.inputs.items():
            shape = [sizes.get(axis, axis) for axis in axes]
            feed[name] = numbers.standard_normal(shape).astype(np.float32)
            if dtype != "float":
                feed[name] = (feed[name] > -0.5).astype(dtype)
                feed[name][:1] = 0 if shape[0] > 1 else feed[name][:1]
        return feed

    def _name(self, value):
        if isinstance(value, str):
            return value
        name = f"c{next(self._numbers)}"
        if isinstance(value, tuple):
            self.weights[name] = value
        else:
            array = np.asarray(value)
            self.weights[name] = array.astype(np.float32) if array.dtype.kind == "f" else array
        return name


class RandomAttention(Graph):
    def __init__(self, seed, flaw=None):
        self.random = random.Random(seed)
        pick = self.random.choice
        super().__init__(self.random.randint(14, NEWEST_OPSET))
        self.flaw = flaw
        self.heads, self.kv_heads = pick([(1, 1), (2, 2), (3, 3), (3, 3), (4, 2), (3, 1)])
        self.depth = pick([2, 3, 4])
        self.is_cross = self.chance(0.3) and not flaw
        self.has_cache = self.chance(0.3) and not (flaw or self.is_cross)
        self.fixed = pick([{}, {}, {}, {"B": 1}, {"B": 3, "L": 3, "S": 3, "P": 3}])
        self.x = self.declare("x", "float", "B", "L", WIDTH)
        self.memory = self.declare("memory", "float", "B", "S", WIDTH) if self.is_cross else self.x
        self.keys_axis = "S" if self.is_cross else "T" if self.has_cache else "L"
        self.batch, self.queries = self.size(self.x, 0), self.size(self.x, 1)

        q, k, v = self.projections()
        if self.chance(0.3) and self.depth % 2 == 0 and not self.is_cross:
            cos, sin = (self.declare(name, "float", "L", self.depth) for name in ("cos", "sin"))
            q, k = self.rotated(q, cos, sin), self.rotated(k, cos, sin)
        if self.has_cache:
            k, v = self.cached("past_k", k), self.cached("past_v", v)
        self.keys = self.size(k, 2)
        scores = self.scores(self.scaled(q), self.scaled(self.repeated(k)))
        for _ in range(pick([0, 1, 1, 2])):
            scores = pick([self.padded, self.padded, self.biased, self.causal, self.capped])(scores)
        mixed = self.weighed(self.normalized(scores), self.repeated(v))
        self.result = self.op("MatMul", mixed, (self.heads * self.depth, WIDTH))

    def chance(self, probability):
        return self.random.random() < probability

    def declare(self, name, dtype, *axes):
        return self.input(name, dtype, *(self.fixed.get(axis, axis) for axis in axes))

    def feeds(self):
        feeds = []
        for batch, length, other in (3, 3, 3), (2, 5, 7), (1, 1, 0):
            sizes = {"B": batch, "L": length, "S": other or 1, "P": other, **self.fixed}
            feeds.append(self.feed(**sizes, T=sizes["L"] + sizes["P"]))
        return feeds

    def linear(self, x, columns):
        y = self.op("MatMul", x, (WIDTH, columns))
        return self.op("Add", (columns,), y) if self.chance(0.6) else y

    def projections(self):
        counts, depth = (self.heads, self.kv_heads, self.kv_heads), self.depth
        widths = [count * depth for count in counts]
        form = (
            "apart" if self.is_cross else self.random.choice(["apart", "split", "stacked", "mixed"])
        )
        if form == "split":
            parts = self.op("Split", self.linear(self.x, sum(widths)), widths, axis=-1, count=3)
        elif form == "apart" or self.heads != self.kv_heads:
            parts = map(self.linear, (self.x, self.memory, self.memory), widths)
        else:
            inner = (3, self.heads) if form == "stacked" else (self.heads, 3)
            whole = self.reshape(self.linear(self.x, sum(widths)), 0, 0, *inner, depth)
            whole = self.transpose(
                whole, *((2, 0, 3, 1, 4) if form == "stacked" else (3, 0, 2, 1, 4))
            )
            return [self.op("Gather", whole, position) for position in range(3)]
        return [self.by_head(part, count) for part, count in zip(parts, counts, strict=True)]

    def by_head(self, x, count):
        batch, length, depth = self.size(x, 0), self.size(x, 1), self.depth
        if self.chance(0.15):  # the heads are the inner axis, which no layout of the op has
            return self.transpose(self.reshape(x, 0, 0, depth, count), 0, 3, 1, 2)
        if self.chance(0.1):  # a reshape where a transposition was meant
            return self.reshape(x, batch, count, length, depth)
        sizes = [(0, 0, count), (batch, length, -1), (self.batch, -1, count), (-1, length, count)]
        return self.transpose(self.reshape(x, *self.random.choice(sizes), depth), 0, 2, 1, 3)

    def rotated(self, x, cos, sin):
        half = self.depth // 2
        first, second = self.op("Split", x, [half, half], axis=3, count=2)
        halves = (
            [self.op("Neg", second), first] if self.chance(0.8) else [second, self.op("Neg", first)]
        )
        turned = self.op("Concat", *halves, axis=-1)
        return self.op("Add", self.op("Mul", x, cos), self.op("Mul", sin, turned))

    def cached(self, name, new):
        past = self.declare(name, "float", "B", self.kv_heads, "P", self.depth)
        self.outputs.append(self.op("Concat", past, new, axis=2))
        return self.outputs[-1]

    def repeated(self, x):
        times = self.heads // self.kv_heads
        if times == 1:
            return x
        if self.chance(0.2):  # heads 0, 1, 0, 1 rather than 0, 0, 1, 1
            return self.op("Tile", x, [1, times, 1, 1])
        x = self.op("Expand", self.op("Unsqueeze", x, [2]), [1, 1, times, 1, 1])
        return self.reshape(x, 0, self.heads, -1, self.depth)

    def scaled(self, x):
        return self.op(self.random.choice(["Mul", "Div"]), x, 0.8) if self.chance(0.3) else x

    def merged(self, x):
        return self.reshape(x, -1, self.size(x, 2), self.size(x, 3))

    def scores(self, q, k):
        form = self.random.choice(["plain", "plain", "swapped", "einsum", "merged"])
        if form == "plain":
            scores = self.op("MatMul", q, self.transpose(k, 0, 1, 3, 2))
        elif form == "swapped":
            scores = self.transpose(self.op("MatMul", k, self.transpose(q, 0, 1, 3, 2)), 0, 1, 3, 2)
        elif form == "einsum":
            scores = self.op("Einsum", k, self.transpose(q, 0, 2, 1, 3), equation="bhkd,bqhd->bhqk")
        else:
            scores = self.op("MatMul", self.merged(q), self.transpose(self.merged(k), 0, 2, 1))
            scores = self.reshape(scores, -1, self.heads, self.size(q, 2), self.keys)
        return self.op("Mul", 0.1, scores)

    def hidden(self, scores, seen):
        fill = self.random.choice([-1e4, -1e9, LOWEST, -np.inf])
        form = self.random.choice(["keep", "drop", "add", "arithmetic"])
        if form == "keep":
            return self.op("Where", seen, scores, fill)
        if form == "drop":
            return self.op("Where", self.op("Not", seen), fill, scores)
        if form == "add":
            return self.op("Add", self.op("Where", seen, 0.0, fill), scores)
        unseen = self.op("Sub", 1.0, self.op("Cast", seen, to=1))
        return self.op("Sub", scores, self.op("Mul", unseen, min(-fill, 1e30)))

    def padding(self):
        mask = self.declare("mask", "int64", "B", self.keys_axis)
        mask = self.op("Unsqueeze", mask, [1, 2])
        if self.chance(0.5):
            mask = self.op("Expand", mask, self.sizes(self.batch, 1, self.queries, self.keys))
        return self.op("Cast", mask, to=9)

    def padded(self, scores):
        return self.hidden(scores, self.padding())

    def causal(self, scores):
        shift = self.random.choice([0, 0, 0, 1, -1])
        if self.chance(0.5):
            ones = self.op("Expand", 1.0, self.sizes(self.queries, self.keys))
            seen = self.op(
                "Cast", self.op("Trilu", ones, shift, upper=self.random.choice([0, 0, 1])), to=9
            )
        else:
            rows, columns = (
                self.op("Range", 0, self.op("Squeeze", n), 1) for n in (self.queries, self.keys)
            )
            offset = self.op("Sub", self.keys, self.queries) if self.chance(0.5) else 0
            rows = self.op("Unsqueeze", self.op("Add", self.op("Add", rows, offset), shift), [1])
            seen = self.op(
                self.random.choice(["LessOrEqual", "LessOrEqual", "Less"]), columns, rows
            )
        return self.hidden(
            scores, self.op("And", seen, self.padding()) if self.chance(0.4) else seen
        )

    def biased(self, scores):
        axes = [axis if self.chance(0.7) else 1 for axis in ("B", self.heads, "L", self.keys_axis)]
        bias = self.declare(f"bias{len(self.inputs)}", "float", *axes[self.random.randint(0, 3) :])
        return self.op("Add", scores, bias)

    def capped(self, scores):
        if self.chance(0.5):
            return self.op("Max", scores, -1.0)
        return self.op("Mul", self.op("Tanh", scores), 2.0)

    def normalized(self, scores):
        if self.flaw == "mixed":
            scores = self.reshape(
                self.reshape(scores, 0, -1), self.batch, self.heads, self.queries, -1
            )
        axis = {"heads axis": 1, "query axis": 2}.get(self.flaw, self.random.choice([3, -1]))
        weights = self.op("Softmax", scores, axis=axis)
        if self.flaw in ("output", "reader"):
            seen = self.random.choice([scores, weights])
            self.outputs.append(seen if self.flaw == "output" else self.op("Neg", seen))
        if self.flaw == "weighted":
            weights = self.op("Mul", weights, self.declare("factors", "float", "L"))
        if self.flaw == "dropout" or self.chance(0.2):
            weights = self.op("Dropout", weights, 1e-9, self.flaw == "dropout")
        return (
            self.op("Where", self.op("IsNaN", weights), 0.0, weights)
            if self.chance(0.4)
            else weights
        )

    def weighed(self, weights, v):
        form = self.random.choice(["plain", "plain", "einsum", "merged", "untransposed"])
        if form == "einsum":
            mixed = self.op("Einsum", weights, v, equation="bhqk,bhkd->bqhd")
        elif form == "merged":
            mixed = self.op("MatMul", self.merged(weights), self.merged(v))
            mixed = self.transpose(
                self.reshape(mixed, -1, self.heads, self.queries, self.depth), 0, 2, 1, 3
            )
        else:
            mixed = self.op("MatMul", weights, v)
            mixed = mixed if form == "untransposed" else self.transpose(mixed, 0, 2, 1, 3)
        return self.reshape(mixed, self.batch, self.queries, -1)
