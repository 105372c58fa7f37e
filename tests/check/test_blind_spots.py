"""Models that hide a wrong weight from a plain comparison of their outputs."""

import numpy as np
import pytest
from onnx import helper
from tool.models import node, save_graph, value, weight

from annc_opt import optimize

X = value("x", ["n", 6])
PRODUCT = node("MatMul", ["x", "w"], ["h"], "product")


@pytest.fixture
def verify_wrong(cli, tmp_path, out):
    """Verify a model against a copy with some other constants, and return the check."""

    def verify(nodes, constants, wrong, inputs=(X,), outputs="y"):
        def save(name, values):
            results = [value(output, None) for output in outputs]
            return save_graph(tmp_path / name, nodes, inputs, results, values)

        optimize(save("wrong.onnx", constants | wrong), out)
        return cli("verify", save("right.onnx", constants), out, "--json").json

    return verify


@pytest.mark.parametrize("fill", [-100, -1e3, -1e4, -1e9, -3e38, 1e4])
@pytest.mark.parametrize("masked", [1, 30])
def test_a_mask_does_not_set_the_scale(verify_wrong, fill, masked):
    w, mask = weight(6, 32) / 1000, np.float32(fill) * (np.arange(32) < masked)
    nodes = [PRODUCT, node("Add", ["h", "mask"], ["y"])]
    assert not verify_wrong(nodes, {"w": w, "mask": mask}, {"w": -w})["passed"]


@pytest.mark.parametrize("fill", [-1e4, -3e38])
def test_a_sound_model_with_a_mask_passes(verify_wrong, fill):
    constants = {"w": weight(6, 32), "mask": np.float32(fill) * (np.arange(32) < 9)}
    check = verify_wrong([PRODUCT, node("Add", ["h", "mask"], ["y"])], constants, {})
    assert (check["passed"], check["warnings"]) == (True, [])


def test_a_small_column_is_not_drowned_by_a_large_one(verify_wrong):
    w = weight(6, 3) * np.float32([10, 10, 1e-4])
    check = verify_wrong([PRODUCT], {"w": w}, {"w": w * np.float32([1, 1, -1])}, outputs="h")
    assert any("output h differs at 2 on its last axis" in line for line in check["warnings"])


@pytest.mark.parametrize("outputs", ["y", "gy"])
@pytest.mark.parametrize(
    ("last", "reason"),
    [("Relu", "is 0 throughout"), ("Tanh", "is -1 throughout"), ("Sqrt", "NaN")],
)
def test_an_output_that_shows_nothing_is_named(verify_wrong, outputs, last, reason):
    nodes = [
        PRODUCT,
        node("Add", ["h", "bias"], ["low"]),
        node(last, ["low"], ["y"]),
        node("MatMul", ["x", "v"], ["g"]),
    ]
    constants = {"w": weight(6, 7), "v": weight(6, 5), "bias": np.full(7, -100, np.float32)}
    check = verify_wrong(nodes, constants, {}, outputs=outputs)
    if (outputs, last) == ("y", "Sqrt"):
        assert "no finite value" in check["failures"][0]
    else:
        (warning,) = check["warnings"]
        assert warning.startswith("output y was not tested") and reason in warning


def test_a_warning_withholds_the_word_agree(cli, tmp_path, out):
    nodes = [PRODUCT, node("Sub", ["h", "h"], ["y"])]
    path = save_graph(tmp_path / "m.onnx", nodes, [X], [value("y", None)], {"w": weight(6, 7)})
    result = cli("-I", path, "-O", out, "layout_matmul", "--check")
    assert (result.code, "not tested" in result.stderr) == (0, True)
    assert "agree" not in result.stdout


@pytest.mark.parametrize(
    "names", [("taken", "never"), ("a,b\n层", "a"), ("same", "same"), ("", "")]
)
def test_a_product_does_not_vouch_for_another_of_its_shape(verify_wrong, names):
    branches = {
        key: helper.make_graph([node("MatMul", ["x", w], [key], name)], key, [], [value(key, None)])
        for key, w, name in zip(("then_branch", "else_branch"), "wv", names, strict=True)
    }
    nodes = [
        node("ReduceMax", ["x"], ["largest"], keepdims=0),
        node("Less", ["largest", "limit"], ["is_usual"]),
        node("If", ["is_usual"], ["y"], **branches),
    ]
    constants = {"w": weight(6, 7), "v": weight(6, 7, seed=1), "limit": np.float32(1e9)}
    check = verify_wrong(nodes, constants, {})
    (missed,) = check["kpgemm"]["not_run"]
    assert check["warnings"] == [f"these inputs never reached KPGEMM for {missed}"]
    assert names[0] == names[1] or missed == names[1]


def test_a_product_that_gets_no_rows_has_not_run(verify_wrong):
    nodes = [
        node("Slice", ["x", "zero", "zero"], ["none"]),
        node("MatMul", ["none", "v"], ["g"], "idle"),
        PRODUCT,
        node("Concat", ["g", "h"], ["y"], axis=0),
    ]
    constants = {"w": weight(6, 7), "v": weight(6, 7, seed=1), "zero": [0]}
    assert verify_wrong(nodes, constants, {})["kpgemm"]["not_run"] == ["idle"]
