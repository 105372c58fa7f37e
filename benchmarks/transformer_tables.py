"""The transformers' results as Markdown."""

from collections.abc import Iterator

from benchmarks.markdown import table
from benchmarks.ratios import Case, over, where

_NAMES = {
    "ort": "ONNX Runtime",
    "f32": "`f32`",
    "openvino": "OpenVINO f32",
    "int8": "`int8`",
    "ort-int8": "`quantize_dynamic`",
    "openvino-bf16": "OpenVINO bf16",
}
_EXACT = ("ort", "f32", "openvino")


def _hosts(cases: list[Case]) -> list[str]:
    return [host for host in _NAMES if host in cases[0]["seconds"]]


def _with_error(figure: str, case: Case, host: str) -> str:
    return figure if host in _EXACT else f"{figure} ({case['error'][host]:.0e})"


def _encoders(cases: list[Case]) -> str:
    hosts = _hosts(cases)[1:]
    rows = [
        [
            case["model"],
            f"{case['batch']}×{case['tokens']}",
            f"{case['seconds']['ort'] * 1e3:.1f}",
            *(_with_error(f"{over(['ort'], host)(case):.2f}", case, host) for host in hosts),
        ]
        for case in cases
    ]
    header = ["Model", "Batch × tokens", "ONNX Runtime, ms", *map(_NAMES.get, hosts)]
    return table("Encoders on one thread: speed over ONNX Runtime (1 − cosine)", header, rows)


def _decoders(cases: list[Case]) -> str:
    hosts = _hosts(cases)
    rows = [
        [
            case["threads"],
            case["prompt"],
            *(_with_error(f"{1 / case['seconds'][host]:.1f}", case, host) for host in hosts),
        ]
        for case in cases
    ]
    header = ["Threads", "Tokens in the cache", *map(_NAMES.get, hosts)]
    return table("SmolLM2-135M: tokens a second (KL divergence)", header, rows)


def _memory(cases: list[Case]) -> str:
    rows = [
        [_NAMES[host], *(f"{case['bytes'][host] / 1e6:.1f}" for case in cases)]
        for host in cases[0]["bytes"]
    ]
    header = ["Tokens", *(f"{case['length']:,}" for case in cases)]
    return table("One attention layer of width 384: the memory that a call takes, MB", header, rows)


def tables(cases: list[Case]) -> Iterator[str]:
    encoders, decoders, memory = (
        [case for case in cases if key in case] for key in ("tokens", "prompt", "length")
    )
    yield _encoders(where(encoders, threads=1))
    yield _decoders(decoders)
    yield _memory(memory)
