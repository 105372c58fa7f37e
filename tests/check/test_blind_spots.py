"""Models that hide a wrong weight from a plain comparison of their outputs."""

import numpy as np
import pytest
from onnx import TensorProto, ValueInfoProto, helper
from tool.models import node, save_graph, value, weight

from annc_opt import optimize

X = value("x", ["n", 6])
PRODUCT = node("MatMul", ["x", "w"], ["h"], "product")


@pytest.fixture
def verify_wrong(cli, tmp_path, out):
    """Verify a model against a copy with some other constants, and return the check."""

    def verify(nodes, constants, wrong, inputs=(X,), outputs="y"):
        def save(name, values):
            results = [ValueInfoProto(name=output) for output in outputs]
            return save_graph(tmp_path / name, nodes, inputs, results, values)

        optimize(save("wrong.onnx", constants | wrong), out)
        return cli("verify", save("right.onnx", constants), out, "--json").json

    return verify


@pytest.mark.parametrize("fill", [-100, -1e3, -1e4, -1e9, -3e38, 1e4])
@pytest.mark.parametrize("masked", [1, 30])
def test_a_mask_does_not_set_the_scale(verify_wrong, fill, masked):
    w, mask = weight(6, 32) / 1000, np.float32(fill) * (np.arange(32) < masked)
    nodes = [PRODUCT, node("Add", ["h", "mask"], ["y"])]
    assert not verify_wrong(nodes, {"w": w, "mask": mask}, {"w": -w})["outputs"][0]["passed"]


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
    (line,) = check["failures"] if outputs == "y" else check["warnings"]
    assert "output y was not tested" in line and reason in line
    assert check["passed"] == (outputs != "y")


def test_a_warning_withholds_the_word_agree(cli, tmp_path, out):
    nodes = [PRODUCT, node("Sub", ["h", "h"], ["y"])]
    outputs = [value("h", None), value("y", None)]
    path = save_graph(tmp_path / "m.onnx", nodes, [X], outputs, {"w": weight(6, 7)})
    result = cli("-I", path, "-O", out, "layout_matmul", "--check")
    assert (result.code, "not tested" in result.stderr) == (0, True)
    assert "agree" not in result.stdout


@pytest.mark.parametrize(
    "nodes",
    [
        [node("Sub", ["h", "h"], ["zero"]), node("Add", ["x", "zero"], ["y"])],
        [node("Shape", ["h"], ["sizes"]), node("Expand", ["x", "sizes"], ["y"])],
        [node("Greater", ["x", "ten"], ["open"]), node("Where", ["open", "h", "x"], ["y"])],
    ],
    ids=["cancelled", "only its shape", "behind a closed gate"],
)
def test_outputs_that_do_not_depend_on_our_ops_prove_nothing(verify_wrong, nodes):
    check = verify_wrong([PRODUCT, *nodes], {"w": weight(6, 6), "ten": np.float32(10)}, {})
    assert check["failures"][0].startswith("nothing that depends on our ops was compared")


def test_labels_that_agree_exactly_do_depend_on_our_ops(verify_wrong):
    check = verify_wrong([PRODUCT, node("ArgMax", ["h"], ["y"], axis=1)], {"w": weight(6, 7)}, {})
    assert (check["passed"], check["warnings"], check["outputs"][0]["error"]) == (True, [], 0)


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


def lookup(tables, dtype=TensorProto.INT64, steps=()):
    """Column i of `ids` is looked up in table i."""
    nodes = [node("Cast", ["ids"], ["whole"], to=TensorProto.INT64), *steps]
    source, constants = nodes[-1].output[0], {"w": weight(6, 7)}
    for i, rows in enumerate(tables):
        nodes.append(node("Gather", [source, f"column{i}"], [f"ids{i}"], axis=1))
        nodes.append(node("Gather", [f"table{i}", f"ids{i}"], [f"row{i}"]))
        constants |= {f"column{i}": np.int64(i), f"table{i}": weight(rows, 6)}
    nodes += [node("Sum", [f"row{i}" for i in range(len(tables))], ["x"]), PRODUCT]
    return nodes, constants, [value("ids", ["n", len(tables)], dtype)]


@pytest.mark.parametrize(
    ("tables", "first_wrong", "dtype", "step"),
    [
        ([5000], 100, TensorProto.INT64, None),
        ([5000], 4999, TensorProto.INT32, None),
        ([5000], 100, TensorProto.FLOAT, None),
        ([5000], 4999, TensorProto.INT64, ("Add", 2)),
        ([5000], 100, TensorProto.INT64, ("Mod", 5000)),
        ([300, 3, 9000], 299, TensorProto.INT64, None),
    ],
)
def test_ids_come_from_the_whole_table(verify_wrong, tables, first_wrong, dtype, step):
    steps = [node(step[0], ["whole", "operand"], ["moved"])] if step else []
    nodes, constants, inputs = lookup(tables, dtype, steps)
    constants |= {"operand": np.int64(step[1])} if step else {}
    table = constants["table0"].copy()
    table[first_wrong:] *= -1
    check = verify_wrong(nodes, constants, {"table0": table}, inputs, "h")
    assert not check["outputs"][0]["passed"]


def test_one_wrong_row_of_a_large_table_is_named(verify_wrong):
    nodes, constants, inputs = lookup([50_000])
    table = constants["table0"].copy()
    table[12_345] = 0
    check = verify_wrong(nodes, constants, {"table0": table}, inputs, "h")
    assert check["differing_weights"] == ["table0"]
    assert "table0 differ from the original's" in check["failures"][0]


def test_a_weight_behind_a_closed_gate_is_named(verify_wrong):
    nodes = [
        PRODUCT,
        node("MatMul", ["x", "v"], ["g"], "gated"),
        node("Greater", ["h", "limit"], ["is_open"]),
        node("Where", ["is_open", "g", "h"], ["y"]),
    ]
    constants = {"w": weight(6, 7), "v": weight(6, 7, seed=1), "limit": np.float32(50)}
    assert verify_wrong(nodes, constants, {})["warnings"] == []
    check = verify_wrong(nodes, constants, {"v": -constants["v"]})
    assert (check["differing_weights"], check["passed"]) == (["gated"], False)


def test_a_wrong_weight_within_the_limit_of_int8_fails(cli, tmp_path, out):
    def save(name, v):
        nodes = [
            node("MatMul", ["x", "w"], ["h"]),
            node("MatMul", ["x", "v"], ["g"], "small"),
            node("Sum", ["h", "g", "h"], ["y"]),
        ]
        constants = {"w": weight(256, 64), "v": v}
        return save_graph(
            tmp_path / name, nodes, [value("x", ["n", 256])], [value("y", None)], constants
        )

    v = weight(256, 64, seed=1) / 50
    assert optimize(save("right.onnx", v), out, precision="int8", check=True)["check"]["passed"]
    optimize(save("wrong.onnx", -v), tmp_path / "wrong", precision="int8")
    error = cli("verify", tmp_path / "right.onnx", tmp_path / "wrong").error
    assert "the weights of small differ" in error
