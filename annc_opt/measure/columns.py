"""The columns of `inspect`: each product's size, blocks and traffic, and its place on the roofline.

All figures are for one run of the model.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from annc_opt.findings import Finding, Product, Tagged
from annc_opt.measure.roofline import Roof
from annc_opt.report import Report
from annc_opt.sessions import NodeProfile
from kpgemm.shared import runtime
from kpgemm.shared.format import Format
from kpgemm.shared.ops.conv import Conv
from kpgemm.shared.ops.recurrent import Recurrent
from kpgemm.shared.ops.window import Window

_KEYS = (
    *("calls", "m", "k", "n", "flops", "bytes", "intensity", "bound", "roofline_seconds"),
    *("blocks", "traffic_bytes", "image", "tiling"),
)


def by_layer(steps: Iterable[NodeProfile], tagged: Sequence[Tagged]) -> Iterator[NodeProfile]:
    """Split each chain's step among its layers."""
    chains = defaultdict(list)
    for layer in tagged:
        if layer.within and layer.kind != Recurrent.kind:
            chains[layer.within].append(layer)
    # TensorFlow's profile names the call after its first row.
    named = {name: each for call, each in chains.items() for name in (call, each[0].name)}
    for step in steps:
        if not (layers := named.get(step.product or "")):
            yield step
            continue
        rows = step.outputs // layers[-1].op.format.n
        for layer in layers:
            stored = layer.op.format
            yield replace(
                step,
                product=layer.name,
                outputs=rows * stored.n,
                nbytes=4 * rows * (stored.k + stored.n),
                depth=stored.k,
                columns=stored.n,
            )


def by_weight(
    steps: Iterable[NodeProfile], findings: Sequence[Finding], formats: Mapping[str, Format]
) -> Iterator[NodeProfile]:
    """Split each recurrent layer's step between its products with x and with the state."""
    layers = defaultdict(list)
    for each in findings:
        if isinstance(each, Product | Tagged) and each.kind == Recurrent.kind:
            layers[each.within].append(each.name)
    rows = [name for names in layers.values() for name in names]
    # TensorFlow's profile names the call after its first row.
    named = layers | {rows[at]: rows[at : at + 2] for at in range(0, len(rows), 2)}
    for step in steps:
        if not (names := named.get(step.product)):
            # A loop that is not yet fused shows as its products, which only their sizes tell apart.
            size = (step.depth, step.columns) if step.op == "MatMul" and not step.product else None
            if own := next((e for e in rows if (formats[e].k, formats[e].n) == size), None):
                rows.remove(own)
            yield replace(step, product=own or step.product)
            continue
        length, batch, _ = step.shapes[0]
        for name, calls in zip(names, (1, max(length, 1)), strict=False):
            stored = formats[name]
            yield replace(
                step,
                product=name,
                calls=step.calls * calls,
                outputs=step.calls * length * batch * math.prod(stored.stack) * stored.n,
                depth=stored.k,
                columns=stored.n,
            )


def of_product(step: NodeProfile | None, stored: Format | None, roof: Roof) -> Report:
    """Give every key, with None where it is not known. `stored` is None if the op is not ours."""
    cost: Report = dict.fromkeys(_KEYS) | {"calls": step.calls if step else 0}
    k, n = (stored.k, stored.n) if stored else (step.depth, step.columns) if step else (0, 0)
    if step is None or not (k and n and step.outputs):
        return cost
    rows, flops = step.outputs // n, 2 * step.outputs * k
    m, nbytes = max(rows // step.calls, 1), step.nbytes
    if stored:
        x_bytes, y_bytes, w_bytes = 4 * rows * k, 4 * rows * n, step.calls * stored.nbytes
        nbytes = x_bytes + y_bytes + w_bytes
        m = max(m // math.prod(stored.stack), 1)  # a stack's matrices share the rows
        blocks = runtime.blocking(stored, m)
        cost["blocks"] = {"m": blocks.rows, "k": blocks.depth, "n": blocks.columns}
        cost["traffic_bytes"] = (
            w_bytes * math.ceil(m / blocks.rows)
            + x_bytes * math.ceil(n / blocks.columns)
            + y_bytes * (2 * math.ceil(k / blocks.depth) - 1)  # read back for all but the first
        )
    sizes = {"m": m, "k": k, "n": n, "flops": flops, "bytes": nbytes}
    return cost | sizes | _on_roofline(flops, nbytes, roof)


def of_convolution(
    op: Conv, step: NodeProfile, is_channels_first: bool, buffer_bytes: int, roof: Roof
) -> Report:
    """Give the keys that differ from a product's: none if the step's shapes do not fit this op.

    `is_channels_first` is for a stock op, whose images need not be laid out like those of `op`.
    """
    x_shape, y_shape = step.shapes
    rank = op.window.rank
    if min(len(x_shape), len(y_shape)) < rank + 2 or not step.outputs:
        return {}
    batch = y_shape[0]
    out = _sides(y_shape, rank, is_channels_first or op.writes_channels_first)
    sides = _sides(x_shape, rank, is_channels_first or op.reads_channels_first)
    if op.spread:  # its products are made for the pixels of x
        out = sides
    elif op.window.output_sizes(sides) != out:  # the host's op is given an image already padded
        sides = _largest_input(op.window, out)
    try:
        tiling = op.tiling(op.input_shape(batch, sides), buffer_bytes)
    except ValueError:
        return {}

    pixels, stored = batch * math.prod(out), op.format
    outputs = math.prod(y_shape) if op.spread else pixels * op.filters
    values = batch * math.prod(sides) * op.channels + outputs * (1 + op.residual)
    moved = tiling.bytes_moved * step.calls
    return {
        "m": pixels,
        "k": stored.k,
        "n": stored.n,
        "flops": 2 * pixels * stored.k * stored.n * step.calls,
        "bytes": (4 * values + stored.nbytes) * step.calls,
        "traffic_bytes": moved,
        "image": [batch, *sides],
        "tiling": tiling._asdict(),
        **_on_roofline(2 * tiling.multiplications * step.calls, moved, roof),
    }


def _on_roofline(flops: int, nbytes: int, roof: Roof) -> Report:
    return {
        "intensity": flops / nbytes,
        "bound": "compute" if flops / nbytes >= roof.ridge else "memory",
        "roofline_seconds": float(roof.seconds(flops, nbytes)),
    }


def _sides(shape: Sequence[int], rank: int, is_channels_first: bool) -> tuple[int, ...]:
    """Count from the end, as TensorFlow's 1-D convolution has one more axis after the batch."""
    return tuple(shape[-rank:] if is_channels_first else shape[-rank - 1 : -1])


def _largest_input(window: Window, out: Sequence[int]) -> tuple[int, ...]:
    """The sides of the largest image that gives this output."""
    sides = []
    for axis, count in enumerate(out):
        side = count * window.strides[axis]
        if not isinstance(window.padding, str):
            side += window.extents[axis] - 1 - sum(window.padding[axis :: window.rank])
        sides.append(side)
    return tuple(sides)
