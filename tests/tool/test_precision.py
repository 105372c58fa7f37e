from dataclasses import make_dataclass

import numpy as np
import onnx
import pytest
from onnx_models.random_attention import Graph
from tool.models import chain, node, save_graph, value, weight

from annc_opt import ModelError, formats, optimize, passes, plan
from annc_opt.check.auto import Group, Search
from annc_opt.findings import Fusion, Product
from annc_opt.ir import Call
from annc_opt.ir.change import Change
from kpgemm.shared.format import PRECISIONS, Format


def product(name, *weights, largest=1.0, is_left=False, **others):
    return Product(name, weights, is_left, (8, 12), (lambda: np.full((8, 12), largest),), **others)


def planned(products, precision):
    return plan.decide(products, 4, precision)


def test_lossy_modes_take_kn16_and_leave_left_operands_exact():
    chosen = planned([product("a", "w"), product("b", "w", is_left=True)], "bf16")
    formats = list(chosen.formats.values())
    assert formats == [Format("kn16", 8, 12, "bf16"), Format("k4m4", 12, 8)]
    assert list(chosen.kept_exact) == ["b"]


@pytest.mark.parametrize(
    ("largest", "precision", "reason"),
    [
        (65519.0, "f16-weights", None),
        (65520.0, "f16-weights", "overflows float16"),
        (np.nan, "f16-weights", "overflows float16"),
        (1e-6, "f16-weights", "too small"),
        (0.0, "f16-weights", None),
        (1e30, "bf16", None),
        (3.4e38, "bf16", "overflows bfloat16"),
        (1e30, "f32-fast", "overflows"),
    ],
)
def test_a_weight_out_of_range_stays_exact(largest, precision, reason):
    chosen = planned([product("a", "w", largest=largest)], precision)
    assert chosen.precisions["a"] == ("f32" if reason else precision)
    assert not reason or reason in chosen.kept_exact["a"]


@pytest.mark.parametrize(
    ("precision", "tiny", "part", "reason"),
    [
        ("f16-weights", 3e-9, np.s_[5], "a row of its weight is at most"),
        ("f16-weights", 3e-9, np.s_[:, 5], "a column of its weight is at most"),
        ("f16-weights", 0, np.s_[5], None),
        ("f32-fast", 3e-9, np.s_[5], "of the largest value"),
        ("f32-fast", 0, np.s_[5], "of the largest value"),
        *((mode, 3e-9, np.s_[5], None) for mode in ("bf16-weights", "bf16", "int8", "int16")),
        ("int8", 1e-20, np.s_[5], "of the largest value"),
        ("int16", np.inf, np.s_[5], "overflows int16"),
    ],
)
def test_small_weights_keep_their_accuracy_or_stay_exact(tmp_path, precision, tiny, part, reason):
    w, x = weight(256, 256), weight(3, 256)
    w[part] *= tiny
    x[:, 5] = 2e9
    np.savez(tmp_path / "x.npz", x=x)
    path = chain(tmp_path / "m.onnx", [w])
    inputs = None if np.isinf(tiny) else tmp_path / "x.npz"
    (row,) = optimize(path, tmp_path / "out", precision=precision, inputs=inputs)["products"]
    assert row["precision"] == ("f32" if reason else precision)
    assert not reason or reason in row["precision_reason"]


@pytest.mark.parametrize("shape", [(512, 8), (3, 512)])
def test_a_weight_too_small_to_gain_stays_exact(shape):
    chosen = planned([Product("a", ("w",), False, shape, (lambda: np.ones(shape),))], "int8")
    assert chosen.kept_exact == {"a": "its weight is too small to gain from int8"}


def test_products_linked_by_weights_share_a_mode():
    blocked = product("c", "v", unavailable={"bf16": "too old"})
    products = [product("a", "u"), product("b", "u", "v"), blocked, product("d", "w")]
    assert planned(products, "bf16").kept_exact == dict.fromkeys("abc", "too old")


@pytest.mark.parametrize(
    ("own", "given", "reason"),
    [
        (("f32", "int8"), "int8", None),
        (("f32", "bf16"), "f32", "step has no kernel for int8"),
        ((), "f32", None),
    ],
)
def test_a_call_without_weights_gets_a_precision_that_it_has(own, given, reason):
    fusion = Fusion("a", "step", precisions=own)
    chosen = planned([fusion], "int8")
    call = Call("a", make_dataclass("Step", ["precision"])("f32"), [], fusion=fusion)
    assert Change([], chosen, lambda finding: finding.name).op_of(call).precision == given
    assert chosen.kept_exact.get("a") == reason


