"""The tool's own cost, and the accuracy of its predictions, as Markdown."""

from statistics import geometric_mean

from benchmarks.markdown import table
from benchmarks.ratios import Case, where


def scaling(cases: list[Case]) -> str:
    def cell(found: list[Case]) -> str:
        return "".join(f"{c['cpu_seconds']:.1f} s, {c['peak_bytes'] / 1e6:,.0f} MB" for c in found)

    kinds = dict.fromkeys(case["format"] for case in cases)
    rows = [
        [model, *(cell(where(cases, model=model, format=kind)) for kind in kinds)]
        for model in dict.fromkeys(case["model"] for case in cases)
    ]
    return table("The tool's CPU time and peak memory", ["Model", *kinds], rows)


def predictions(cases: list[Case]) -> str:
    modes = list(cases[0]["predicted"])
    rows = [
        [
            case["model"],
            case["size"],
            *(f"{case['predicted'][mode]:.2f} / {case['measured'][mode]:.2f}" for mode in modes),
        ]
        for case in cases
    ]
    header = ["Model", "Batch or tokens", *(f"`{mode}`" for mode in modes)]
    ratios = [case["predicted"][mode] / case["measured"][mode] for case in cases for mode in modes]
    mean, spread = geometric_mean(ratios), f"from {min(ratios):.2f} to {max(ratios):.2f}"
    verdict = f"A prediction is {mean:.2f}× the measured gain on average, {spread}.\n"
    return f"{table('Predicted and measured gains', header, rows)}\n{verdict}"
