import numpy as np
import pytest
from onnx import TensorProto, helper
from tool.models import chain, node, save_graph, value, weight

from annc_opt import optimize, tool
from annc_opt.check.auto import Group, Search
from annc_opt.check.limits import BY_EXACTNESS
from annc_opt.options import CheckOptions, Options
from annc_opt.progress import Observer
from kpgemm.shared.format import PRECISIONS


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


def test_the_bound_on_the_trials_holds_and_only_falls():
    costs = {mode: 0.5**rank for rank, mode in enumerate(BY_EXACTNESS)}
    search, seen = Search([Group([str(n)], costs) for n in range(20)], 1, 0), []
    search.run(lambda modes: seen.append(search.most_trials) or 2 * (modes["3"] != "f32"))
    assert seen == sorted(seen, reverse=True)
    assert search.trials <= seen[-1]


def test_progress_counts_the_trials_of_a_random_model(tmp_path, out):
    nodes = [
        node("RandomNormalLike", ["x"], ["noise"]),
        node("MatMul", ["noise", "w"], ["y"]),
    ]
    constants = {"w": weight(512, 512)}
    path = save_graph(
        tmp_path / "m.onnx", nodes, [value("x", ["n", 512])], [value("y", None)], constants
    )
    np.savez(tmp_path / "f.npz", x=weight(1, 512))
    observer, steps = Observer(), []
    observer.step = steps.append
    options = Options(precision="auto", tolerance=0.1, checking=CheckOptions(tmp_path / "f.npz"))
    trials = tool.run(path, out, options, observer)["auto"]["trials"]
    assert f"Trying precisions: trial {trials} of at most {trials}" in steps


@pytest.mark.parametrize("name", ["fast", "fast.onnx"])
def test_a_model_is_verified_against_its_tolerance(cli, tmp_path, name):
    np.savez(file := tmp_path / "f.npz", x=weight(1, 512))
    path = chain(tmp_path / "m.onnx", [weight(512, 512)])
    optimize(path, tmp_path / name, precision="auto", tolerance=0.07, inputs=file)
    for words, rtol in ((["--inputs", file], 0.07), ([], 0.07), (["--rtol", 0.2], 0.2)):
        check = cli("verify", path, tmp_path / name, *words, "--json").json
        assert (check["passed"], check["outputs"][0]["rtol"]) == (True, rtol)
