"""Each line of the summaries: which cases it covers, and whose speed is held against whose."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from benchmarks.report import markdown
from benchmarks.report.cases import Case, Ratio, by_request, by_threads, fastest, speed

Filter = Callable[[Case], bool]

PEER = fastest("ort", "openvino")
OVER_PEERS = speed(fastest("ours"), PEER)
NOISE = speed("twin")
# A quicker model cannot keep several threads busy.
SCALING_SECONDS = 0.005


def _from(suite: str, *models: str) -> Filter:
    """The cases of a suite, or of its models whose names start in one of these ways."""
    return lambda case: case["suite"] == suite and case["model"].startswith(models or "")


_PUBLISHED, _RANKERS = _from("published"), _from("rankers")
_LAYERS = _from("convolutions", "chain")
_RANDOM_CNNS = _from("convolutions", "unet", "detector", "mobilenet")


def _is_convolutional(case: Case) -> bool:
    others = _from("published", "resnet", "wav2vec2", "piper"), _from("tensorflow", "keras_cnn")
    return any(covers(case) for covers in (_RANDOM_CNNS, *others))


def _has_xla(case: Case) -> bool:
    return "f32-xla" in case["seconds"]


class Comparison(NamedTuple):
    title: str
    covers: Filter
    ratio: Ratio


_OVER_ORT = speed("int8", fastest("ort", usable=False))
_OVER_ANY_PEER = speed("int8", fastest("ort", "openvino", usable=False))

FOR_THE_PAGE = (
    Comparison("Published models: `f32` over the original", _PUBLISHED, speed("f32")),
    Comparison("Published models: our fastest over the peers'", _PUBLISHED, OVER_PEERS),
    Comparison("Rankers and MLPs: `f32` over the original", _RANKERS, speed("f32")),
    Comparison("Rankers and MLPs: `int8` over ONNX Runtime's fastest", _RANKERS, _OVER_ORT),
    Comparison("3×3 layers: `int8` over the peers'", _LAYERS, speed("int8", PEER)),
    Comparison(
        "LSTM and GRU: `int8` over ONNX Runtime's fastest",
        _from("sequences", "lstm", "gru"),
        _OVER_ORT,
    ),
    Comparison("TensorFlow: `f32` over the original", _from("tensorflow"), speed("f32")),
    Comparison("TensorFlow: `int8` over the original", _from("tensorflow"), speed("int8")),
    Comparison("XLA: `f32` over the original", _has_xla, speed("f32-xla", "tensorflow-xla")),
    Comparison(
        "`f32` over TensorFlow's fastest set-up", _has_xla, speed("f32", fastest("tensorflow"))
    ),
    Comparison("Single products: `f32` over OpenBLAS", _from("products"), speed("f32")),
)
FOR_THE_REPORT = (
    Comparison(
        "Convolutional models: `int8` over the peers' fastest",
        _is_convolutional,
        speed("int8", PEER),
    ),
    Comparison("Convolutional models: our fastest over the peers'", _is_convolutional, OVER_PEERS),
    Comparison(
        "Convolutional models: `int16` over `f32`", _is_convolutional, speed("int16", "f32")
    ),
    Comparison(
        "Attention alone: `int8` over `f32`", _from("sequences", "attention"), speed("int8", "f32")
    ),
    Comparison(
        "Whisper: `int8` over the peers', at any error",
        _from("published", "whisper"),
        _OVER_ANY_PEER,
    ),
    Comparison("MiniLM, 512 tokens: the same", _from("sequences", "long-text"), _OVER_ANY_PEER),
    Comparison(
        "SmolLM2's prompt: `int8` over ONNX Runtime's, at any error",
        _from("published", "smollm2-prompt"),
        _OVER_ORT,
    ),
    Comparison("SmolLM2's next token: the same", _from("published", "smollm2-token"), _OVER_ORT),
    Comparison("LSTM: `int8` over ONNX Runtime's fastest", _from("sequences", "lstm"), _OVER_ORT),
    Comparison("GRU: `int8` over ONNX Runtime's float32", _from("sequences", "gru"), _OVER_ORT),
    Comparison(
        "`int8` from a quantized file over `int8` from float32",
        _from("quantized"),
        speed("int8-from-quantized", "int8"),
    ),
    Comparison("Single products: `kn4` over `kn16`", _from("products"), speed("f32-kn4", "f32")),
)


def summary(cases: list[Case], comparisons: Sequence[Comparison]) -> str:
    runs, rows = by_threads(cases), []
    for title, covers, ratio in comparisons:
        if covered := list(filter(covers, cases)):
            columns = ([ratio(case) for case in run if covers(case)] for run in runs.values())
            noise = markdown.span([NOISE(case) for case in covered])
            rows.append([title, *map(markdown.mean_and_worst, columns), noise])
    return markdown.table(["Mean (worst)", *runs, "Noise"], rows)


def scaling(cases: list[Case]) -> str:
    """How much each mode gains from all threads, on whole models in ONNX Runtime."""
    models = [case for case in cases if _PUBLISHED(case) or _RANKERS(case) or _RANDOM_CNNS(case)]
    pairs = [
        group
        for group in by_request(models)
        if len(group) == 2 and group[0]["seconds"]["original"] > SCALING_SECONDS
    ]
    if not pairs:
        return ""

    def gains(mode: str) -> list[float]:
        return [one["seconds"][mode] / many["seconds"][mode] for one, many in pairs]

    def over_the_host(mode: str) -> list[float]:
        return [ours / host for ours, host in zip(gains(mode), gains("original"), strict=True)]

    modes = ("original", "f32", "int8", "twin")
    return markdown.table(
        ["Mean (worst)", "The original", "`f32`", "`int8`", "Noise"],
        [
            [
                f"{pairs[0][1]['threads']} threads over one",
                *(markdown.mean_and_worst(gains(mode)) for mode in modes[:-1]),
                "",
            ],
            [
                "That, over the original's",
                "",
                *(markdown.mean_and_worst(over_the_host(mode)) for mode in modes[1:]),
            ],
        ],
    )
