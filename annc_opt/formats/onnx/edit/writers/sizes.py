"""The ops that masks are made with."""

from __future__ import annotations

from annc_opt.formats.onnx.edit.writers.basic import Writer, plain
from annc_opt.formats.onnx.ops.builder import Builder
from annc_opt.ir import Shape


def _unsqueeze(builder: Builder, x: str, axes: Shape) -> str:
    if builder.axes_are_inputs:
        return builder.add("Unsqueeze", x, builder.integers(axes))
    return builder.add("Unsqueeze", x, axes=axes)


def _range(builder: Builder, stop: str) -> str:
    """The integers from 0 up to `stop`."""
    start, step = (builder.squeeze(builder.integers((each,)), 0) for each in (0, 1))
    return builder.add("Range", start, stop, step)


ROWS: dict[str, Writer] = {
    **{op.lower(): plain(op) for op in ("Equal", "Less", "And", "Where", "Gather", "Pad")},
    "long_shape": plain("Shape"),
    "unsqueeze": _unsqueeze,
    "range": _range,
}
