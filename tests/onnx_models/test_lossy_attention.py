"""--precision reaches attention: the report, the check, `auto` and the trace."""

import numpy as np
import onnx
import pytest
from onnx_models.harness import assert_close, run_stock
from onnx_models.random_attention import Graph

from annc_opt import cost, optimize
from annc_opt.check import auto
from annc_opt.findings import Fusion
from annc_opt.trace import TracedCall
from kpgemm.shared import runtime


@pytest.fixture
def graph(tmp_path):
    graph = Graph()
    x = graph.input("x", "float", 1, "L", 64)
    result = graph.op("com.microsoft.MultiHeadAttention", x, x, x, num_heads=2)
    onnx.save(graph.build(result), tmp_path / "m.onnx")
    return graph


def optimized(folder, **options):
    return optimize(folder / "m.onnx", folder / "out.onnx", passes=["all"], **options)


@pytest.mark.parametrize(
    ("asked", "given", "version"),
    [("int8", "int8", 4), ("int16", "int16", 4), ("bf16", "bf16", 4), ("f16-weights", "f32", 3)],
)
def test_attention_takes_the_model_s_precision(bench, graph, tmp_path, asked, given, version):
    report, feeds = optimized(tmp_path, precision=asked), [graph.feed(L=70), graph.feed(L=1)]
    (row,) = report["fusions"]
    assert (row["precision"], report["format_version"]) == (given, version)
    assert bool(row["precision_reason"]) == (given != asked)
    path, expected = tmp_path / "out.onnx", run_stock(tmp_path / "m.onnx", feeds)
    answers, calls = bench.routed.run(path, feeds)
    assert [(call.layout, "+" in call.isa) for call in calls] == [
        ("attention", runtime.attention_gain(given) > 1),
        ("attention-single", False),
    ]
    assert_close(answers, expected, 2e-2)
    for exact in (path, bench.unpack(path)):
        assert_close(run_stock(exact, feeds), expected)


@pytest.mark.skipif(runtime.attention_gain("int8") == 1, reason="needs integer kernels")
@pytest.mark.parametrize(
    ("length", "tolerance", "reason"),
    [(400, 0.1, None), (400, 1e-5, "exceed the tolerance"), (1, 0.1, "do not reach it")],
)
def test_auto_rounds_attention_where_it_is_measured(graph, tmp_path, length, tolerance, reason):
    np.savez(tmp_path / "f.npz", **graph.feed(L=length))
    report = optimized(tmp_path, precision="auto", tolerance=tolerance, inputs=tmp_path / "f.npz")
    (row,) = report["fusions"]
    assert report["check"]["passed"]
    assert (row["precision"] == "f32") == bool(reason)
    assert reason in row["precision_reason"] if reason else row["precision_reason"] is None


@pytest.mark.skipif(runtime.attention_gain("int8") == 1, reason="needs integer kernels")
def test_rounding_is_expected_to_pay_only_on_long_sequences():
    short, long = (cost.Core().attention(1e9, "int8", length) for length in (8, 1000))
    assert long < cost.Core().attention(1e9) < short


@pytest.mark.parametrize(
    ("ran", "is_offered"),
    [
        ({"a/kpgemm": True, "ab": False}, True),
        ({"a/kpgemm": False, "ab": True}, False),
        ({"renamed": True}, True),
        ({"renamed": True, "other": False}, False),
    ],
)
def test_auto_finds_a_call_under_the_names_that_tensorflow_gives_it(ran, is_offered):
    fusion = Fusion("a", "attention", {"heads": 2, "head_size": 32}, ("f32", "int8"))
    call = TracedCall("tensorflow", "avx2", "attention", 600, 32, 300, 1.0)
    group = auto._attention_group(fusion, auto._Reach({}, set(), ran, [call]))
    assert ("int8" in group.costs) == is_offered
