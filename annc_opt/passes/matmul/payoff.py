"""Whether a product or a chain would lose to ONNX Runtime, by the cost model.

TensorFlow takes so long over each op that every product gains there.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from annc_opt import cost
from annc_opt.ir import View
from annc_opt.passes.context import Context
from annc_opt.passes.matmul.linear import Linear

_REASON = "it is so small or narrow that the host would be faster, by an estimate from the shapes"
_LEAST_LOSS = 1.03  # a smaller one is within the estimate's error
_FEWEST_AND_MOST_ROWS = (1, 1_000_000)
# These multiply as float32 does. The other lossy precisions have faster arithmetic.
_NO_FASTER = ("f32-fast", "f16-weights", "bf16-weights")
_FUSED_BY_HOST = (None, "relu", "sigmoid", "tanh")


def against(run: Sequence[Linear], view: View, context: Context) -> str | None:
    """The reason for `all` to leave these layers with the host, if there is one.

    In float32, a loss at any batch size is a reason. A user who asks for a lossy precision gets it
    unless it loses at every size.
    """
    if not (context.has_every_pass and view.format == "onnx" and all(map(_is_plain, run))):
        return None
    shape = None if view.has_new_shapes else run[0].x.shape
    sizes = [size or 0 for size in shape[:-1]] if shape else [0]
    row_counts = (math.prod(sizes),) if all(sizes) else _FEWEST_AND_MOST_ROWS
    layers = [(linear.k, linear.n) for linear in run]
    host_ops = sum(_host_ops(linear, is_matrix=not shape or len(shape) == 2) for linear in run)
    losses = [
        cost.dense_layers(layers, rows)
        > _LEAST_LOSS * cost.onnxruntime_dense_layers(layers, rows, host_ops)
        for rows in row_counts
    ]
    if context.precision == "f32":
        return _REASON if any(losses) else None
    return _REASON if context.precision in _NO_FASTER and all(losses) else None


def _is_plain(linear: Linear) -> bool:
    """The host has to move or cast the operands of other products, which we need not."""
    return linear.takes_rows and linear.exact == "f32"


def _host_ops(linear: Linear, is_matrix: bool) -> int:
    """On a matrix, the host makes one op of the product, its bias and a simple activation."""
    fused = _FUSED_BY_HOST if is_matrix else (None,)
    has_own_bias = linear.bias is not None and not is_matrix
    apart = linear.residual, linear.folded, has_own_bias, linear.activation not in fused
    return 1 + sum(map(bool, apart))
