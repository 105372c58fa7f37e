"""The figures in the README and in docs/benchmarks.md. Each stands between two markers there."""

import re
from pathlib import Path

from benchmarks.report import comparisons, markdown
from benchmarks.report.cases import Case, by_request, fastest, speed, where
from kpgemm.shared.format import PRECISIONS

_ROOT = Path(__file__).parents[2]
PAGES = (_ROOT / "README.md", _ROOT / "docs/benchmarks.md")
MARKED = re.compile(r"(<!-- make bench: (\w+) -->\n).*?(<!-- end -->)", re.S)
# How far a prediction may be from the measured gain, and still count as close.
_CLOSE = 0.2


def _library_cell(cases: list[Case], library: str) -> str:
    """Its fastest mode, and then its fastest usable one if that is another."""
    cells = (markdown.cell(cases, fastest(library, usable=usable)) for usable in (False, True))
    return " ".join(dict.fromkeys(cells))


def _published(cases: list[Case], *, in_full: bool) -> str:
    shown = ("f32", "bf16", "int16", "int8") if in_full else ("f32", "int8")
    ours = [mode for mode in shown if all(mode in case["seconds"] for case in cases)]
    header = ["", *(f"`{mode}`" for mode in ours), "ONNX Runtime", "OpenVINO", "Ours over theirs"]
    rows = []
    for group in by_request(cases):
        row = [
            group[0]["title"],
            *(markdown.cell(group, mode) for mode in ours),
            *(_library_cell(group, library) for library in ("ort", "openvino")),
            f"**{markdown.ratios(group, comparisons.OVER_PEERS)}**",
        ]
        rows.append(row + [markdown.ratios(group, comparisons.NOISE)] * in_full)
    return markdown.table(header + ["Noise"] * in_full, rows)


def _precisions(cases: list[Case]) -> str:
    cases = [case for case in cases if case["seconds"].keys() >= {*PRECISIONS}]
    rows = [[f"`{mode}`", *(markdown.cell([case], mode) for case in cases)] for mode in PRECISIONS]
    return markdown.table(["", *(case["title"] for case in cases)], rows)


def _quantized(cases: list[Case]) -> str:
    modes = ("int8", "int8-from-quantized", "ort-quantized")
    header = ["", "`int8` from float32", "`int8` from the quantized file", "The quantized file"]
    rows = [[case["title"], *(markdown.cell([case], mode) for mode in modes)] for case in cases]
    return markdown.table(header, rows)


def _predictions(cases: list[Case]) -> str:
    ratios = [
        case["predicted"][mode] / speed(mode)(case)
        for case in cases
        for mode in ("f32", "int8")
        if case.get("predicted")
    ]
    if not ratios:
        return ""
    close = sum(abs(ratio - 1) <= _CLOSE for ratio in ratios)
    return (
        f"For the published models in `f32` and `int8`, `annc-opt inspect` predicts "
        f"{markdown.span(ratios)} times the measured gain.\n"
        f"{close} of its {len(ratios)} predictions are within {_CLOSE:.0%}.\n"
    )


def parts(results: dict) -> dict[str, str]:
    """The text for each marker."""
    about, cases = results["machine"], results["cases"]
    versions = ", ".join(f"{name} {version}" for name, version in about["versions"].items())
    published = where(cases, suite="published")
    on_one_thread = where(published, threads=1)
    table = _published(on_one_thread, in_full=False)
    return {
        "machine": f"Measured on {about['cores']} cores of {about['cpu']},\nwith {versions}.\n",
        "headline": f"On one core of {about['cpu']}:\n\n{table}",
        "published": _published(published, in_full=True),
        "summary": comparisons.summary(cases, comparisons.FOR_THE_PAGE),
        "scaling": comparisons.scaling(cases),
        "precisions": _precisions(on_one_thread),
        "quantized": _quantized(where(cases, suite="quantized", threads=1)),
        "predictions": _predictions(on_one_thread),
    }


def update(results: dict, published: list[str]) -> bool:
    """Replace every figure, unless one of the `published` models has no results."""
    measured = {(c["model"], c["threads"]) for c in where(results["cases"], suite="published")}
    counts = (1, results["machine"]["cores"])
    if not measured >= {(model, threads) for model in published for threads in counts}:
        return False
    texts = parts(results)
    for page in PAGES:
        page.write_text(
            MARKED.sub(lambda at: f"{at[1]}\n{texts[at[2]]}\n{at[3]}", page.read_text())
        )
    return True
