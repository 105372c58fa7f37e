"""Every case of every suite, as Markdown."""

from collections.abc import Iterator
from statistics import geometric_mean

from benchmarks import integer_tables, ratios, sequence_tables, tool_tables, transformer_tables
from benchmarks.markdown import table
from benchmarks.ratios import Case, over, where
from kpgemm.shared.format import PRECISIONS


def _machine(about: dict) -> str:
    caches = ", ".join(f"{level} {size >> 10} KiB" for level, size in about["caches"].items())
    bandwidth = ", ".join(f"{level} {rate / 1e9:.0f}" for level, rate in about["bandwidth"].items())
    rows = [
        ("CPU", f"{about['cpu']}, {about['cores']} cores; {caches}"),
        ("Kernels", f"KPGEMM `{about['isa']}`, OpenBLAS `{about['openblas_kernel']}`"),
        ("One core's FMA peak", f"{about['fma_peak'] / 1e9:.0f} GFLOP/s"),
        ("One core's read bandwidth, GB/s", bandwidth),
        ("Versions", ", ".join(f"{name} {version}" for name, version in about["versions"].items())),
        ("oneDNN in TensorFlow as installed", "on" if about["onednn"] else "off"),
    ]
    return table("Machine", ["", ""], rows)


def _products(cases: list[Case]) -> str:
    def cell(found: list[Case]) -> str:
        if not found:
            return ""
        (case,) = found
        speeds = f"{ratios.over_openblas(case):.2f} / {ratios.over_best_host(case):.2f}"
        return f"{speeds} / {ratios.share_of_roofline(case):.0%}"

    counts = sorted({case["m"] for case in cases})
    weights = dict.fromkeys((c["left"], c["evicted"], c["k"], c["n"]) for c in cases)
    rows = [
        [
            f"{k}×{n}" + ", left" * left + (", evicted" if evicted else ""),
            *(cell(where(cases, left=left, evicted=evicted, k=k, n=n, m=m)) for m in counts),
        ]
        for left, evicted, k, n in weights
    ]
    title = "Products on one thread: over OpenBLAS / over the best other host / share of roofline"
    return table(title, ["k×n, by rows", *counts], rows)


def _models(onnx: list[Case], tensorflow: list[Case], onednn: bool) -> str:
    columns = {
        "ONNX Runtime": (onnx, over(["ort"], "ours")),
        "its best mode": (onnx, over(ratios.ORT_MODES, "ours")),
        "OpenVINO": (onnx, over(["openvino"], "ours")),
        "TensorFlow": (where(tensorflow, onednn=onednn), over(["variables"], "ours-variables")),
        "XLA": (
            [c for c in where(tensorflow, onednn=onednn) if "xla" in c["seconds"]],
            over(["xla"], "ours-xla"),
        ),
        "best TensorFlow": (ratios.best_tensorflow_runs(tensorflow), ratios.over_best_tensorflow),
    }
    rows = [
        [
            model,
            size,
            *(
                "".join(f"{ratio(case):.2f}" for case in where(cases, model=model, size=size))
                for cases, ratio in columns.values()
            ),
        ]
        for model, size in dict.fromkeys((c["model"], c["size"]) for c in onnx + tensorflow)
    ]
    return table(
        "Models on one thread: our speed over each", ["Model", "Batch or tokens", *columns], rows
    )


def _auto_jit(cases: list[Case]) -> str:
    def cell(case: Case) -> str:
        return " / ".join(
            f"{over(['original'], way)(case):.2f}" for way in ("all", "layout_matmul")
        )

    rows = [
        [model, *map(cell, where(cases, model=model))]
        for model in dict.fromkeys(case["model"] for case in cases)
    ]
    batches = dict.fromkeys(case["size"] for case in cases)
    return table(
        "Under auto-jit: `all` / `layout_matmul` over the original",
        ["MLP, by batch", *batches],
        rows,
    )


def _precisions(products: list[Case]) -> Iterator[str]:
    groups = {
        "1–4 rows, streamed": where(products, streamed=True),
        "64 rows up, k and n ≥ 768": [c for c in products if c["m"] >= 64 and c["k"] >= 768],
        "32 rows up, k and n ≥ 768": [c for c in products if c["m"] >= 32 and c["k"] >= 768],
    }
    rows = []
    for mode in PRECISIONS[1:]:
        gain = over(["f32"], mode)
        rows.append(
            [
                f"`{mode}`",
                *(f"{geometric_mean(map(gain, group)):.2f}" for group in groups.values()),
                f"{min(map(gain, products)):.2f}",
                f"{max(case['error'][mode] for case in products):.1e}",
                ", ".join(sorted({f"`{case['ran'][mode]}`" for case in products})),
            ]
        )
    header = ["Mode", *groups, "Worst case", "Largest error", "Arithmetic that ran"]
    yield table("Lossy modes: products, speed over our own f32", header, rows)

    if rivals := [case for case in products if "openvino-bf16" in case["seconds"]]:
        gain = geometric_mean(map(over(["openvino-bf16"], "bf16"), rivals))
        yield f"Lossy: `bf16` runs at {gain:.2f}× OpenVINO's bf16.\n"


def loading(load: Case) -> str:
    names = {
        "ort": "ONNX Runtime",
        "ort-unpacked": "Without its prepacking",
        "ort-saved": "With its packed weights saved",
        "ours": "Ours",
    }
    rows = [
        (names[host], f"{seconds * 1e3:.1f}", f"{load['bytes'][host] / 1e6:.0f}")
        for host, seconds in load["seconds"].items()
    ]
    header = ["", "Session creation, ms", "Four workers' memory, MB"]
    return table("Loading a 403 MB ONNX model", header, rows)


def _call_overhead(call: Case) -> str:
    ours, numpy = (call["seconds"][name] * 1e6 for name in ("ours", "numpy"))
    return f"A 1×8×8 product takes {ours:.2f} µs in `kpgemm.matmul` and {numpy:.2f} µs in NumPy.\n"


def markdown(results: dict) -> str:
    about = results["machine"]
    suites = [results.get(name, []) for name in ("products", "onnx_models", "tensorflow_models")]
    products, onnx, tensorflow = (where(suite, threads=1, isa=about["isa"]) for suite in suites)
    parts = [_machine(about)]
    if products:
        parts.append(_products(products))
    if onnx or tensorflow:
        parts.append(_models(onnx, tensorflow, about["onednn"]))
    if ranker := results.get("keras_ranker"):
        gains = [f"{over(['variables'], 'ours')(case):.2f}" for case in ranker]
        title = "The demo's Keras 3 ranker on one thread"
        header = ["Batch", *(case["size"] for case in ranker)]
        parts.append(table(title, header, [["Over TensorFlow as installed", *gains]]))
    if "auto_jit" in results:
        parts.append(_auto_jit(results["auto_jit"]))
    if "overheads" in results:
        parts.append(_call_overhead(results["overheads"][0]))
    if "precisions" in results:
        parts += _precisions(where(results["precisions"], threads=1))
    parts += integer_tables.tables(results)
    if "transformer_models" in results:
        parts += transformer_tables.tables(results["transformer_models"])
    parts += sequence_tables.every_case(results.get("sequences", []))
    if "predictions" in results:
        parts.append(tool_tables.predictions(results["predictions"]))
    return "\n".join(parts)
