"""What a model's products and convolutions cost here, and how much of that KPGEMM could save."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass

from annc_opt import passes, plan, report
from annc_opt.check import inputs
from annc_opt.check.host import ROUTED, started
from annc_opt.errors import ModelError
from annc_opt.findings import Finding, Fusion, Product, Tagged
from annc_opt.formats import ModelFile
from annc_opt.measure import columns, gains, roofline
from annc_opt.measure.roofline import Device, Roof, Workload
from annc_opt.measure.sample import Sample, SampleOptions, sample
from annc_opt.progress import Observer
from annc_opt.report import Report
from annc_opt.sessions import NodeProfile
from kpgemm.shared.format import Format
from kpgemm.shared.ops.conv import Conv

# A smaller gain, even at best, does not repay a second model file and a runtime.
WORTHWHILE_GAIN = 1.1
_TIMING_SECONDS = 0.3


@dataclass(frozen=True)
class InspectOptions:
    sampling: SampleOptions
    batch: int | None = None
    device: Device | None = None
    remeasure: bool = False
    buffer: int | None = None  # the bytes that convolutions are tiled for, if not those of L2


@dataclass(frozen=True)
class _Profiled:
    request: Sample
    steps: list[NodeProfile]
    seconds: float


def inspect(source: ModelFile, options: InspectOptions, observer: Observer) -> Report:
    observer.step("Reading the model")
    findings, attention = _findings(source)
    packable = [finding for finding in findings if isinstance(finding, Product)]
    exact = plan.decide(packable, 4, "f32")
    tagged = [found for found in findings if isinstance(found, Tagged) and found.weights]
    formats = exact.formats | {found.name: found.op.format for found in tagged}
    layers = {f.name: op for f in findings if isinstance(op := getattr(f, "op", None), Conv)}
    observer.step("Measuring this machine")
    machine = roofline.this_machine(options.remeasure)

    observer.step("Running the model")
    warnings = []
    try:
        run = _observe(source, options, inputs.widths(formats.values()))
        steps = list(columns.by_weight(columns.by_layer(run.steps, tagged), findings, formats))
        batch = run.request.batch
    except ModelError as error:
        if options.sampling.inputs:
            raise
        run, batch = None, options.batch or 1
        steps = [
            _assumed_step(n, stored, batch) for n, stored in formats.items() if n not in layers
        ]
        warnings.append(f"{error}; assuming that each product runs once, on {batch} rows")
    if options.batch not in (None, batch):
        warnings.append(
            f"the model's input shape is fixed, so --batch {options.batch} does not apply"
        )

    by_name = {step.product: step for step in steps if step.product}
    ours = {name: step for name, step in by_name.items() if name in formats}
    weight_bytes = sum(formats[name].nbytes for name in ours)
    level = machine.level(weight_bytes)
    roof = machine.roof(level)
    products = report.product_rows(findings, exact)
    buffer_bytes = options.buffer or machine.cache_bytes["L2"]
    for row in products:
        name, step = row["name"], by_name.get(row["name"])
        row["status"] = "packable" if row["status"] == "packed" else row["status"]
        row.update(columns.of_product(step, None if name in layers else formats.get(name), roof))
        if step and name in layers:
            is_first = source.kind == "onnx" and row["status"] != "already packed"
            row.update(columns.of_convolution(layers[name], step, is_first, buffer_bytes, roof))
    our_rows = [row for row in products if row["name"] in ours]
    others = [step for step in steps if step.product not in ours]
    outlook, expected = _outlook(our_rows, ours, others, run), None
    if run:
        share = outlook["time_share"]
        times = gains.in_products(packable, formats, layers, our_rows, machine)
        for mode in times:
            times[mode] += gains.left_outside_products(
                run.seconds, share, steps, attention, machine.peak, mode
            )
        expected = {mode: max(run.seconds / seconds, 1.0) for mode, seconds in times.items()}
    return {
        "format": source.kind,
        "signature": run.request.signature if run else None,
        "batch": batch,
        "shapes": run.request.shapes if run else None,
        "machine": {**asdict(machine), "level": level, "ridge": roof.ridge},
        "buffer_bytes": buffer_bytes,
        "products": products,
        "other_work": _other_work(others),
        "summary": {
            "packable": len(packable),
            "already_packed": len(formats) - len(packable),
            "skipped": len(products) - len(formats),
            "weight_bytes": weight_bytes,
            "attention_flops": _attention_flops(steps, attention) if run else None,
            **outlook,
            "gains": expected,
        },
        "device": _offload(options.device, our_rows, others, weight_bytes, run, roof),
        "warnings": warnings,
    }


def _findings(source: ModelFile) -> tuple[list[Finding], set[str]]:
    """Find what could be packed, and name the products that are part of a spelled-out attention."""
    model = source.load()
    fusions = passes.match(model, ["fuse_transformer"]).findings
    layers = (each for each in fusions if isinstance(each, Fusion) and each.kind == "attention")
    attention = {name for each in layers for name in each.details["products"]}
    return passes.match(model, passes.PACKING).findings, attention


def _attention_flops(steps: Iterable[NodeProfile], products: Collection[str]) -> int:
    return sum(
        step.flops if step.product in products else 2 * step.outputs * step.attention_depth
        for step in steps
    )


def _observe(source: ModelFile, options: InspectOptions, widths: Sequence[int]) -> _Profiled:
    """Shapes, branches and loop counts depend on the data, so we watch a real run."""
    with started(source, ROUTED) as host:
        session = host.open(source, threads=1)
        request = sample(session, options.sampling, options.batch, widths)
        seconds = session.typical_time(request.signature, request.inputs, _TIMING_SECONDS)
        session.close()
        steps = host.profile(source, request.signature, request.inputs)
    return _Profiled(request, steps, seconds)


def _assumed_step(name: str, stored: Format, batch: int) -> NodeProfile:
    return NodeProfile("", name, calls=1, outputs=batch * math.prod(stored.stack) * stored.n)


def _other_work(steps: Sequence[NodeProfile]) -> list[Report]:
    flops: Counter[str] = Counter()
    for step in steps:
        flops[step.op] += step.flops
    return [{"op": op, "flops": count} for op, count in flops.most_common() if count]


def _outlook(
    rows: Sequence[Report],
    ours: Mapping[str, NodeProfile],
    others: Sequence[NodeProfile],
    run: _Profiled | None,
) -> Report:
    """Amdahl's law, with the products' measured time falling to their roofline."""
    our_flops = sum(row["flops"] or 0 for row in rows)
    keys = ("flops", "flop_share", "seconds", "time_share", "product_gain", "best_gain", "worth_it")
    if run is None:
        return {"our_flops": our_flops, **dict.fromkeys(keys)}
    flops = our_flops + sum(step.flops for step in others)
    ideal = sum(row["roofline_seconds"] or 0 for row in rows)
    share = min(max(_time_share(ours.values(), run), ideal / run.seconds), 1.0)
    gain = max(share * run.seconds / ideal, 1.0) if ideal else 1.0
    best = roofline.amdahl(share, gain)
    flop_share = our_flops / flops if flops else 0.0
    values = (flops, flop_share, run.seconds, share, gain, best, best >= WORTHWHILE_GAIN)
    return {"our_flops": our_flops, **dict(zip(keys, values, strict=True))}


def _time_share(ours: Iterable[NodeProfile], run: _Profiled) -> float:
    if any(step.is_stand_in for step in run.steps):
        return sum(step.seconds for step in ours) / sum(step.seconds for step in run.steps)
    # What the host and its profiler spend on the cheapest op, they spend on every op.
    overhead = min((step.seconds / step.calls for step in run.steps), default=0.0)
    return sum(step.seconds - overhead * step.calls for step in ours) / run.seconds


def _offload(
    device: Device | None,
    rows: Sequence[Report],
    others: Sequence[NodeProfile],
    weight_bytes: int,
    run: _Profiled | None,
    cpu: Roof,
) -> Report | None:
    if device is None or run is None:
        return None
    flops = sum(row["flops"] or 0 for row in rows) + sum(step.flops for step in others)
    nbytes = sum(row["bytes"] or 0 for row in rows) + sum(step.nbytes for step in others)
    batch = run.request.batch
    work = Workload(
        flops / batch,
        max(nbytes - weight_bytes, 1) / batch,
        run.request.transferred_bytes / batch,
        weight_bytes,
    )
    return {
        **asdict(device),
        "request": {"flops": work.flops, "bytes": work.nbytes, "transferred": work.transferred},
        "break_even_batch": device.break_even(work, cpu),
        "gain": float(work.seconds_on(cpu, batch) / device.seconds(work, batch)),
        "gain_limit": device.limit(work, cpu),
    }
