"""What `all` would gain on a model here, and what its products and convolutions cost."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field

from annc_opt import passes, plan, report
from annc_opt.check import inputs
from annc_opt.check.host import ROUTED, RemoteSession, started
from annc_opt.errors import ModelError
from annc_opt.findings import Product, Tagged
from annc_opt.formats import ModelFile
from annc_opt.measure import columns, roofline, shares, trials
from annc_opt.measure.roofline import Device, Roof, Workload
from annc_opt.measure.sample import Sample, SampleOptions, samples
from annc_opt.options import Options
from annc_opt.progress import Observer
from annc_opt.report import Report
from annc_opt.sessions import NodeProfile
from kpgemm.shared.format import PRECISIONS, Format
from kpgemm.shared.ops.conv import Conv

# A smaller gain does not repay a second model file and a runtime.
WORTHWHILE_GAIN = 1.1
_MEASURED_KEYS = (
    *("flops", "flop_share", "attention_flops", "seconds", "time_share"),
    *("product_gain", "best_gain", "worth_it", "gains"),
)


@dataclass(frozen=True)
class InspectOptions:
    sampling: SampleOptions
    batch: int | None = None
    device: Device | None = None
    remeasure: bool = False
    buffer: int | None = None  # the bytes that convolutions are tiled for, if not those of L2
    precisions: Sequence[str] = PRECISIONS


@dataclass
class _Run:
    """What was seen of a model that runs. Shapes, branches and loop counts depend on the data."""

    request: Sample
    steps: list[NodeProfile]
    cases: list[Report]  # the seconds and gains of this request, then of a decoder's other steps
    # These describe the model after `all`, in the first precision that could be tried.
    skipped: dict[str, str] = field(default_factory=dict)  # each product left alone, and why
    steps_after: list[NodeProfile] = field(default_factory=list)
    time_by_op: list[Report] = field(default_factory=list)


def inspect(source: ModelFile, options: InspectOptions, observer: Observer) -> Report:
    observer.step("Reading the model")
    findings = passes.match(source.load(), passes.PACKING).findings
    packable = [finding for finding in findings if isinstance(finding, Product)]
    exact = plan.decide(packable, Options((passes.ALL,)).panel_width, "f32")
    tagged = [found for found in findings if isinstance(found, Tagged) and found.weights]
    formats = exact.formats | {found.name: found.op.format for found in tagged}
    layers = {f.name: op for f in findings if isinstance(op := getattr(f, "op", None), Conv)}
    observer.step("Measuring this machine")
    machine = roofline.this_machine(options.remeasure)

    observer.step("Running the model")
    warnings: list[str] = []
    try:
        run = _observe(source, options, inputs.widths(formats.values()), observer, warnings)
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
    weight_bytes = sum(formats[name].nbytes for name in by_name if name in formats)
    level = machine.level(weight_bytes)
    roof = machine.roof(level)
    products = report.product_rows(findings, exact)
    buffer_bytes = options.buffer or machine.cache_bytes["L2"]
    for row in products:
        name, step = row["name"], by_name.get(row["name"])
        row["status"] = "packable" if row["status"] == "packed" else row["status"]
        reason = run.skipped.get(name) if run and run.cases[0]["gains"] else row["reason"]
        row.update(ours=not reason, reason=reason or row["reason"])
        row.update(columns.of_product(step, None if name in layers else formats.get(name), roof))
        if step and name in layers:
            is_first = source.kind == "onnx" and row["status"] != "already packed"
            row.update(columns.of_convolution(layers[name], step, is_first, buffer_bytes, roof))
    weighted = [row for row in products if row["name"] in formats and row["flops"]]
    others = [step for step in steps if step.product not in formats]
    flops = sum(row["flops"] for row in weighted) + sum(step.flops for step in others)
    nbytes = sum(row["bytes"] for row in weighted) + sum(step.nbytes for step in others)
    return {
        "format": source.kind,
        "signature": run.request.signature if run else None,
        "batch": batch,
        "shapes": run.request.shapes if run else None,
        "machine": {**asdict(machine), "level": level, "ridge": roof.ridge},
        "buffer_bytes": buffer_bytes,
        "products": products,
        "other_work": shares.other_work(run.steps_after if run else ()),
        "time_by_op": run.time_by_op if run else [],
        "cases": run.cases if run else [],
        "summary": {
            "packable": len(packable),
            "already_packed": len(formats) - len(packable),
            "skipped": len(products) - len(formats),
            "weight_bytes": weight_bytes,
            **_outlook([row for row in weighted if row["ours"]], flops, run),
        },
        "device": _offload(options.device, flops, nbytes, weight_bytes, run, roof),
        "warnings": warnings,
    }


def _observe(
    source: ModelFile,
    options: InspectOptions,
    widths: Sequence[int],
    observer: Observer,
    warnings: list[str],
) -> _Run:
    with started(source, ROUTED) as host, host.open(source, threads=1) as session:
        found = samples(session, options.sampling, options.batch, widths)
        requests = list({each.cached_tokens: each for each in found}.values())
        cases: list[Report] = [
            {
                "cached_tokens": each.cached_tokens,
                "seconds": min(trials.race([session], each))[0],
                "gains": {},
            }
            for each in requests
        ]
        first = requests[0]
        run = _Run(first, host.profile(source, first.signature, first.inputs), cases)
        for precision in options.precisions:
            observer.step(f"Trying `all` in {precision}")
            try:
                _try(precision, session, requests, run)
            except ModelError as error:
                warnings.append(f"the gain in {precision} is unknown: {error}")
    return run


def _try(precision: str, original: RemoteSession, requests: Sequence[Sample], run: _Run) -> None:
    """Add this precision's gains to the run. The first one also shows what is left to the host."""
    with trials.optimized(original.source, precision) as (copy, made):
        gains = trials.gains(original, copy, requests)
        if not run.cases[0]["gains"]:
            call = copy, run.request.signature, run.request.inputs
            timed = original.host.profile(*call, is_timed=True)
            run.steps_after = run.steps if copy == original.source else original.host.profile(*call)
            run.time_by_op = shares.time_by_op(timed, run.cases[0]["seconds"] / gains[0])
            run.skipped = {row["name"]: row["reason"] for row in made["products"] if row["reason"]}
    for case, gain in zip(run.cases, gains, strict=True):
        case["gains"][precision] = gain


