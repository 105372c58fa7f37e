"""The results for chains of 3x3 layers, as Markdown."""

from collections.abc import Iterator

from benchmarks.markdown import table
from benchmarks.ratios import Case, over, where

_OVER_ORT, _OVER_OPENVINO = over(["ort"], "ours"), over(["openvino"], "ours")


def tables(cases: list[Case]) -> Iterator[str]:
    counts = sorted({case["threads"] for case in cases})
    names = {count: f"{count} thread{'s' * (count > 1)}" for count in counts}
    layers = where(cases, grows=False)
    rows = []
    for first in where(layers, threads=counts[0]):
        runs = where(layers, side=first["side"], channels=first["channels"])
        speeds = (f"{_OVER_ORT(run):.2f} / {_OVER_OPENVINO(run):.2f}" for run in runs)
        rows.append([_name(first), f"`{first['form']}`", *speeds, f"{first['error']:.0e}"])
    title = "Six 3×3 layers: our speed over ONNX Runtime / over OpenVINO"
    yield table(title, ["Image × channels", "Form", *names.values(), "Error"], rows)

    header = ["Image × channels", "ns for each pixel", "Over ONNX Runtime", "Buffer in use, KiB"]
    rows = [
        [
            _name(case),
            f"{case['seconds']['ours'] * 1e9 / case['side'] ** 2:.0f}",
            f"{_OVER_ORT(case):.2f}",
            case["buffer_bytes"] >> 10,
        ]
        for case in where(cases, grows=True, threads=counts[0])
    ]
    yield table(f"Six 3×3 layers as the image grows, {names[counts[0]]}", header, rows)


def _name(case: Case) -> str:
    return f"{case['side']}×{case['side']}×{case['channels']}"
