"""The terms in which the modules of this package speak of a model's inputs."""

from __future__ import annotations

import math
from collections.abc import Mapping

from annc_opt.sessions import TensorSpec

Specs = Mapping[str, TensorSpec]
Shape = tuple[int, ...]
Shapes = Mapping[str, Shape]

# We make no request that holds more values than this.
MAX_VALUES = 2**28


def dynamic_axes(spec: TensorSpec) -> list[int]:
    return [index for index, axis in enumerate(spec.shape or ()) if not isinstance(axis, int)]


def count_values(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes.values()))
