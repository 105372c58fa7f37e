"""The wording of an inspection, shared by the terminal and the page."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from annc_opt.cli.units import counted, dimensions, plain, si, weight_text
from annc_opt.measure.inspection import WORTHWHILE_GAIN
from annc_opt.report import Report

_PRODUCT_HEADERS = (
    *("Product", ">m×k×n", ">FLOPs", ">Bytes", ">FLOP/B", "Bound"),
    *(">Blocks", ">Traffic", "Status"),
)
_LAYER_HEADERS = (
    *("Convolution", "Filter", ">Image", "Form", "Tiling", ">Buffer"),
    *(">FLOPs", ">Moved", ">FLOP/B", "Bound", "Status"),
)


class Table(NamedTuple):
    title: str
    headers: tuple[str, ...]  # ">" marks a column of numbers
    rows: list[tuple[str, ...]]


def tables(result: Report) -> list[Table]:
    """Return the tables that are not empty."""
    layers = [row for row in result["products"] if row["kind"] == "convolution"]
    products = [row for row in result["products"] if row["kind"] != "convolution"]
    both = (
        Table("Convolutions", _LAYER_HEADERS, list(map(_layer_cells, layers))),
        Table("Products", _PRODUCT_HEADERS, list(map(_product_cells, products))),
    )
    return [table for table in both if table.rows]


def _layer_cells(layer: Report) -> tuple[str, ...]:
    status = (layer["reason"] or layer["status"]) + ("" if layer["calls"] else " (not run)")
    tiling = layer["tiling"]
    placing = ("", "", "", "")
    if tiling:
        block = dimensions(tiling[key] for key in ("images", "rows", "columns"))
        steps = f"c{tiling['channels']} p{tiling['filters']} m{tiling['held_filters']}"
        used = si(tiling["buffer_bytes"], "B")
        placing = (dimensions(layer["image"]), tiling["form"], f"{block} {steps}", used)
    cost = ("", "", "", "")
    if layer["flops"]:
        moved = si(layer["traffic_bytes"] or layer["bytes"], "B")
        cost = (si(layer["flops"]), moved, plain(layer["intensity"]), layer["bound"])
    return (layer["name"], weight_text(layer), *placing, *cost, status)


def _product_cells(product: Report) -> tuple[str, ...]:
    status = product["reason"] or product["status"]
    if product["flops"] is None:
        shape = product["shape"] and f"?×{dimensions(product['shape'])}"
        note = "" if product["calls"] else " (not run)"
        return (product["name"], shape or "", *[""] * 6, status + note)
    repeats = f"{product['calls']} of " if product["calls"] > 1 else ""
    blocks = product["blocks"]
    return (
        product["name"],
        repeats + dimensions(product[axis] for axis in "mkn"),
        si(product["flops"]),
        si(product["bytes"], "B"),
        plain(product["intensity"]),
        product["bound"],
        dimensions(blocks.values()) if blocks else "",
        si(product["traffic_bytes"], "B") if blocks else "",
        status,
    )


def facts(result: Report) -> Iterator[tuple[str, str]]:
    machine, summary = result["machine"], result["summary"]
    level = machine["level"]
    yield (
        "Machine",
        f"one core of {machine['cpu']} ({machine['isa']}): {si(machine['peak'], 'FLOP/s')}, and "
        f"{si(machine['bandwidth'][level], 'B/s')} from {level}, where "
        f"{si(summary['weight_bytes'], 'B')} of weights stay; "
        f"ridge at {plain(machine['ridge'])} FLOP/B",
    )
    if any(row["tiling"] for row in result["products"]):
        yield (
            "Tiling",
            f"for a buffer of {result['buffer_bytes'] / 1024:,.0f} KiB: images×rows×columns of "
            "output, c channels and p filters in a step, and m filters whose sums are held",
        )
    if summary["flops"] is None:
        return
    shapes = ", ".join(f"{name} {dimensions(shape)}" for name, shape in result["shapes"].items())
    yield "Run", f"{si(summary['seconds'], 's')} at batch {result['batch']} ({shapes})"
    ours = counted(summary["packable"] + summary["already_packed"], "product")
    yield (
        "Ours",
        f"{ours} with {summary['flop_share']:.1%} of {si(summary['flops'], 'FLOP')} and "
        f"{summary['time_share']:.0%} of the time",
    )
    if flops := summary["attention_flops"]:
        share = flops / summary["flops"]
        yield "Attention", f"{si(flops, 'FLOP')}, {share:.1%} of the work, for fuse_transformer"
    shares = ((work["op"], work["flops"] / summary["flops"]) for work in result["other_work"][:4])
    if largest := ", ".join(f"{op} {share:.1%}" for op, share in shares if share >= 0.001):
        yield "Not ours", largest
    if summary["packable"]:
        gains = ", ".join(f"{mode} {gain:.1f}×" for mode, gain in summary["gains"].items())
        yield "Expected with all passes", gains
    if device := result["device"]:
        batch = device["break_even_batch"]
        outcome = f"beats this core from batch {batch:,}" if batch else "loses on large batches"
        yield (
            "Device",
            f"{outcome}: {plain(device['gain'])}× at batch {result['batch']}, "
            f"levelling off at {plain(device['gain_limit'])}×",
        )


def verdict(result: Report) -> str:
    summary = result["summary"]
    if not (summary["packable"] or summary["already_packed"]):
        return "Not worth it: no product has a constant that we can pack."
    if summary["best_gain"] is None:
        return "The gain is unknown, since the model did not run."
    gain = f"{summary['best_gain']:.2f}× at batch {result['batch']}"
    if not summary["packable"]:
        return f"Already optimized. With every product at its roofline it would gain {gain}."
    if not summary["worth_it"]:
        gains = summary["gains"]
        best = "f32" if gains["f32"] >= WORTHWHILE_GAIN else max(gains, key=gains.get)
        if gains[best] >= WORTHWHILE_GAIN:
            return (
                f"Packing alone gains at most {gain}. "
                f"Worth trying `all --precision {best}`: about {gains[best]:.1f}×."
            )
        return f"Not worth it: even with every product at its roofline, the gain is {gain}."
    return f"Worth trying: up to {gain}, by Amdahl's law. Run annc-opt bench for the real gain."
