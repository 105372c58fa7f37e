import numpy as np
import pytest
from onnx import TensorProto, helper
from support import minilm, tree
from tool.models import chain, node, save_graph, value, weight

from annc_opt import CheckError, optimize
from annc_opt.check import verify as verification


def then_product(path, nodes, inputs, constants=None):
    """A model that makes h (rows, 6) from its inputs, and multiplies it."""
    nodes = [*nodes, node("MatMul", ["h", "w"], ["y"])]
    return save_graph(
        path, nodes, inputs, [value("y", None)], {"w": weight(6, 7), **(constants or {})}
    )


def test_agreement_is_shown_at_several_sizes(cli, model, out, monkeypatch):
    optimize(model, out)
    monkeypatch.chdir(out.parent)
    monkeypatch.setenv("ANNC_FLAGS", "--layout-matmul=false")
    result = cli("verify", "in/model.onnx", "out", "--json")
    assert (result.code, result.json["passed"]) == (0, True)
    assert [run["shapes"]["x"][0] for run in result.json["runs"]] == [1, 3, 19]
    assert result.json["kpgemm"]["calls"] == 6
    assert result.json["outputs"][0]["error"] < 1e-6


@pytest.mark.parametrize("scale", [1, 1e-9])
def test_one_wrong_value_in_a_weight_fails(cli, tmp_path, out, scale):
    w = weight(300, 200) * np.float32(scale)
    original = chain(tmp_path / "a.onnx", [w])
    w[17, 5] += 0.01 * scale
    optimize(chain(tmp_path / "b.onnx", [w]), out)
    result = cli("verify", original, out)
    assert "output y on KPGEMM differs by" in result.error
    assert "FAILED" in result.stdout
    lenient = cli("verify", original, out, "--rtol", 0, "--atol", 0.1 * scale)
    assert "FAILED" not in lenient.stdout
    assert lenient.error.endswith("the weights of dense0 differ from the original's")


def test_a_model_that_is_not_packed_fails(cli, model):
    assert "KPGEMM did not run" in cli("verify", model, model).error


def test_right_answers_without_kpgemm_fail(model, out, monkeypatch):
    monkeypatch.setattr(verification, "TRACED", {"KPGEMM_VERBOSE": "1"})
    with pytest.raises(CheckError, match="KPGEMM did not run") as caught:
        optimize(model, out, check=True)
    assert caught.value.report["check"]["outputs"][0]["passed"]


def test_a_failed_check_publishes_nothing(cli, model, out):
    optimize(model, out)
    before = tree(out.parent)
    lossy = ("--precision", "bf16-weights", "--check", "--rtol", 1e-6)
    result = cli("-I", model, "-O", out, "layout_matmul", *lossy, "--json")
    assert "nothing was written" in result.error
    assert result.json["check"]["outputs"][0]["error"] > 1e-6
    assert tree(out.parent) == before


@pytest.mark.parametrize(
    ("nodes", "x", "constants"),
    [
        (
            [node("Gather", ["t", "x"], ["h"])],
            value("x", ["n"], TensorProto.INT64),
            {"t": weight(3, 6)},
        ),
        ([node("Log", ["x"], ["h"])], value("x", [None, 6]), {}),
        ([node("Relu", ["x"], ["h"])], value("x", None), {}),
        ([node("Cast", ["x"], ["h"], to=1)], value("x", [2, 6], TensorProto.STRING), {}),
    ],
    ids=["a small table", "positive values", "unknown rank", "text"],
)
def test_inputs_are_found_that_the_signature_does_not_spell_out(tmp_path, out, nodes, x, constants):
    check = optimize(then_product(tmp_path / "m.onnx", nodes, [x], constants), out, check=True)[
        "check"
    ]
    assert check["kpgemm"]["calls"] >= 3


