"""The overview as a table and as a plot."""

from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from benchmarks.markdown import table
from benchmarks.ratios import Case, over
from kpgemm.shared.format import PRECISIONS

PEERS = {
    "ort-twin": "ONNX Runtime, float32",
    "ort-int8": "ONNX Runtime, int8",
    "openvino-f32": "OpenVINO, float32",
    "openvino-bf16": "OpenVINO, bf16",
}
_EXACT = 1e-7  # where the plot shows an error of zero


def markdown(cases: list[Case], cpu: str) -> str:
    def cell(case: Case, host: str) -> str:
        if host not in case["seconds"]:
            return "not on this CPU"
        error = case["error"][host]
        return f"{over(['ort'], host)(case):.2f} ({(error and format(error, '.0e')) or 0})"

    names = {**PEERS, **{precision: f"Ours, `{precision}`" for precision in PRECISIONS}}
    rows = [[name, *(cell(case, host) for case in cases)] for host, name in names.items()]
    rows.append(["The original's time, ms", *(f"{c['seconds']['ort'] * 1e3:.3g}" for c in cases)])
    title = f"Speed over the original in ONNX Runtime (error), on one core of {cpu}"
    return table(title, ["", *(case["model"] for case in cases)], rows)


def save_plot(cases: list[Case], cpu: str, path: Path) -> None:
    figure = Figure(figsize=(11, 4), layout="constrained")
    figure.suptitle(f"One core of {cpu}: higher is faster, and left is more exact", fontsize=10)
    styles = {
        **{
            host: {"label": name, "marker": marker, "color": "black", "fillstyle": "none"}
            for (host, name), marker in zip(PEERS.items(), "sD^v", strict=True)
        },
        **{mode: {"label": f"Ours, {mode}", "marker": "o"} for mode in PRECISIONS},
    }
    panels = figure.subplots(1, len(cases), sharex=True, sharey=True, squeeze=False)[0]
    for axes, case in zip(panels, cases, strict=True):
        axes.axhline(1, color="grey", linewidth=0.5)
        for host, style in styles.items():
            if host in case["seconds"]:
                point = max(case["error"][host], _EXACT), over(["ort"], host)(case)
                axes.plot(*point, linestyle="", alpha=0.8, **style)
        axes.set(title=case["model"], xscale="log", xlabel="error")
    panels[0].set(ylabel="speed over ONNX Runtime's float32", ylim=0)
    legend = panels[0].get_legend_handles_labels()
    figure.legend(*legend, loc="outside lower center", ncols=6, frameon=False)
    # Without a date or random ids, the same results give the same bytes.
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "annc-opt"}):
        figure.savefig(path, metadata={"Date": None})
