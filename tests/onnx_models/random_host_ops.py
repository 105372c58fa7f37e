"""Seeded layers made of the ops that hold a whole attention, norm or dense layer."""

import random

import numpy as np
from onnx_models.harness import NEWEST_OPSET
from onnx_models.random_attention import LOWEST, Graph

WIDTH = 8
FILLINGS = (-1e4, -1e9, LOWEST, -np.inf)
SIZES = ({"B": 2, "L": 5, "S": 4, "P": 3}, {"B": 3, "L": 1, "S": 6, "P": 2}, {"B": 1, "L": 3})


class RandomHostOps(Graph):
    def __init__(self, seed):
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        attentions = [self.with_weight, self.multi_head] + [self.standard] * (NEWEST_OPSET >= 23)
        attention = self.pick(*attentions)
        super().__init__(
            self.random.randint(23 if attention == self.standard else 13, NEWEST_OPSET)
        )
        self.makers = {}  # of the inputs that are not plain random numbers
        x = self.input("x", "float", "B", "L", WIDTH)
        self.result = self.dense(self.norm(attention(self.norm(x, x)), x))

    def pick(self, *choices):
        return self.random.choice(choices)

    def chance(self, probability):
        return self.random.random() < probability

    def some(self, **attributes):
        return {name: value for name, value in attributes.items() if self.chance(0.4)}

    def feeds(self):
        feeds = []
        for sizes in ({"S": 3, "P": 0, **each} for each in SIZES):
            sizes["T"] = sizes["L"] + sizes["P"]
            sizes["short"] = self.pick(1, 2, sizes["L"])
            sizes["pairs"] = self.pick(sizes["B"], 2 * sizes["B"], 3 * sizes["B"] + 2)
            feed = self.feed(self.random.randrange(1000), **sizes)
            feeds.append(
                feed | {name: make(feed[name].shape) for name, make in self.makers.items()}
            )
        return feeds

    def weight(self, *shape):
        return self.numbers.normal(0, 0.4, shape)

    def project(self, x, width=WIDTH):
        return self.op("MatMul", x, self.weight(WIDTH, width))

    def flags(self, shape):
        """Some rows hide every key, and left padding hides the first."""
        seen = self.numbers.random(shape) < 0.7
        return seen & (self.numbers.random((*shape[:-1], 1)) < 0.8)

    def additive(self, name, *axes):
        fillings, spread = self.random.sample(FILLINGS, 2), self.pick(0, 0, 1)

        def make(shape):
            hidden = self.numbers.choice(fillings[: self.pick(1, 1, 2)], shape)
            return np.float32(np.where(self.flags(shape), spread * self.weight(*shape), hidden))

        self.makers[name] = make
        return self.input(name, "float", *axes)

    def padding(self, keys):
        axes = self.pick(None, ("B",), ("pairs",), ("B", keys), ("B", "L", keys), ("B", "short"))
        if not axes:
            return ""
        self.makers["padding"] = lambda shape: np.int32(
            self.numbers.integers(0, 7, shape) * self.flags(shape)
        )
        return self.input("padding", "int32", *axes)

    def bias(self, keys):
        axes = (self.pick("B", 1), self.pick(2, 1), "L", keys)
        return self.additive("bias", *axes) if self.chance(0.5) else ""

    def cache(self, heads, size):
        return [self.input(name, "float", "B", heads, "P", size) for name in ("past_k", "past_v")]

    def attend(self, op_type, inputs, outputs, **attributes):
        while isinstance(inputs[-1], str) and not inputs[-1]:
            inputs.pop()
        y, *present = self.op(op_type, *inputs, count=outputs, **attributes)
        self.outputs += present
        return y

    def runtime_attributes(self):
        filling = self.pick(-1.0, *FILLINGS[:3])
        return self.some(unidirectional=self.pick(1, 1, 1, 2), scale=0.3, mask_filter_value=filling)

    def with_weight(self, x):
        past = self.input("past", "float", 2, "B", 2, "P", 4) if self.chance(0.3) else ""
        keys = "T" if past else "L"
        inputs = [x, self.weight(WIDTH, 24), self.weight(24), self.padding(keys), past]
        inputs.append(self.bias(keys))
        attributes = self.runtime_attributes()
        return self.attend(
            "com.microsoft.Attention", inputs, 1 + bool(past), num_heads=2, **attributes
        )

    def multi_head(self, x):
        form = self.pick("self", "cross", "cache", "stored heads")
        keys = {"self": "L", "cache": "T"}.get(form, "S")
        memory = self.input("memory", "float", "B", "S", WIDTH) if form == "cross" else x
        if form == "stored heads":
            k, v = (self.input(name, "float", "B", 2, "S", 4) for name in "kv")
        else:
            k, v = self.project(memory), self.project(memory)
        inputs = [self.project(x), k, v, self.pick("", self.weight(24)), self.padding(keys)]
        inputs += [self.bias(keys), *(self.cache(2, 4) if form == "cache" else ())]
        attributes, outputs = self.runtime_attributes(), 3 if form == "cache" else 1
        return self.attend(
            "com.microsoft.MultiHeadAttention", inputs, outputs, num_heads=2, **attributes
        )

    def standard(self, x):
        form, kv_heads = self.pick("self", "cross", "cache"), self.pick(1, 2)
        keys = {"self": "L", "cross": "S", "cache": "T"}[form]
        memory = self.input("memory", "float", "B", "S", WIDTH) if form == "cross" else x
        inputs = [self.project(x), *(self.project(memory, 4 * kv_heads) for _ in "kv"), ""]
        axes = [self.pick("B", 1), self.pick(2, 1), self.pick("L", "L", "L", 1)]
        axes = [*axes, self.pick(keys, keys, keys, "short")][self.pick(0, 0, 1, 2, 3) :]
        if self.chance(0.4):
            inputs[3] = self.additive("mask", *axes)
        elif self.chance(0.7):
            inputs[3], self.makers["mask"] = self.input("mask", "bool", *axes), self.flags
        inputs += self.cache(kv_heads, 4) if form == "cache" else ()
        cap = self.pick(1.5, 1.5, 1.5, -1.5)
        attributes = self.some(is_causal=self.pick(1, 1, 1, 2), scale=0.3, softcap=cap)
        if self.opset >= 25:
            left, right = self.pick(0, 1, 3), self.pick(0, 2)
            attributes |= self.some(left_window_size=left, right_window_size=right)
        outputs = 3 if form == "cache" else 1
        return self.attend(
            "Attention", inputs, outputs, q_num_heads=2, kv_num_heads=kv_heads, **attributes
        )

    def norm(self, x, skip):
        scale, bias = self.weight(WIDTH) + 1, self.weight(WIDTH)
        forms = [
            ("Identity", x),
            ("SimplifiedLayerNormalization", x, scale),
            ("com.microsoft.SkipLayerNormalization", x, skip, scale, *[bias] * self.pick(0, 1, 2)),
            ("com.microsoft.SkipSimplifiedLayerNormalization", x, skip, scale),
        ]
        forms += [("LayerNormalization", x, scale, *[bias] * self.pick(0, 1))] * (self.opset >= 17)
        forms += [("RMSNormalization", x, scale)] * (self.opset >= 23)
        return self.op(*self.pick(*forms)) if self.chance(0.8) else self.spelled_norm(x, scale)

    def spelled_norm(self, x, scale):
        def mean(x):
            if self.opset < 18:
                return self.op("ReduceMean", x, axes=[-1])
            return self.op("ReduceMean", x, [-1])

        x = self.op("Sub", x, mean(x)) if self.chance(0.5) else x
        spread = self.op("Sqrt", self.op("Add", mean(self.op("Pow", x, 2.0)), 1e-5))
        return self.op("Mul", self.op("Div", x, spread), scale)

    def dense(self, x):
        w, bias = self.weight(WIDTH, WIDTH), self.weight(WIDTH)
        products = (
            lambda: self.op("MatMul", x, w),
            lambda: self.op("Einsum", x, w, equation=self.pick("bld,de->ble", "...d,ed->...e")),
            lambda: self.op("com.microsoft.FusedMatMul", x, w, **self.some(alpha=0.5, transB=1)),
            lambda: self.op(
                "com.microsoft.FusedGemm",
                *(self.reshape(x, -1, WIDTH), w, bias),
                activation=self.pick("Relu", "Tanh", "Softplus"),
            ),
        )
        endings = [
            lambda y: self.op(self.pick("com.microsoft.Gelu", "com.microsoft.QuickGelu"), y),
            lambda y: self.op(
                self.pick("com.microsoft.BiasGelu", "com.microsoft.FastGelu"), y, bias
            ),
            lambda y: self.op("Mul", self.op("Sigmoid", y), self.op("MatMul", x, w.T)),
        ]
        endings += [lambda y: self.op("Gelu", y, **self.some(approximate="tanh"))] * (
            self.opset > 19
        )
        endings += [lambda y: self.op("Swish", y, **self.some(alpha=1.5))] * (self.opset > 23)
        return self.pick(*endings)(self.pick(*products)())