def test_inputs_that_cannot_be_guessed_are_asked_for(tmp_path, out):
    nodes = [node("Reshape", ["x", "shape"], ["h"])]
    path = then_product(tmp_path / "m.onnx", nodes, [value("x", ["n"])], {"shape": [101, 6]})
    with pytest.raises(CheckError, match=r"cannot make valid inputs.*--inputs"):
        optimize(path, out, check=True)
    np.savez(tmp_path / "f.npz", x=np.ones(606))
    (run,) = optimize(path, out, inputs=tmp_path / "f.npz")["check"]["runs"]
    assert run["inputs"] == "given"


def test_outputs_that_are_all_nan_prove_nothing(model, out, tmp_path):
    np.savez(tmp_path / "f.npz", x=np.full((2, 13), np.nan))
    with pytest.raises(CheckError, match=r"nothing was compared.*NaN"):
        optimize(model, out, check=True, inputs=tmp_path / "f.npz")


def test_both_branches_are_taken_and_one_left_out_is_named(tmp_path, out):
    branches = {
        name: helper.make_graph(
            [node("MatMul", ["x", name], [f"{name}_y"], name)], name, [], [value(f"{name}_y", None)]
        )
        for name in ("then_branch", "else_branch")
    }
    path = save_graph(
        tmp_path / "m.onnx",
        [node("If", ["flag"], ["y"], **branches)],
        [value("x", ["n", 6]), value("flag", [], TensorProto.BOOL)],
        [value("y", None)],
        {"then_branch": weight(6, 7), "else_branch": weight(6, 9)},
    )
    assert optimize(path, out, check=True)["check"]["kpgemm"]["not_run"] == []
    np.savez(tmp_path / "f.npz", x=weight(2, 6), flag=True)
    check = optimize(path, out, inputs=tmp_path / "f.npz")["check"]
    assert check["kpgemm"]["not_run"] == ["else_branch"]


@pytest.mark.parametrize("draw", ["RandomNormalLike", "RandomUniformLike", "Bernoulli", "Dropout"])
def test_both_models_draw_the_same_random_numbers(tmp_path, out, draw):
    nodes = [
        node("MatMul", ["x", "v"], ["g"]),
        node("Sigmoid", ["g"], ["p"]),
        node(draw, ["p", *["half", "true"] * (draw == "Dropout")], ["noise"]),
        node("Add", ["p", "noise"], ["h"]),
    ]
    constants = {"v": weight(6, 6), "half": np.float32(0.5), "true": True}
    path = then_product(tmp_path / "m.onnx", nodes, [value("x", ["n", 6])], constants)
    check = optimize(path, out, check=True)["check"]
    assert (check["warnings"], check["outputs"][0]["error"] < 1e-5) == ([], True)


def test_a_copy_only_draws_warnings(tmp_path, out):
    path = then_product(tmp_path / "m.onnx", [node("Sub", ["x", "x"], ["h"])], [value("x", [2, 6])])
    copied = optimize(path, out, check=True, exclude="*")["check"]
    assert (copied["passed"], copied["failures"]) == (True, [])
    assert "nothing was compared" in copied["warnings"][0]


def test_the_suggested_command_keeps_the_inputs(cli, model, out, tmp_path):
    np.savez(file := tmp_path / "f.npz", x=weight(2, 13))
    result = cli("-I", model, "-O", out, "layout_matmul", "--inputs", file)
    assert result.stdout.endswith(f"Next: annc-opt bench {model} {out} --inputs {file}\n")


def test_minilm_passes_on_generated_inputs(out):
    check = optimize(minilm(), out, check=True)["check"]
    assert check["kpgemm"]["calls"] == 3 * 36
    assert check["outputs"][0]["error"] < 1e-5


def test_the_cosine_distance_is_printed_and_reported(cli, model, out):
    command = "-I", model, "-O", out, "layout_matmul", "--precision", "bf16-weights", "--check"
    (output,) = cli(*command, "--json").json["check"]["outputs"]
    assert 1e-8 < output["cosine_distance"] < 1e-4
    for result in cli(*command), cli("verify", model, out):
        assert f"{output['cosine_distance']:.1e}" in result.stdout
