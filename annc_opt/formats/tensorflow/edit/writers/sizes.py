"""The ops that sizes and masks are made with."""

from __future__ import annotations

import numpy as np

from annc_opt.formats.tensorflow.analysis.graph import Output
from annc_opt.formats.tensorflow.edit.builder import Builder, type_attr
from annc_opt.formats.tensorflow.edit.writers.basic import Writer, plain, type_of
from annc_opt.ir import Shape


def _unsqueeze(builder: Builder, x: Output, axes: Shape) -> Output:
    for axis in axes:
        x = builder.add("ExpandDims", x, builder.constant(axis), T=type_of(x))
    return x


ROWS: dict[str, Writer] = {
    "equal": plain("Equal"),
    "unsqueeze": _unsqueeze,
    "long_shape": lambda builder, x: builder.add(
        "Shape", x, T=type_of(x), out_type=type_attr(np.int64)
    ),
    "expand": lambda builder, x, shape: builder.add(
        "BroadcastTo", x, shape, T=type_of(x), Tidx=type_of(shape)
    ),
}
