"""Predicts what `all` gains in each precision, from one profile and the cost model."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from annc_opt import cost, plan
from annc_opt.findings import Product
from annc_opt.measure.roofline import Machine
from annc_opt.report import Report
from annc_opt.sessions import NodeProfile
from kpgemm.shared.format import PRECISIONS, Format
from kpgemm.shared.ops.conv import Conv

# What attention's call does in passing, beside its two products.
_AROUND_ATTENTION = ("Softmax", "Transpose")


def left_outside_products(
    seconds: float,
    share: float,
    steps: Sequence[NodeProfile],
    attention: Collection[str],
    peak: float,
    precision: str = "f32",
) -> float:
    """The seconds of a call that stay outside our products, once a transformer's ops are fused.

    The products now take this `share` of its `seconds`. `attention` names the other products that
    are part of a spelled-out attention.
    """
    # The profiler slows the products down, so they can seem to take the whole call.
    least = cost.LEAST_REQUEST + cost.LEAST_OP * sum(step.calls for step in steps)
    rest = max(seconds * (1 - share), min(least, seconds))
    flops = sum(step.flops for step in steps if step.product in attention)
    if not flops:
        return rest
    replaced = (step for step in steps if step.product in attention or step.op in _AROUND_ATTENTION)
    before = min(sum(step.seconds for step in replaced), rest)
    # One product sums over a head's features, and the other over the keys.
    keys = max(step.depth for step in steps if step.product in attention)
    after = min(cost.Core(peak).attention(flops, precision, max(keys, 1)), before)
    return after + cost.LEFT_BY_FUSION * (rest - before)


def in_products(
    packable: Sequence[Product],
    formats: Mapping[str, Format],
    layers: Mapping[str, Conv],
    rows: Sequence[Report],
    machine: Machine,
) -> dict[str, float]:
    """For each precision, the seconds that the products of these rows would take.

    `formats` describes their weights as they are, or would be in float32.
    """
    # Judge by shapes alone: to read every weight once for each mode would take long.
    unread = [replace(product, values=()) for product in packable]
    result = {}
    for precision in PRECISIONS:
        stored = {**formats, **plan.decide(unread, 4, precision).formats}
        # Smaller weights may stay in a nearer cache.
        level = machine.level(sum(stored[row["name"]].nbytes for row in rows))
        core = cost.Core(machine.peak, machine.bandwidth[level])
        result[precision] = sum(
            row["calls"] * _one_call(core, row, stored[row["name"]], layers.get(row["name"]))
            for row in rows
            if row["flops"]
        )
    return result


def _one_call(core: cost.Core, row: Report, stored: Format, op: Conv | None) -> float:
    if not (op and row["image"]):
        return core.product(stored, row["m"])
    images, *sides = row["image"]
    return core.convolution(op.stored_as(stored), op.window.output_sizes(sides), images)
