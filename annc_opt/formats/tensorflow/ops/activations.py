"""The activations in stock TensorFlow."""

from __future__ import annotations

import math

from annc_opt.formats.tensorflow.ops.definition import Body


def activated(body: Body, activation: str | None, y: str) -> str:
    def scaled(value: str, factor: float) -> str:
        return body.add("Mul", value, body.constant(factor))

    def gated(gate: str) -> str:
        return body.add("Mul", scaled(y, 0.5), body.add("AddV2", gate, body.constant(1)))

    match activation:
        case None:
            return y
        case "gelu":
            return gated(body.add("Erf", scaled(y, math.sqrt(0.5))))
        case "gelu-tanh":
            cube = body.add("Mul", body.add("Square", y), y)
            inner = body.add("AddV2", y, scaled(cube, 0.044715))
            return gated(body.add("Tanh", scaled(inner, math.sqrt(2 / math.pi))))
        case "silu":
            return body.add("Mul", y, body.add("Sigmoid", y))
        case _:
            return body.add({"relu": "Relu", "sigmoid": "Sigmoid", "tanh": "Tanh"}[activation], y)
