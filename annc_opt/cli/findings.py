"""The wording of an inspection, shared by the terminal and the page."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from annc_opt.check.messages import listed
from annc_opt.cli.summary import kinds
from annc_opt.cli.units import dimensions, percent, plain, si, weight_text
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
_MAX_OPS = 5  # of the host's, on the first screen
_NOTABLE = 0.01  # the least share that is named there


class Table(NamedTuple):
    title: str
    headers: tuple[str, ...]  # ">" marks a column of numbers
    rows: list[tuple[str, ...]]


def overview(result: Report) -> list[Table]:
    """The gain in each precision, and what then holds the time. They fit one screen."""
    if not (modes := result["summary"]["gains"]):
        return []
    cases, ops = result["cases"], result["time_by_op"]
    headers = [header for case in cases for header in (f">Gain{_step(case)}", ">Time")]

    def cells(mode: str) -> Iterator[str]:
        for case in cases:
            gain = case["gains"].get(mode, 1)
            yield from (f"{gain:.2f}×" if mode in modes else "", si(case["seconds"] / gain, "s"))

    gains = [(mode, *cells(mode)) for mode in ("as it is", *modes)]
    hosts = [op for op in ops if not op["ours"]]
    named = sum(op["time_share"] >= _NOTABLE for op in hosts[:_MAX_OPS])
    groups = [
        ("KPGEMM's ops", [op for op in ops if op["ours"]]),
        *((op["op"], [op]) for op in hosts[:named]),
        ("Others", hosts[named:]),
    ]
    return [
        Table("Gains", ("Precision", *headers), gains),
        _time_table("What holds the time", result, groups),
    ]


def _step(case: Report) -> str:
    cached = case["cached_tokens"]
    return "" if cached is None else f", {cached:,} tokens cached" if cached else ", first step"


def _time_table(title: str, result: Report, groups: Iterable[tuple[str, list[Report]]]) -> Table:
    mode = next(iter(result["summary"]["gains"] or ()), "")
    rows: list[tuple[str, ...]] = []
    for name, ops in groups:
        calls, share = (sum(op[key] for op in ops) for key in ("calls", "time_share"))
        rows += [(name, f"{calls:,}" if calls else "", percent(share))] if ops else []
    return Table(title, (f"Op, after `all` in {mode}", ">Calls", ">Share of time"), rows)


def details(result: Report) -> list[Table]:
    """Return those of the long tables that are not empty."""
    ops = ((("KPGEMM's " if op["ours"] else "") + op["op"], [op]) for op in result["time_by_op"])
    layers = [row for row in result["products"] if row["kind"] == "convolution"]
    products = [row for row in result["products"] if row["kind"] != "convolution"]
    tables = (
        _time_table("Every kind of op", result, ops),
        Table("Convolutions", _LAYER_HEADERS, list(map(_layer_cells, layers))),
        Table("Products", _PRODUCT_HEADERS, list(map(_product_cells, products))),
    )
    return [table for table in tables if table.rows]


def _layer_cells(layer: Report) -> tuple[str, ...]:
    status = _status(layer) + ("" if layer["calls"] else " (not run)")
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
    status = _status(product)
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


def _status(row: Report) -> str:
    """`all` may take a product that has no weight to pack, as a part of attention."""
    return "taken by `all`" if row["ours"] and row["reason"] else row["reason"] or row["status"]


def facts(result: Report) -> Iterator[tuple[str, str]]:
    summary = result["summary"]
    if summary["gains"]:
        yield (
            f"Ours in {next(iter(summary['gains']))}",
            f"{percent(summary['time_share'])} of the time that a call takes now, and "
            f"{percent(summary['flop_share'])} of its arithmetic ({si(summary['flops'], 'FLOP')})",
        )
        shares = ((work["op"], work["flops"] / summary["flops"]) for work in result["other_work"])
        if notable := [f"{op} {percent(share)}" for op, share in shares if share >= _NOTABLE]:
            yield "Not ours", f"{', '.join(notable[:_MAX_OPS])} of the arithmetic"
    if left := [row for row in result["products"] if not row["ours"]]:
        largest = max(left, key=lambda row: row["flops"] or 0)
        yield "Left alone", f"{kinds(left)}; the largest because {largest['reason']}"
    if result["shapes"]:
        shapes = [f"{name} {dimensions(shape)}" for name, shape in result["shapes"].items()]
        yield "Run", f"on one thread, with {listed(shapes)}"
    if device := result["device"]:
        batch = device["break_even_batch"]
        outcome = f"beats this core from batch {batch:,}" if batch else "loses on large batches"
        yield (
            "Device",
            f"{outcome}: {plain(device['gain'])}× at batch {result['batch']}, "
            f"levelling off at {plain(device['gain_limit'])}×",
        )


def detailed_facts(result: Report) -> Iterator[tuple[str, str]]:
    """What the long tables assume, and what follows from them."""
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
    if flops := summary["attention_flops"]:
        yield "Attention", f"{percent(flops / summary['flops'])} of the arithmetic"
    if best := summary["best_gain"]:
        yield "Ceiling", f"{best:.2f}×, with each of our products at its float32 roofline"


def verdict(result: Report) -> str:
    summary = result["summary"]
    if not (gains := summary["gains"]):
        return "The gain is unknown; the warnings say why."
    best = max(gains, key=gains.get)
    case = f"at batch {result['batch']}{_step(result['cases'][0])}"
    if gains[best] < WORTHWHILE_GAIN:
        lead = "Already optimized" if summary["already_packed"] else "Not worth it"
        return f"{lead}: {case}, `all` gives at most {gains[best]:.2f}×."
    exact = gains.get("f32", 0)
    parts = [f"{exact:.2f}× in f32"] if exact else []
    if exact < WORTHWHILE_GAIN or gains[best] >= WORTHWHILE_GAIN * exact:
        parts.append(f"{gains[best]:.2f}× in {best}, which is lossy")
    return f"Worth trying: {case}, `all` gives {', and '.join(parts)}."
