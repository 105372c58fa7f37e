"""The integer modes' results as Markdown."""

from collections.abc import Iterator

from benchmarks.markdown import table
from benchmarks.ratios import Case, over, where

_HOSTS = {"int16": "`int16`", "int8": "`int8`", "ort-int8": "`quantize_dynamic`"}


def _by_model(title: str, cases: list[Case], peers: list[str], errors: list[str]) -> str:
    rows = []
    for model in dict.fromkeys(case["model"] for case in cases):
        own = where(cases, model=model)
        speeds = (" / ".join(f"{over([peer], 'int8')(c):.2f}" for c in own) for peer in peers)
        worst = (f"{max(case['error'][host] for case in own):.1e}" for host in errors)
        rows.append([model, " / ".join(str(case["size"]) for case in own), *speeds, *worst])
    names = {"ort": "ONNX Runtime", "tensorflow": "TensorFlow", **_HOSTS}
    header = [*(f"Over {names[peer]}" for peer in peers), *(f"Error, {names[e]}" for e in errors)]
    return table(title, ["Model", "Rows or tokens", *header], rows)


def embeddings(cases: list[Case]) -> str:
    def cell(case: Case) -> str:
        kept = case["neighbours_kept"]
        distances = "{mean:.1e} / {worst:.1e}".format(**case["cosine_distance"])
        return distances + ("" if kept is None else f"; {kept:.2f}")

    rows = [
        [model, *(cell(*where(cases, model=model, host=host)) for host in _HOSTS)]
        for model in dict.fromkeys(case["model"] for case in cases)
    ]
    title = "Embeddings: mean / worst cosine distance; how many of the ten nearest neighbours stay"
    return table(title, ["Model", *_HOSTS.values()], rows)


def tables(results: dict) -> Iterator[str]:
    about = results["machine"]
    if cases := where(results.get("integer_models", []), threads=1, isa=about["isa"]):
        title = "`int8` in ONNX Runtime on one thread, with errors in norm"
        yield _by_model(title, cases, ["ort", "ort-int8"], ["int8", "ort-int8"])
    if cases := where(results.get("integer_tensorflow", []), threads=1, isa=about["isa"]):
        title = "`int8` in TensorFlow on one thread, with errors in norm"
        yield _by_model(title, cases, ["tensorflow"], ["int8"])
