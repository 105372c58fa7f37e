"""The products' speed by row count, on one thread."""

from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from benchmarks import ratios

LINES = {
    "KPGEMM": ["ours"],
    "ONNX Runtime, best mode": ratios.ORT_MODES,
    "OpenVINO": ["openvino"],
    "OpenBLAS": ["openblas"],
}
PANELS = {
    "768×768, warm": {"k": 768, "n": 768, "evicted": False},
    "768×768, evicted": {"k": 768, "n": 768, "evicted": True},
    "4096×4096": {"k": 4096, "n": 4096},
}


def save(results: dict, path: Path) -> None:
    figure = Figure(figsize=(11, 3.4), layout="constrained")
    products = ratios.where(
        results["products"], threads=1, isa=results["machine"]["isa"], left=False
    )
    for axes, (title, fields) in zip(
        figure.subplots(1, 3, sharey=True), PANELS.items(), strict=True
    ):
        cases = ratios.where(products, **fields)
        rows = [case["m"] for case in cases]
        times = {label: [ratios.fastest(c, names) for c in cases] for label, names in LINES.items()}
        times["roofline"] = [max(c["compute_seconds"], c["read_seconds"]) for c in cases]
        for label, seconds in times.items():
            rates = [
                2e-9 * c["m"] * c["k"] * c["n"] / s for c, s in zip(cases, seconds, strict=True)
            ]
            axes.plot(rows, rates, "k:" if label == "roofline" else ".-", label=label)
        axes.set(title=title, xscale="log", xlabel="rows", xticks=rows, xticklabels=rows)
        axes.minorticks_off()
    figure.axes[0].set(ylabel="GFLOP/s", ylim=0)
    legend = figure.axes[0].get_legend_handles_labels()
    figure.legend(*legend, loc="outside lower center", ncols=len(LINES) + 1, frameon=False)
    write_svg(figure, path)


def write_svg(figure: Figure, path: Path) -> None:
    """The same figure gives the same bytes."""
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "annc-opt"}):
        figure.savefig(path, metadata={"Date": None})
