"""The results of the suite `convolutions`, as Markdown."""

from statistics import geometric_mean

from benchmarks import conv_names, conv_peers
from benchmarks.markdown import table
from benchmarks.ratios import Case, Ratio, by_threads, over

_SMALLEST_SIDE = 14  # of the layers that the means cover
_OUR_MODES = ("f32", "bf16", "int16", "int8")
_STAND_INS = {
    **{f"ort-{form}": form for form in ("QDQ", "QOperator")},
    **dict.fromkeys(("ort-products", "openvino-products"), "partly int8"),
    **dict.fromkeys(("original", "ort-f32", "openvino-f32"), "float32"),
    "ort-dynamic": "dynamic int8",
    "openvino-bf16": "bf16",
}


def has_every_model(cases: list[Case]) -> bool:
    return {case["model"] for case in cases} >= {*conv_names.ALL}


def markdown(cases: list[Case], about: dict) -> str:
    cases = sorted(cases, key=lambda case: conv_names.ALL.index(case["model"]))
    runs = by_threads(cases)
    versions = ", ".join(
        f"{name} {about['versions'][name]}"
        for name in ("onnxruntime", "openvino", "nncf", "tensorflow")
    )
    return "\n".join(
        [
            f"Measured on {about['cpu']}, with {versions}.\n",
            _summary(runs),
            *(_every_case(heading, run) for heading, run in runs.items()),
        ]
    )


def _over_peer(case: Case, mode: str = "int8") -> float:
    return over([conv_peers.peer(case)], mode)(case)


def _usable_over_peer(case: Case) -> float:
    """Holds us to the peers' limit on the error too."""
    usable = [
        m for m in _OUR_MODES if m in case["error"] and conv_peers.is_usable(case["error"][m])
    ]
    return _over_peer(case, "int8" if "int8" in usable else conv_peers.fastest(case, usable))


def _summary(runs: dict[str, list[Case]]) -> str:
    def row(title: str, names: list[str] | tuple[str, ...], ratio: Ratio) -> list[str]:
        columns = ([ratio(case) for case in run if case["model"] in names] for run in runs.values())
        return [title, *(f"{geometric_mean(c):.2f} ({min(c):.2f})" if c else "" for c in columns)]

    layers = [name for name, (side, _) in conv_names.CHAINS.items() if side >= _SMALLEST_SIDE]
    models = conv_names.MODELS
    rows = [
        row("3×3 layers from 14×14 up: `int8` over the peer", layers, _over_peer),
        row("Whole models: `int8` over the peer", models, _over_peer),
        row("The same, if our `int8` too gives way above 0.1", models, _usable_over_peer),
        row("Whole models: `int16` over our `f32`", models, over(["f32"], "int16")),
        row("Whole models: `f32` over the original", models, over(["original"], "f32")),
    ]
    return table("Our speed: geometric mean (worst case)", ["", *runs], rows)


def _every_case(heading: str, cases: list[Case]) -> str:
    def cell(case: Case, mode: str) -> str:
        return f"{over(['original'], mode)(case):.2f} ({case['error'][mode]:.1e})"

    def library_cell(case: Case, library: str) -> str:
        int8, entrant = conv_peers.calibrated(case, library), conv_peers.entrant(case, library)
        if entrant == int8:
            return cell(case, int8)
        return f"~~{cell(case, int8)}~~ {_STAND_INS[entrant]}: {cell(case, entrant)}"

    ours = [mode for mode in _OUR_MODES if all(mode in case["seconds"] for case in cases)]
    rows = [
        [
            case["model"],
            f"{case['seconds']['original'] * 1e3:.1f}",
            *(cell(case, mode) for mode in ours),
            *(library_cell(case, library) for library in conv_peers.CALIBRATED),
            f"**{_over_peer(case):.2f}**",
        ]
        for case in cases
    ]
    peers = ["ONNX Runtime's int8", "OpenVINO's int8", "`int8` over the peer"]
    header = ["Model", "Original, ms", *(f"`{mode}`" for mode in ours), *peers]
    return table(f"Speed over the original (error), on {heading}", header, rows)
