"""The benchmarks: what is measured, who we are compared with, and what reaches the docs."""

import itertools
import json
import sys
from pathlib import Path

import pytest
from support import parse_trace, python

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT))
from benchmarks import cache, peers, timing  # noqa: E402
from benchmarks.report import comparisons, details, docs  # noqa: E402

MACHINE = {"cpu": "Some CPU", "cores": 2, "versions": {"openvino": "1.0"}}
# Each mode's seconds and error.
MODES = {
    **{"original": (12, 0), "twin": (12, 0), "f32": (8, 1e-6), "int16": (4, 1e-3)},
    **{"int8": (2, 0.02), "ort-QDQ": (4, 0.05), "openvino-int8": (3, 0.05)},
}


def case(model="resnet18", changes=None, threads=1, **more):
    modes = MODES | (changes or {})
    seconds, errors = ({mode: modes[mode][at] for mode in modes} for at in (0, 1))
    labels = {"suite": "published", "model": model, "title": model, "threads": threads}
    return labels | {"seconds": seconds, "error": errors} | more


@pytest.mark.parametrize(
    ("changes", "peer"),
    [
        ({}, "openvino-int8"),
        ({"ort-dynamic": (2, 0.099)}, "ort-dynamic"),
        ({"openvino-bf16": (1, 0.01)}, "openvino-bf16"),
        ({"openvino-int8": (3, 0.1)}, "ort-QDQ"),
        ({"openvino-int8": (3, float("nan"))}, "ort-QDQ"),
        ({"openvino-int8": (3, 0.2), "ort-QDQ": (13, 0.05)}, "original"),
    ],
)
def test_the_peer_is_the_fastest_usable_mode_of_either_library(changes, peer):
    assert comparisons.PEER(case(changes=changes)) == peer


def test_a_trial_keeps_each_librarys_fastest_mode_and_its_fastest_usable_one():
    tried = {
        **{"ort-QDQ": (1, 0.5), "ort-QOperator": (1.2, 0.5), "ort-products": (2, 0.5)},
        **{"ort-dynamic": (3, 0.05), "ort-weights": (5, 0.01), "openvino-f32": (9, 0)},
    }
    trial = {mode: {"seconds": each[0], "error": each[1]} for mode, each in tried.items()}
    assert peers.contenders(trial) == ["ort-QDQ", "ort-QOperator", "ort-dynamic", "openvino-f32"]


def test_the_tables_show_losses_and_strike_out_large_errors_on_both_sides():
    lossy = {"int8": (1, 0.3), "openvino-int8": (3, 0.2), "openvino-f32": (10, 0)}
    cases = [
        case("resnet18", predicted={"f32": 1.5, "int8": 3}),
        case("piper", lossy | {"ort-QDQ": (2, 0.05), "twin": (10, 0)}),
        case("resnet18", {"original": (6, 0), "twin": (6, 0), "f32": (5, 1e-6)}, threads=2),
    ]
    results = {"machine": MACHINE, "cases": cases}
    parts = docs.parts(results)
    peer_cells = "6.00 (0.050) | ~~4.00 (0.2)~~ 1.20 (0)"
    assert (
        f"| piper | 1.50 (1e-6) | ~~12.00 (0.3)~~ | {peer_cells} | **0.50** |" in parts["headline"]
    )
    assert "| resnet18 | 1.50/1.20 (1e-6) |" in parts["published"]
    assert "our fastest over the peers' | 0.87 (0.50) | 1.50 | 1.00–1.20 |" in parts["summary"]
    assert "| 2 threads over one | 2.00 | 1.60 | 1.00 |" in parts["scaling"]
    assert "over the original's |  | 0.80 | 0.50 | 1.00 |" in parts["scaling"]
    assert "0.50–1.00 times" in parts["predictions"] and "1 of its 2" in parts["predictions"]
    assert "| resnet18 | 1.50, 1.50 (+0%) | 3.00, 6.00 (-50%) |" in details.markdown(results)


def test_the_docs_are_updated_once_every_published_model_has_run(tmp_path, monkeypatch):
    before = {tmp_path / page.name: page.read_text() for page in docs.PAGES}
    for page, text in before.items():
        page.write_text(text)
    monkeypatch.setattr(docs, "PAGES", before)
    results = {"machine": MACHINE, "cases": [case(threads=1), case(threads=2), case("piper")]}

    assert not docs.update(results, ["resnet18", "piper"])
    assert {page: page.read_text() for page in before} == before
    assert docs.update(results, ["resnet18"])
    after = "".join(page.read_text() for page in before)
    assert {at[2] for at in docs.MARKED.finditer(after)} == docs.parts(results).keys()
    assert all(text in after for text in docs.parts(results).values())
    assert docs.MARKED.sub("", after) == docs.MARKED.sub("", "".join(before.values()))


@pytest.mark.parametrize("seconds", [0.001, 2])
def test_a_race_keeps_its_ratios_while_the_machine_slows_down(seconds):
    now, calls = [0.0], []

    def lasting(name, factor):
        def call():
            calls.append(name)
            now[0] += seconds * factor * (2 if now[0] > 30 * seconds else 1)

        return call

    timed = timing.race(
        {"a": lasting("a", 1), "b": lasting("b", 3)}, clock=lambda: now[0], rounds=11
    )
    assert timed["b"] / timed["a"] == pytest.approx(3)
    assert "bab" in "".join(name for name, _ in itertools.groupby(calls))


MEASURE = """
import json
from benchmarks.builders import OnnxBuilder, floats
from benchmarks.cache import kept
from benchmarks.peers import Peers
from benchmarks.subject import Subject
b = OnnxBuilder()
y, requests = b.dense("x", 512, 512), {"MLP": {"x": b.normal((32, 512), 1)}}
model = kept("mlp.onnx", lambda path: b.save([floats("x", [32, 512])], y, path))
print(json.dumps(*Subject(model, requests, Peers(model, ["ort-dynamic"]), ["int8"]).measure(1)))
"""


def test_a_subject_runs_on_kpgemm_beside_its_twin_and_its_peer(tmp_path):
    environment = {"BENCHMARK_EXPORTS": str(tmp_path), timing.QUICK_VARIABLE: "1"}
    ran = python("-c", MEASURE, env=environment | {"PYTHONPATH": str(ROOT), "KPGEMM_VERBOSE": "1"})
    assert ran.returncode == 0, ran.stderr
    assert {(call.m, call.k, call.n) for call in parse_trace(ran.stderr)} == {(32, 512, 512)}
    measured = json.loads(ran.stdout)
    assert list(measured["seconds"]) == ["original", "twin", "int8", "ort-dynamic"]
    assert measured["error"]["twin"] == 0
    assert all(1e-3 < measured["error"][mode] < 5e-2 for mode in ("int8", "ort-dynamic"))


def test_a_kept_file_is_made_once_and_never_in_part(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "EXPORTS", tmp_path)

    def write(path):
        path.write_text("graph")
        path.with_suffix(".bin").write_text("weights")

    def fail(path):
        write(path)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cache.kept("model.xml", fail)
    assert list(tmp_path.iterdir()) == []
    assert cache.kept("model.xml", write) == cache.kept("model.xml", fail)
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {
        "model.xml": "graph",
        "model.bin": "weights",
    }
