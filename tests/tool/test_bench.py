"""No test here depends on how fast anything is."""

import numpy as np
import pytest
from tool.models import mlp, node, save_graph, value, weight

from annc_opt import optimize
from annc_opt.measure import bench
from annc_opt.measure.sample import Sample

QUICK = ("--seconds", 0.02)


def test_every_batch_and_thread_count_is_timed(cli, model, out):
    optimize(model, out)
    result = cli("bench", model, out, *QUICK, "--batch=1,5", "--threads=1", "--threads=2", "--json")
    cases = result.json["cases"]
    assert [(c["threads"], c["batch"]) for c in cases] == [(1, 1), (1, 5), (2, 1), (2, 5)]
    assert (result.json["kpgemm_calls"], cases[1]["shapes"]) == (2, {"x": [5, 13]})
    for start in result.json["startup"]:
        assert start["optimized"]["peak_memory_bytes"] >= start["optimized"]["private_memory_bytes"]
        assert start["original"]["load_seconds"] > 0 < start["original"]["first_call_seconds"]


def test_min_speedup_is_a_gate(cli, model, out):
    optimize(model, out)
    assert cli("bench", model, out, *QUICK, "--min-speedup", 1e-6).code == 0
    result = cli("bench", model, out, *QUICK, "--min-speedup", 1e6)
    assert "below --min-speedup" in result.error
    assert all(header in result.stdout for header in ("p50", "p99", "Rows/s", "First call"))


def test_given_inputs_keep_their_rows_or_are_repeated(cli, model, tmp_path):
    np.savez(tmp_path / "f.npz", weight(3, 13))
    command = ("bench", model, model, *QUICK, "--inputs", tmp_path / "f.npz", "--json")
    assert [case["batch"] for case in cli(*command).json["cases"]] == [3]
    result = cli(*command, "--batch", 8)
    assert result.json["cases"][0]["shapes"] == {"x": [8, 13]}
    assert "KPGEMM did not run" in result.stderr


def test_a_fixed_batch_is_timed_once(cli, tmp_path):
    path = mlp(tmp_path / "m.onnx", batch=4)
    result = cli("bench", path, path, *QUICK, "--batch", "1,2", "--json")
    assert [case["batch"] for case in result.json["cases"]] == [4]
    assert "shape is fixed" in result.stderr


def test_turns_alternate_and_give_the_statistics():
    order = []

    class Steady:
        def __init__(self, duration):
            self.duration = duration

        def time(self, *_):
            order.append(self.duration)
            return [self.duration] * 3

    case = bench._race([Steady(0.3), Steady(0.1)], Sample("main", {}, 4, 0), 1.0)
    assert order[:8:2] == [0.3, 0.1, 0.1, 0.3]
    assert (case["speedup"], case["speedup_low"]) == pytest.approx((3, 3))
    assert case["optimized"] == pytest.approx(
        {"calls": 30, "p50_seconds": 0.1, "p99_seconds": 0.1, "rows_per_second": 40}
    )


def test_a_model_with_ops_that_have_no_weight_is_timed(cli, tmp_path, out):
    nodes = [node("LayerNormalization", ["x", "scale"], ["h"]), node("MatMul", ["h", "w"], ["y"])]
    constants = {"scale": weight(32), "w": weight(32, 5)}
    declared = [value("x", ["n", 32])], [value("y", None)]
    path = save_graph(tmp_path / "m.onnx", nodes, *declared, constants)
    optimize(path, out, passes=["fuse_transformer", "layout_matmul"])
    assert cli("bench", path, out, *QUICK, "--batch=1", "--json").json["kpgemm_calls"] == 2
