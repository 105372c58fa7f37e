"""A convolution reads the parts of a joined image where they lie.

before:  conv(concat(a, b, axis=1), w)
after:   call(a', packed w, b')
"""

from __future__ import annotations

from collections.abc import Sequence

from annc_opt.ir import Value, ops
from annc_opt.passes.conv.channels_last.step import Images, RegionOp
from annc_opt.passes.conv.layer import Layer

_PARTS = range(2, 6)  # that a call has inputs for


def parts(
    step: RegionOp, readers: Sequence[Layer | RegionOp], images: Images
) -> tuple[tuple[Value, int], ...]:
    """Each part with its channel count, if the step is a join that no reader needs."""
    (node, *_), joined = step.nodes, step.outputs[0]
    layers = [each for each in readers if isinstance(each, Layer)]
    if (
        not node.is_a(ops.Concat)
        or len(step.inputs) not in _PARTS
        or not 0 < len(layers) == len(readers)
    ):
        return ()
    if node.expect(ops.Concat).axis not in (1, 1 - layers[0].rank):
        return ()
    counts = [images.channels(value) for value in step.inputs]
    total = sum(counts) if all(counts) else None
    if any(each.groups > 1 or each.residual is joined or each.channels != total for each in layers):
        return ()
    return tuple(zip(step.inputs, counts, strict=True))
