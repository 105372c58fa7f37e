"""Predicts what `all` gains in each precision."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from annc_opt import plan
from annc_opt.measure.roofline import Machine
from annc_opt.products import Product, Step
from annc_opt.report import Report
from kpgemm import _runtime
from kpgemm._format import PRECISIONS, Format

# What attention's call does in passing, beside its two products.
_AROUND_ATTENTION = ("Softmax", "Transpose")
# These are round figures, fitted to a ranker, MiniLM and ResNet-18 in ONNX Runtime.
_EFFICIENCY = 0.9  # the share of its roofline that a product reaches
_WINOGRAD_EFFICIENCY = 0.4  # its roofline leaves out the transforms
_ATTENTION_EFFICIENCY = 0.7  # there are exponentials between its products
_LEFT_BY_FUSION = 0.5  # of a transformer's time in norms, sums and activations
_SECONDS_A_REQUEST, _SECONDS_AN_OP = 10e-6, 1e-6  # what the host takes at the least


@dataclass(frozen=True)
class Times:
    """The seconds of one call."""

    whole: float  # as the model is
    rest: float  # outside what we can pack, or have packed


def after_fusion(
    times: Times, steps: Sequence[Step], attention: Collection[str], peak: float
) -> Times:
    """Estimate what is left outside the products once a transformer's other ops are fused.

    `attention` names the products that are part of a spelled-out attention.
    """
    # The profiler slows the products down, so they can seem to take the whole call.
    least = _SECONDS_A_REQUEST + _SECONDS_AN_OP * sum(step.calls for step in steps)
    times = replace(times, rest=max(times.rest, min(least, times.whole)))
    flops = sum(step.flops for step in steps if step.product in attention)
    if not flops:
        return times
    replaced = (step for step in steps if step.product in attention or step.op in _AROUND_ATTENTION)
    before = min(sum(step.seconds for step in replaced), times.rest)
    after = min(flops / (_ATTENTION_EFFICIENCY * peak), before)
    return replace(times, rest=after + _LEFT_BY_FUSION * (times.rest - before))


def gains(
    packable: Sequence[Product],
    formats: Mapping[str, Format],
    rows: Sequence[Report],
    machine: Machine,
    times: Times,
) -> dict[str, float]:
    """Apply Amdahl's law, with each product near the roofline of the precision that it would get.

    `formats` and `rows` describe our products as they are, or would be in float32.
    """
    # Judge by shapes alone: to read every weight once for each mode would take long.
    unread = [replace(product, values=()) for product in packable]
    result = {}
    for precision in PRECISIONS:
        stored = {**formats, **plan.decide(unread, 4, precision).formats}
        result[precision] = times.rest + _product_seconds(rows, formats, stored, machine)
    return {precision: max(times.whole / seconds, 1.0) for precision, seconds in result.items()}


def _product_seconds(
    rows: Sequence[Report], old: Mapping[str, Format], new: Mapping[str, Format], machine: Machine
) -> float:
    # Smaller weights may stay in a nearer cache.
    roof = machine.roof(machine.level(sum(new[row["name"]].nbytes for row in rows)))
    total = 0.0
    for row in (row for row in rows if row["flops"]):
        stored = new[row["name"]]
        if row["tiling"] and stored.precision == "f32":
            is_winograd = row["tiling"]["form"].startswith("winograd")
            total += row["roofline_seconds"] / (
                _WINOGRAD_EFFICIENCY if is_winograd else _EFFICIENCY
            )
        else:
            saved = row["calls"] * (old[row["name"]].nbytes - stored.nbytes)
            speed = _runtime.blocking(stored, row["m"]).gain
            total += float(roof.seconds(row["flops"] / speed, row["bytes"] - saved)) / _EFFICIENCY
    return total
