"""The integer modes' results as Markdown."""

from collections.abc import Iterator

from benchmarks.markdown import table, targets_table
from benchmarks.ratios import Case, Target, over, where

_HOSTS = {"int16": "`int16`", "int8": "`int8`", "ort-int8": "`quantize_dynamic`"}


def _targets(results: dict, threads: int) -> Iterator[Target]:
    onnx, tensorflow, products = (
        where(results.get(suite, []), threads=threads, isa=results["machine"]["isa"])
        for suite in ("integer_models", "integer_tensorflow", "precisions")
    )
    name = f", {threads} thread{'s' * (threads > 1)}"
    yield Target("`int8` over `quantize_dynamic`" + name, onnx, over(["ort-int8"], "int8"), 1.3, 1)
    yield Target("`int8` over TensorFlow" + name, tensorflow, over(["tensorflow"], "int8"), 3, 1.5)
    products = [case for case in products if "kernel" in case]
    with_vnni = [case for case in products if "VNNI" in case["kernel"]["int16"]]
    yield Target(
        "`int16` products over our `f32`" + name, with_vnni, over(["f32"], "int16"), 1.7, 1.2
    )
    with_amx = [
        case
        for case in products
        if case["kernel"]["bf16"] == "AMX"
        and case["m"] >= 40
        and "openvino-bf16" in case["seconds"]
    ]
    gain = over(["openvino-bf16"], "bf16")
    yield Target("`bf16` products over OpenVINO's" + name, with_amx, gain, 1.2, 1)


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


def _embeddings(cases: list[Case]) -> str:
    def cell(case: Case) -> str:
        kept = case["neighbours_kept"]
        distances = "{mean:.1e} / {worst:.1e}".format(**case["cosine_distance"])
        return distances + ("" if kept is None else f"; {kept:.2f}")

    rows = [
        [model, *(cell(*where(cases, model=model, host=host)) for host in _HOSTS)]
        for model in dict.fromkeys(case["model"] for case in cases)
    ]
    title = "Embeddings: 1 − cosine, mean / worst; how many of the ten nearest stay"
    return table(title, ["Model", *_HOSTS.values()], rows)


def tables(results: dict) -> Iterator[str]:
    about = results["machine"]
    counts = dict.fromkeys((1, about["cores"]))
    if found := [each for threads in counts for each in _targets(results, threads) if each.cases]:
        yield targets_table("Integer modes and AMX: targets", found)
    if cases := where(results.get("integer_models", []), threads=1, isa=about["isa"]):
        title = "`int8` in ONNX Runtime on one thread, with errors in norm"
        yield _by_model(title, cases, ["ort", "ort-int8"], ["int8", "ort-int8"])
    if cases := where(results.get("integer_tensorflow", []), threads=1, isa=about["isa"]):
        title = "`int8` in TensorFlow on one thread, with errors in norm"
        yield _by_model(title, cases, ["tensorflow"], ["int8"])
    if cases := results.get("embeddings"):
        yield _embeddings(cases)
