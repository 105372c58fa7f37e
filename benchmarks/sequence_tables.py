"""The results of the suite `sequences`, as Markdown."""

from statistics import geometric_mean

from benchmarks.markdown import table
from benchmarks.ratios import Case, by_threads, over, where

_PEERS = {
    "original": "ONNX Runtime's float32",
    "ort-int8": "ONNX Runtime's int8",
    "openvino-int8": "OpenVINO's int8",
    "openvino-bf16": "OpenVINO's bf16",
}
_MODES = {**_PEERS, "f32": "our `f32`", "int8": "our `int8`"}
# Each kind of case: its title, and the modes whose fastest our `int8` is held against.
_KINDS = {
    "attention": ("Attention alone", ["f32"]),
    "LSTM": ("LSTM layers", _PEERS),
    "GRU": ("GRU layers", _PEERS),
    "whisper": ("Whisper-base's encoder", _PEERS),
    "minilm": ("MiniLM, 512 tokens", _PEERS),
    "prompt": ("SmolLM2, a prompt", _PEERS),
    "token": ("SmolLM2, the next token", _PEERS),
}


def _peer(case: Case) -> str:
    rivals = [mode for mode in _KINDS[case["kind"]][1] if mode in case["seconds"]]
    return min(rivals, key=case["seconds"].get)


def summary(cases: list[Case], about: dict) -> str:
    def speed(run: list[Case]) -> str:
        ratios = [over([_peer(case)], "int8")(case) for case in run]
        return f"{geometric_mean(ratios):.2f}" + f" ({min(ratios):.2f})" * (len(ratios) > 1)

    def row(kind: str) -> list[str]:
        columns = [where(run, kind=kind) for run in runs.values()]
        first = columns[0]
        peers = " or ".join(dict.fromkeys(_MODES[_peer(case)] for case in first))
        ours = max(case["error"]["int8"] for case in first)
        theirs = max(case["error"][_peer(case)] for case in first)
        return [_KINDS[kind][0], *map(speed, columns), f"{ours:.1e}", f"{peers} ({theirs:.1e})"]

    runs = by_threads(cases)
    title = f"`int8` over the peer: geometric mean (worst case), on {about['cpu']}"
    header = ["", *runs, "Our error", "The peer on one thread (its error)"]
    return table(title, header, map(row, _KINDS))


def every_case(cases: list[Case]) -> list[str]:
    def cell(case: Case, mode: str) -> str:
        if mode not in case["seconds"]:
            return ""
        return f"{over(['original'], mode)(case):.2f} ({case['error'][mode]:.1e})"

    def row(case: Case) -> list[str]:
        cells = (cell(case, mode) for mode in modes)
        original = f"{case['seconds']['original'] * 1e3:.3g}"
        return [f"{case['kind']}, {case['size']}", original, *cells]

    modes = [mode for mode in _MODES if mode != "original"]
    header = ["", "Original, ms", *map(_MODES.get, modes)]
    return [
        table(f"Sequences: speed over the original (error), on {heading}", header, map(row, run))
        for heading, run in by_threads(cases).items()
    ]
