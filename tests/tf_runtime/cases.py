"""Tagged ops with inputs, and their answers in float64."""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.testing import assert_allclose

from kpgemm.shared import packing
from kpgemm.shared.format import ACTIVATIONS, PRECISIONS, Format
from kpgemm.shared.ops.matmul import Op

_ACTIVATE = {
    None: lambda y: y,
    "relu": lambda y: np.maximum(y, 0),
    "gelu": lambda y: 0.5 * y * (1 + np.vectorize(math.erf)(y / math.sqrt(2))),
    "gelu-tanh": lambda y: 0.5 * y * (1 + np.tanh(math.sqrt(2 / math.pi) * (y + 0.044715 * y**3))),
    "sigmoid": lambda y: 0.5 + 0.5 * np.tanh(y / 2),
    "tanh": np.tanh,
    "silu": lambda y: y * (0.5 + 0.5 * np.tanh(y / 2)),
}


def values(*shape):
    """Small multiples of 1/8, which every floating-point precision holds exactly."""
    return np.asarray(np.random.default_rng(shape).integers(-8, 9, shape) / 8, np.float32)


@dataclass(frozen=True)
class Case:
    op: Op
    x_shape: tuple[int, ...]
    residual_shape: tuple[int, ...] = ()
    compact: bool = False  # in format version 2, from golden/v2.zip

    def __str__(self):
        text = f"{self.op.format.layout},{self.op.spec},x={self.x_shape}".replace(" ", "")
        return text + ",compact" * self.compact

    @property
    def tolerance(self):
        return {"int8": 4e-2, "int16": 1e-3}.get(self.op.format.precision, 1e-5)

    @property
    def x(self):
        return values(*self.x_shape)

    @property
    def constants(self):
        """The inputs after x."""
        stored = self.op.format
        return [
            packing.pack(values(*stored.shape), stored),
            *[values(stored.n)] * self.op.bias,
            *[values(*self.residual_shape)] * self.op.residual,
        ]

    def answer(self, x=None):
        op, stored = self.op, self.op.format
        x = np.asarray(self.x if x is None else x, np.float64)
        x, w = x.swapaxes(-1, -2) if op.transposed else x, values(*stored.shape)
        y = w @ x if stored.is_left else x @ w
        if op.bias:
            y = y + (values(stored.n)[:, None] if stored.is_left else values(stored.n))
        if op.residual:
            y = y + values(*self.residual_shape)
        return _ACTIVATE[op.activation](y)


def assert_close(got, want, share=1e-5):
    assert np.shape(got) == np.shape(want)
    assert_allclose(got, want, rtol=0, atol=share * np.abs(want).max(initial=1))


DENSE = Case(Op(Format("kn4", 13, 7), bias=True, activation="relu"), (5, 13))
SQUARE = Case(Op(Format("kn4", 11, 11), bias=True, activation="tanh"), (3, 11))
LEFT = Case(Op(Format("k4m4", 13, 7), bias=True), (13, 5))
LARGE = Case(Op(Format("kn4", 301, 403), bias=True), (130, 301))  # enough to be shared by threads
LAYOUTS = [DENSE, LEFT, Case(Op(Format("kn16", 13, 31)), (5, 13))]
EVERY_KIND = [
    *LAYOUTS,
    LARGE,
    *(
        Case(Op(Format("kn16", 9, 27, precision), bias=True), (4, 9))
        for precision in PRECISIONS[1:]
    ),
    *(Case(Op(Format("kn4", 6, 5), activation=name), (3, 6)) for name in ACTIVATIONS[2:]),
    Case(Op(Format("kn4", 6, 1)), (6,)),
    Case(Op(Format("kn4", 6, 5), transposed=True), (2, 6, 3)),
    Case(Op(Format("k4m4", 6, 5), transposed=True, residual=True), (2, 3, 6), (2, 5, 3)),
    Case(Op(Format("kn4", 6, 5), bias=True, residual=True, activation="relu"), (3, 6), (4, 1, 5)),
    Case(Op(Format("kn16", 6, 19, "f32-fast", (3, 2))), (4, 1, 2, 5, 6)),
    Case(Op(Format("kn16", 70, 19, "int8", (3, 2)), True, True, True, "gelu"), (2, 70, 5), (5, 1)),
    Case(Op(Format("kn16", 4100, 16, "int16")), (4100,)),
    Case(Op(Format("k4m4", 6, 7, stack=(3,)), bias=True), (6, 2)),
]
COMPACT = replace(DENSE, compact=True)
EVERY_KIND += [
    replace(case, compact=True)
    for case in EVERY_KIND
    if case.op.spec.startswith("v1,") and not case.op.activation
]
EVERY_KIND.append(COMPACT)