def _assumed_step(name: str, stored: Format, batch: int) -> NodeProfile:
    return NodeProfile("", name, calls=1, outputs=batch * math.prod(stored.stack) * stored.n)


def _outlook(taken: Sequence[Report], flops: int, run: _Run | None) -> Report:
    """Whatever the host no longer does after `all` is ours, the ops fused into ours included."""
    our_flops = sum(row["flops"] for row in taken)
    if not (run and (gains := run.cases[0]["gains"])):
        return {"our_flops": our_flops, **dict.fromkeys(_MEASURED_KEYS)}
    left = sum(work["flops"] for work in shares.other_work(run.steps_after))
    our_flops = max(flops - left, our_flops)
    seconds, first_gain = run.cases[0]["seconds"], next(iter(gains.values()))
    share_after = sum(row["time_share"] for row in run.time_by_op if row["ours"])
    share = max(1 - (1 - share_after) / first_gain, 0.0) if share_after else 0.0
    ideal = sum(row["roofline_seconds"] for row in taken)
    product_gain = max(share * seconds / ideal, 1.0) if ideal else 1.0
    # Winograd's forms and fused ops can beat the products' roofline.
    best_gain = max(roofline.amdahl(share, product_gain), gains.get("f32", 1.0))
    return {
        "our_flops": our_flops,
        "flops": flops,
        "flop_share": our_flops / flops if flops else 0.0,
        "attention_flops": sum(2 * step.outputs * step.attention_depth for step in run.steps_after),
        "seconds": seconds,
        "time_share": share,
        "product_gain": product_gain,
        "best_gain": best_gain,
        "worth_it": best_gain >= WORTHWHILE_GAIN,
        "gains": gains,
    }


def _offload(
    device: Device | None, flops: int, nbytes: int, weight_bytes: int, run: _Run | None, cpu: Roof
) -> Report | None:
    if device is None or run is None:
        return None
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