def test_the_plan_says_why_attention_stays_exact(tmp_path):
    graph = Graph()
    graph.input("q", "float", 1, 5, 4)
    result = graph.op("com.microsoft.MultiHeadAttention", "q", "q", "q", num_heads=2)
    onnx.save(graph.build(result), tmp_path / "m.onnx")
    matches = passes.match(formats.locate(tmp_path / "m.onnx").load(), ["all"])
    reasons = planned(matches.findings, "f16-weights").kept_exact
    assert list(reasons.values()) == ["attention has no kernel for f16-weights"]


@pytest.mark.parametrize("precision", PRECISIONS[1:])
def test_check_prints_each_mode_s_error_and_passes(cli, tmp_path, out, precision):
    model = chain(tmp_path / "m.onnx", [weight(64, 48), weight(48, 32)])
    result = cli("-I", model, "-O", out, "layout_matmul", "--precision", precision, "--check")
    assert result.code == 0
    assert f"lossy ({precision})" in result.stdout
    assert "Error on KPGEMM" in result.stdout


def test_the_table_says_why_a_weight_stays_exact(cli, tmp_path, out):
    path = chain(tmp_path / "m.onnx", [np.full((4, 4), 1e5, np.float32)])
    result = cli("-I", path, "-O", out, "layout_matmul", "--precision", "f16-weights")
    assert "stays f32: its weight reaches 1e+05, which overflows float16" in result.stdout


def searched(sensitivities, tolerance):
    """Each product adds its sensitivity to the error in f16-weights, and eight times it in bf16."""
    costs = {"f32": 1.0, "f32-fast": 1.0, "f16-weights": 0.7, "bf16-weights": 0.7, "bf16": 0.5}
    harm = {"f32": 0, "f16-weights": 1, "bf16": 8}

    def measure(precisions):
        return sum(sensitivities[int(name)] * harm[mode] for name, mode in precisions.items())

    search = Search([Group([str(i)], costs) for i in range(len(sensitivities))], tolerance, 0.0)
    search.run(measure)
    assert search.error == measure(search.precisions) <= tolerance
    return list(search.precisions.values()), search.trials


def test_the_search_gives_each_product_the_fastest_mode_that_fits():
    assert searched([0, 1, 100], tolerance=2)[0] == ["bf16", "f16-weights", "f32"]


def test_the_search_needs_few_trials():
    assert searched([0] * 1000, tolerance=1) == (["bf16"] * 1000, 3)
    modes, trials = searched([0] * 400 + [9] + [0] * 599, tolerance=1)
    assert (modes.count("bf16"), modes[400]) == (999, "f32")
    assert trials <= 1 + 2 * 21
    assert searched([9] * 1000, tolerance=1)[1] <= 1 + 2 * 40


@pytest.fixture
def touchy(tmp_path):
    """Two outputs: small integers, which halves hold exactly, and values that they round."""
    nodes = [node("MatMul", ["x", name], [f"{name}_y"], name) for name in ("exact", "rounded")]
    constants = {"exact": np.round(weight(64, 48) * 9), "rounded": weight(64, 32)}
    outputs = [value("exact_y", None), value("rounded_y", None)]
    np.savez(tmp_path / "f.npz", x=np.round(weight(1, 64)))
    return save_graph(tmp_path / "m.onnx", nodes, [value("x", ["n", 64])], outputs, constants)


def test_auto_spends_the_tolerance_where_it_can(touchy, out):
    options = {"precision": "auto", "inputs": touchy.with_name("f.npz")}
    tight = optimize(touchy, out, tolerance=1e-5, **options)
    exact, rounded = tight["products"]
    assert (exact["precision"] != "f32", rounded["precision"]) == (True, "f32")
    assert "tolerance" in rounded["precision_reason"]
    loose = optimize(touchy, out, tolerance=0.05, **options)
    assert all(product["precision"] != "f32" for product in loose["products"])
    assert 1e-5 < loose["auto"]["error"] <= 0.05
    assert max(output["error"] for output in loose["check"]["outputs"]) <= loose["auto"]["error"]


def test_auto_refuses_to_run_without_inputs(model, out):
    with pytest.raises(ValueError, match="real inputs"):
        optimize(model, out, precision="auto", tolerance=0.1)
    with pytest.raises(ModelError, match="no such file"):
        optimize(model, out, precision="auto", tolerance=0.1, inputs=out / "f.npz")
