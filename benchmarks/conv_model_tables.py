"""The results for whole convolutional networks, as Markdown."""

from collections.abc import Iterator

from benchmarks.markdown import table
from benchmarks.ratios import Case, where

_HOSTS = ("ort", "tensorflow")


def tables(results: dict) -> Iterator[str]:
    onnx, keras = results.get("conv_models", []), results.get("keras_cnn", [])
    for threads in dict.fromkeys(case["threads"] for case in onnx + keras):
        own, theirs = where(onnx, threads=threads), where(keras, threads=threads)
        title = f"Convolutional networks on {threads} thread{'s' * (threads > 1)}"
        header = ["Model", "Original, ms", "Over the original", "Over OpenVINO", "Error"]
        yield table(title, header, map(_row, own + theirs))


def _row(case: Case) -> list[str]:
    seconds = case["seconds"]
    original = next(seconds[host] for host in _HOSTS if host in seconds)
    return [
        case["model"],
        f"{original * 1e3:.1f}",
        f"{original / seconds['ours']:.2f}",
        f"{seconds['openvino'] / seconds['ours']:.2f}" if "openvino" in seconds else "",
        f"{case['error']:.0e}",
    ]
