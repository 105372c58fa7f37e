"""The comparison of weights, which runs no host, and the record of what was folded."""

import importlib
import json
from pathlib import Path

import numpy as np
import pytest
from releases import programs
from tool.models import node, save_graph, value, weight

from annc_opt import formats, optimize, passes
from annc_opt.check import folds, weights
from annc_opt.check.provenance import Provenance
from annc_opt.passes.matmul import epilogue
from kpgemm.shared.format import PRECISIONS

CONSTANTS = {
    "w": weight(128, 128),
    "v": weight(128, 128, seed=1),
    "bias": weight(128),
    "scale": 1 + weight(128, seed=1),
    "gamma": 1 + weight(128, seed=2),
    "epsilon": np.float32(1e-5),
    "two": np.float32(2),
    "last": np.float32(3),
}


def save(path, **changed):
    nodes = [
        node("MatMul", ["x", "w"], ["a"], "first"),
        node("Add", ["a", "bias"], ["b"]),
        node("Mul", ["b", "scale"], ["c"]),
        node("Pow", ["c", "two"], ["squares"]),
        node("ReduceMean", ["squares"], ["mean"], axes=[-1]),
        node("Add", ["mean", "epsilon"], ["safe"]),
        node("Sqrt", ["safe"], ["root"]),
        node("Div", ["c", "root"], ["unit"]),
        node("Mul", ["unit", "gamma"], ["d"]),
        node("MatMul", ["d", "v"], ["e"], "second"),
        node("Sin", ["e"], ["f"]),
        node("Mul", ["f", "last"], ["y"]),
    ]
    return save_graph(
        path, nodes, [value("x", ["n", 128])], [value("y", None)], CONSTANTS | changed
    )


def differing(original, optimized, has_report=True):
    first, second = formats.locate(original), formats.locate(optimized)
    made = Provenance.find(second) if has_report else Provenance()
    return weights.differing(first.load(), second.load(), made)[0]


@pytest.mark.parametrize("precision", PRECISIONS)
def test_one_value_that_is_off_is_found_in_every_mode(tmp_path, out, precision):
    v = CONSTANTS["v"].copy()
    v[5, 9] += 0.02
    optimize(wrong := save(tmp_path / "wrong.onnx", v=v), out, passes="all", precision=precision)
    for has_report in (True, False):
        assert differing(wrong, out, has_report) == []
        assert differing(save(tmp_path / "right.onnx"), out, has_report) == ["second"]


@pytest.mark.parametrize("has_report", [True, False])
@pytest.mark.parametrize("name", ["w", "bias", "scale", "gamma", "epsilon", "last"])
def test_every_constant_is_compared(tmp_path, out, name, has_report):
    wrong = save(tmp_path / "wrong.onnx", **{name: CONSTANTS[name] * np.float32(1.01)})
    assert optimize(wrong, out, passes="all")["summary"]["fused"] == 1
    assert len(differing(save(tmp_path / "right.onnx"), out, has_report)) == 1


def test_weights_that_changed_places_are_found(tmp_path, out):
    ones = {"scale": np.ones(128, np.float32)}
    optimize(save(tmp_path / "wrong.onnx", w=CONSTANTS["v"], v=CONSTANTS["w"], **ones), out)
    assert differing(save(tmp_path / "right.onnx", **ones), out) == ["first", "second"]


@pytest.fixture
def fold_no_scales(monkeypatch):
    """Makes the passes fold as those of another release might."""
    extend = epilogue.extend

    def apply():
        monkeypatch.setattr(epilogue, "extend", lambda *given: extend(*given[:3], False))

    return apply


def test_the_record_explains_a_fold_that_today_s_passes_do_not_make(tmp_path, out, fold_no_scales):
    optimize(path := save(tmp_path / "m.onnx"), out)
    fold_no_scales()
    assert (differing(path, out), differing(path, out, has_report=False)) == ([], ["first"])
    assert differing(save(tmp_path / "other.onnx", scale=-CONSTANTS["scale"]), out) == ["first"]


def test_a_model_that_folded_less_needs_no_record(tmp_path, out, fold_no_scales, monkeypatch):
    fold_no_scales()
    assert optimize(path := save(tmp_path / "m.onnx"), out)["products"][0]["folded"] == []
    monkeypatch.undo()
    assert differing(path, out, has_report=False) == []


def test_a_model_that_was_optimized_twice_is_sound(tmp_path, out):
    optimize(path := save(tmp_path / "m.onnx"), half := tmp_path / "half", exclude="second")
    optimize(half / "m.onnx", out, passes="all", precision="int8")
    assert differing(path, out) == differing(half, out) == []


@pytest.mark.parametrize("release", programs.RECORDED, ids=lambda folder: folder.name)
def test_the_models_of_a_release_are_sound(tmp_path, release):
    programs.save_onnx(original := tmp_path / "m.onnx")
    models = sorted(Path(release, "models").glob("*.onnx"))
    assert [differing(original, model) for model in models] == [[]] * max(len(models), 1)


@pytest.mark.parametrize("suffix", [".onnx", ".pb"])
def test_the_models_of_format_3_are_sound(tmp_path, suffix, monkeypatch):
    pytest.importorskip("tensorflow")
    monkeypatch.syspath_prepend(Path(programs.__file__).parent)  # the recorder is a script
    recorder = importlib.import_module("record_ops")
    golden, original = Path(recorder.__file__).with_name("format3"), tmp_path / f"m{suffix}"
    (recorder.save_onnx if suffix == ".onnx" else recorder.save_graph_def)(original)
    for precision in ("f32", "int16", "int8"):
        assert differing(original, golden / (precision + suffix)) == []
    recorder.save_layers(original)
    assert differing(original, golden / f"chain{suffix}") == []


def test_a_formula_gives_back_its_tensor(tmp_path):
    made = folds.made_by(
        passes.match(formats.locate(save(tmp_path / "m.onnx")).load()).replacements
    )
    values = [each.value for each in made]
    tensors = {(s.name, s.shape): s.value for each in values for s in each.sources}
    assert any(each.is_computed for each in values)
    assert [folds.read(repr(folds._nested(each)), tensors) for each in values] == values


@pytest.mark.parametrize(
    "formula",
    [
        "(" * 500,
        "__import__('os')",
        "('source', 'absent', (1,))",
        "('mul', ('literal', '00', 'uint8', ()))",
        "('literal', '0000000000000000', 'object', ())",
        "('broadcast', (99999, 99999), ('literal', '00', 'uint8', ()))",
    ],
    ids=range(6),
)
def test_a_damaged_formula_is_passed_over(formula):
    assert folds.read(formula, {}) is None


def test_a_report_counts_only_for_its_own_model(tmp_path, out):
    for name in ("a", "deep/b"):
        save(tmp_path / "in" / f"{name}.onnx")
    optimize(tmp_path / "in", out, passes="all")
    rows = json.loads((out / "annc-report.json").read_text())["folds"]
    assert 2 * len(Provenance.find(formats.locate(out / "deep/b.onnx")).folds) == len(rows) > 0
    assert Provenance.find(formats.locate(save(out / "a.onnx"))) == Provenance()
