import numpy as np
from onnx import TensorProto, helper
from tool.models import chain, node, save_graph, value, weight

from annc_opt import optimize
from annc_opt.check.auto import Group, Search
from annc_opt.check.limits import BY_EXACTNESS
from kpgemm._format import PRECISIONS


def test_every_mode_is_offered_from_the_most_exact_to_the_least():
    costs = {mode: 0.5**rank for rank, mode in enumerate(BY_EXACTNESS)}
    offered = []
    Search([Group(["a"], costs)], 1, 0).run(lambda modes: offered.append(modes["a"]) or 0)
    assert offered == ["f32-fast", "f16-weights", "int16", "bf16-weights", "bf16", "int8"]
    assert {"f32", *offered} == set(PRECISIONS)


def test_a_wide_tolerance_buys_int8(tmp_path, out):
    np.savez(tmp_path / "f.npz", x=weight(1, 512))
    path = chain(tmp_path / "m.onnx", [weight(512, 512)])
    report = optimize(path, out, precision="auto", tolerance=0.1, inputs=tmp_path / "f.npz")
    assert report["products"][0]["precision"] == "int8"


def test_a_product_that_never_runs_stays_exact(tmp_path, out):
    branches = {
        key: helper.make_graph([node("MatMul", ["x", w], [key], w)], key, [], [value(key, None)])
        for key, w in (("then_branch", "taken"), ("else_branch", "never"))
    }
    path = save_graph(
        tmp_path / "m.onnx",
        [node("If", ["flag"], ["y"], **branches)],
        [value("x", ["n", 64]), value("flag", [], TensorProto.BOOL)],
        [value("y", None)],
        {"taken": weight(64, 48), "never": weight(64, 48, seed=1)},
    )
    np.savez(tmp_path / "f.npz", x=weight(1, 64), flag=True)
    report = optimize(path, out, precision="auto", tolerance=0.1, inputs=tmp_path / "f.npz")
    reasons = {product["name"]: product["precision_reason"] for product in report["products"]}
    assert reasons == {"taken": None, "never": "these inputs do not reach it"}
