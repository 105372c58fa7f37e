"""Nodes that scale and shift each feature by constants, as batch normalization does."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from annc_opt.formats.tensorflow.analysis.constants import (
    FLOAT32,
    Constant,
    Shape,
    compute,
    literal,
)
from annc_opt.formats.tensorflow.analysis.graph import Node

BATCH_NORM_OPS = ("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3")

# A larger or smaller scale could take a weight out of range although the product stays in it.
_SCALE_RANGE = (2.0**-30, 2.0**30)


class Affine(NamedTuple):
    """x * scale + shift. The methods raise ValueError for what cannot be folded."""

    scale: Constant | None = None
    shift: Constant | None = None

    def then(self, later: Affine) -> Affine:
        scale, shift = self
        if later.scale:
            scale = compute("Mul", scale, later.scale) if scale else later.scale
            shift = shift and compute("Mul", shift, later.scale)
            magnitudes = np.abs(scale.evaluate())
            low, high = _SCALE_RANGE
            if not np.all((magnitudes == 0) | ((low <= magnitudes) & (magnitudes <= high))):
                raise ValueError("the scale is out of range")
        if later.shift:
            shift = compute("AddV2", shift, later.shift) if shift else later.shift
        return Affine(scale, shift)

    def per_feature(self, features: Shape, rank: int) -> Affine:
        """With flat terms, for a tensor of at least this rank whose last axes are `features`."""
        return Affine(*(term and _flattened(term, features, rank) for term in self))


UNCHANGED = Affine()


def affine(node: Node, at: int) -> Affine:
    """What the node does to its input `at`. ValueError unless it only scales and shifts it."""
    others = [each.constant for i, each in enumerate(node.inputs) if i != at]
    constants = [each for each in others if each and each.dtype == FLOAT32]
    if len(constants) == len(others) and has_features_last(node):
        match node.op, at, constants:
            case ("Add" | "AddV2", _, [c]) | ("BiasAdd", 0, [c]):
                return Affine(shift=c)
            case "Sub", 0, [c]:
                return Affine(shift=compute("Neg", c))
            case "Sub", 1, [c]:
                return Affine(literal(np.float32(-1)), c)
            case "Mul", _, [c]:
                return Affine(c)
            case "RealDiv", 0, [c]:
                return Affine(compute("Reciprocal", c))
            case op, 0, statistics if op in BATCH_NORM_OPS:
                return _batch_norm(node, statistics)
    raise ValueError("not a constant scale or shift")


def has_features_last(node: Node) -> bool:
    return node.attr("data_format").s in (b"", b"NHWC")


def _batch_norm(node: Node, statistics: Sequence[Constant]) -> Affine:
    gamma, beta, mean, variance = statistics
    attrs = node.proto.attr
    if "is_training" not in attrs or attrs["is_training"].b:
        raise ValueError("it normalizes by the batch")
    epsilon = literal(np.float32(attrs["epsilon"].f if "epsilon" in attrs else 1e-4))
    scale = compute("Mul", compute("Rsqrt", compute("AddV2", variance, epsilon)), gamma)
    return Affine(scale, compute("Sub", beta, compute("Mul", mean, scale)))


def _flattened(value: Constant, features: Shape, rank: int) -> Constant:
    extra = max(len(value.shape) - len(features), 0)
    shape = value.shape[extra:]
    adds_axes = len(value.shape) > rank or math.prod(value.shape[:extra]) != 1
    if adds_axes or np.broadcast_shapes(shape, features) != features:
        raise ValueError("not one number for each feature")
    if value.size < math.prod(features):
        value = value.reshape(shape).broadcast(features)
    return value.reshape((-1,))
